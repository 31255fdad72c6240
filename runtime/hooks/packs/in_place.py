"""Redirects a Python function itself, and not the names that it goes by.

Packs hold Sage's functions under aliases, in closures and inside custom operators, often from
before the router loaded. No search of modules finds all of those, but all share one function.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

Handler = Callable[[tuple[Any, ...], dict[str, Any]], Any]
_HANDLER = "_attention_router"
_TEMPLATE = f"""
def outer({{cells}}):
    def redirected(*args, {_HANDLER}, **kwargs):
        if False: ({{cells}})
        return {_HANDLER}(args, kwargs)
"""


def _forwarding_code(function: FunctionType) -> CodeType:
    """Python accepts only code with as many free variables as the function has cells."""
    cells = "".join(f"cell{n}, " for n in range(len(function.__closure__ or ())))
    code = compile(_TEMPLATE.format(cells=cells), __file__, "exec")
    for _ in ("outer", "redirected"):
        code = next(inner for inner in code.co_consts if isinstance(inner, CodeType))
    return code.replace(co_name=function.__code__.co_name)


def is_redirected(function: FunctionType) -> bool:
    return _HANDLER in (function.__kwdefaults__ or ())


class Redirection:
    def __init__(self, function: FunctionType) -> None:
        self._function, self.signature = function, inspect.signature(function)
        self._own_signature = vars(function).get("__signature__")
        parts = function.__globals__, function.__name__, function.__defaults__
        self.original = FunctionType(function.__code__, *parts, function.__closure__)
        self.original.__kwdefaults__ = function.__kwdefaults__

    def to(self, handler: Handler) -> None:
        function = self._function
        vars(function)["__signature__"] = self.signature  # ComfyUI and transformers inspect it
        function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), _HANDLER: handler}
        function.__code__, function.__defaults__ = _forwarding_code(function), None

    def undo(self) -> None:
        function, original = self._function, self.original
        function.__defaults__, function.__code__ = original.__defaults__, original.__code__
        function.__kwdefaults__ = original.__kwdefaults__
        if self._own_signature is None:
            vars(function).pop("__signature__", None)
