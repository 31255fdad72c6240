"""Redirects a library's function itself, and not the names that it goes by, as soon as it loads.

Packs hold Sage's functions under aliases, in closures and inside custom operators, often from
before the router loaded. No search of modules finds all of those, but all share one function.
Only its code changes. Its parameters must not, since torch.compile remembers them for good.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any

from .patch import Patches


class ImportWatch:
    """Acts on a module as soon as it has loaded, before its importer can call anything in it."""

    def __init__(self, wants: Callable[[str], bool], on_load: Callable[[ModuleType], None]) -> None:
        self._wants, self._on_load = wants, on_load

    def start(self, patches: Patches) -> None:
        """Watches until the patches are undone, beginning with the modules already loaded."""
        self._safely = patches.safely
        sys.meta_path.insert(0, self)
        patches.add("sys.meta_path", self._stop)
        for name, module in list(sys.modules.items()):
            if self._wants(name) and isinstance(module, ModuleType):
                self._safely(self._on_load, module)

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
                    self._safely(self._on_load, module)

            vars(spec.loader)["exec_module"] = exec_module
        return spec


Handler = Callable[[tuple[Any, ...], dict[str, Any]], Any]
HANDLERS: dict[int, Handler] = {}  # never emptied, since another pack may have copied our code
# The code runs in its library's globals, so it imports the table. Python accepts it only with as
# many free variables as the function has cells.
_TEMPLATE = """
def outer({cells}):
    def redirected{parameters}:
        if False: ({cells})
        from {module} import HANDLERS as _attention_router
        return _attention_router[{key}](({args}), {{{kwargs}}})
"""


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
    source = _TEMPLATE.format(
        cells=cells,
        parameters=signature,
        module=__name__,
        key=key,
        args=args,
        kwargs=kwargs,
    )
    forwarding = compile(source, __file__, "exec")
    for _ in ("outer", "redirected"):
        forwarding = next(inner for inner in forwarding.co_consts if isinstance(inner, CodeType))
    return forwarding.replace(co_name=code.co_name)


class Redirection:
    """One function whose code is swapped. `original` is a copy that runs the real code."""

    def __init__(self, function: FunctionType) -> None:
        self._function, self.signature = function, inspect.signature(function)
        parts = function.__globals__, function.__name__, function.__defaults__
        self.original = FunctionType(function.__code__, *parts, function.__closure__)
        self.original.__kwdefaults__ = function.__kwdefaults__

    def to(self, handler: Handler, patches: Patches) -> None:
        """Sends its calls to the handler, with every parameter, by position where it can."""
        self._code = _forwarding_code(self._function, id(self))
        HANDLERS[id(self)] = handler
        self._function.__code__ = self._code
        patches.add(f"{self._function.__module__}.{self._function.__qualname__}", self._undo)

    def _pass_through(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.original(*args, **kwargs)

    def _undo(self) -> None:
        HANDLERS[id(self)] = self._pass_through  # which also keeps this id from being reused
        if self._function.__code__ is self._code:
            self._function.__code__ = self.original.__code__
