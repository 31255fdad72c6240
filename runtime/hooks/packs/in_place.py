"""Redirects a Python function itself, and not the names that it goes by.

Packs hold Sage's functions under aliases, in closures and inside custom operators, often from
before the router loaded. No search of modules finds all of those, but all share one function.
Only its code changes. Its parameters must not, since torch.compile remembers them for good.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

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
    def __init__(self, function: FunctionType) -> None:
        self._function, self.signature = function, inspect.signature(function)
        parts = function.__globals__, function.__name__, function.__defaults__
        self.original = FunctionType(function.__code__, *parts, function.__closure__)
        self.original.__kwdefaults__ = function.__kwdefaults__

    def to(self, handler: Handler) -> None:
        """The handler gets every parameter, defaults included, and by position where it can."""
        self._code = _forwarding_code(self._function, id(self))
        HANDLERS[id(self)] = handler
        self._function.__code__ = self._code

    def _pass_through(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.original(*args, **kwargs)

    def undo(self) -> None:
        HANDLERS[id(self)] = self._pass_through  # which also keeps this id from being reused
        if self._function.__code__ is self._code:
            self._function.__code__ = self.original.__code__
