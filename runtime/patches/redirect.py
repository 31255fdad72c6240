"""Redirects a library's function itself, and not the names that it goes by, as soon as it loads.

Packs hold Sage's functions under aliases, in closures and inside custom operators, often from
before the router loaded. No search of modules finds all of those, but all share one function.
Only its code changes. Its parameters must not, since torch.compile remembers them for good.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any

from .patch import Patches


class ImportWatch:
    """Acts on a module as soon as it has loaded, before its importer can call anything in it."""

    def __init__(self, wants: Callable[[str], bool], on_load: Any, patches: Patches) -> None:
        """It watches until the patches are undone, beginning with the modules already loaded."""
        self._wants, self._on_load = wants, partial(patches.safely, on_load)
        sys.meta_path.insert(0, self)
        patches.add("sys.meta_path", self._stop)
        for name, module in list(sys.modules.items()):
            if self._wants(name) and isinstance(module, ModuleType):
                self._on_load(module)

    def _stop(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Finds a wanted module as the later finders do, and follows its loading."""
        if not self._wants(name) or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):  # one for each module
            load = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                load(module)
                if self in sys.meta_path:
                    self._on_load(module)

            vars(spec.loader)["exec_module"] = exec_module
        return spec


Handler = Callable[[tuple[Any, ...], dict[str, Any]], Any]
HandlerFactory = Callable[[FunctionType], Handler]  # is given a copy of the original
HANDLERS: dict[int, Handler] = {}  # never emptied, since another pack may have copied our code


def _forwarding_code(function: FunctionType, key: int) -> CodeType:
    code = function.__code__
    # Of the code alone, with no defaults or annotations, and not of what a decorator wraps.
    signature = inspect.signature(FunctionType(code, {}, closure=function.__closure__))
    args = kwargs = ""
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            kwargs += f"{name!r}: {name}, "
        elif parameter.kind is parameter.VAR_KEYWORD:
            kwargs += str(parameter)
        else:
            args += f"{parameter}, "
    cells = "".join(f"{name}, " for name in code.co_freevars)
    # The code runs in its library's globals, so it imports the table. Python accepts it only with
    # as many free variables as the function has cells.
    source = f"""
def outer({cells}):
    def redirected{signature}:
        if False: ({cells})
        from {__name__} import HANDLERS as _attention_router
        return _attention_router[{key}](({args}), {{{kwargs}}})
"""
    forwarding = compile(source, __file__, "exec")
    for _ in ("outer", "redirected"):
        forwarding = next(inner for inner in forwarding.co_consts if isinstance(inner, CodeType))
    return forwarding.replace(co_name=code.co_name)


def copy_of(function: FunctionType) -> FunctionType:
    """Returns a copy that goes on running the function's present code."""
    parts = function.__globals__, function.__name__, function.__defaults__, function.__closure__
    copy = FunctionType(function.__code__, *parts)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy)["__signature__"] = inspect.signature(function)  # that of what a decorator wraps
    return copy


def redirect(function: FunctionType, handler_for: HandlerFactory, patches: Patches) -> None:
    """Sends a function's calls to a handler, with every parameter, by position where it can."""
    original = copy_of(function)
    code = _forwarding_code(function, key := id(original))
    HANDLERS[key], function.__code__ = handler_for(original), code

    def undo() -> None:
        HANDLERS[key] = lambda args, kwargs: original(*args, **kwargs)  # so its id is not reused
        if function.__code__ is code:
            function.__code__ = original.__code__

    patches.add(f"{function.__module__}.{function.__qualname__}", undo)
