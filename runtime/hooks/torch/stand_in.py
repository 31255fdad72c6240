"""What takes the place of torch's scaled_dot_product_attention."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function_variadic

from ....kernels.backends.sdpa import NATIVE, as_given
from ....kernels.call import Call
from ...calls.scope import WRAPPED, Origin, nested
from ...routing import compiled
from ..base import Hook

NAME = "scaled_dot_product_attention"


class StandIn:
    """An object, since the original is a builtin and a Python function differs from one: it binds
    as a method, TorchScript compiles it, and tables of handlers would not find it."""

    def __init__(self, hook: Hook, origin: Origin, below: Callable[..., Tensor]) -> None:
        """`below` is what was there before: the builtin, or another pack's wrapper of it."""
        self._hook, self._router, self._origin, self._below = hook, hook.router, origin, below
        for name in ("__name__", "__qualname__", "__module__", "__doc__"):
            setattr(self, name, getattr(NATIVE, name))
        # TorchScript then emits the native operator, as it does without the hook.
        torch.jit._builtins._register_builtin(self, f"aten::{NAME}")
        _NEVER_FREED.append(self)  # that table holds only the id

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            if not self._hook.active:
                return NATIVE(*args, **kwargs)
            out = compiled.trace(self._origin, *args, **kwargs)
            return self._below(*args, **kwargs) if out is None else out
        try:
            call = Call(*args, **kwargs)
        except TypeError:
            return NATIVE(*args, **kwargs)  # for torch's own message
        if has_torch_function_variadic(call.q, call.k, call.v, call.mask.tensor):
            # torch's nested tensors know the builtin by identity; others look up the public name.
            if any(getattr(tensor, "is_nested", False) is True for tensor in call.qkv):
                return NATIVE(*args, **kwargs)
            return handle_torch_function(self, call.tensors, *args, **kwargs)
        if not self._hook.is_routing and not self._hook.note_call():
            return as_given(call)
        out = self._router.run(call, self._origin)
        return nested(WRAPPED, self._below, *args, **kwargs) if out is None else out

    def __eq__(self, other: object) -> bool:
        return other is NATIVE or isinstance(other, StandIn)

    def __hash__(self) -> int:
        return hash(NATIVE)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model then loads where the pack is not installed."""
        return pkgutil.resolve_name, (f"torch.nn.functional:{NAME}",)

    def __repr__(self) -> str:
        return f"<{NAME}, routed by Attention Router>"


_NEVER_FREED: list[StandIn] = []
