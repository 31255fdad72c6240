"""What takes the place of torch's scaled_dot_product_attention."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, float32
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function
from torch.overrides import has_torch_function_variadic as _is_intercepted

from ....kernels.backends.sdpa import NATIVE, as_given, is_cudnn_on
from ....kernels.call import Call
from ...calls.scope import CHOSEN, INSIDE_NODE, WRAPPED, Origin, nested
from ...routing import compiled
from ...routing.router import Key
from ..base import Hook

NAME = "scaled_dot_product_attention"
_autocasting = torch._C._is_any_autocast_enabled
_stride, _address = Tensor.stride, Tensor.data_ptr  # looking them up on each tensor takes longer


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

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        """Most small calls go to torch untouched. They skip even the making of a Call."""
        known_by = None
        if not is_dynamo_compiling() and not _is_intercepted(query, key, value, attn_mask):
            router = self._router
            scope = INSIDE_NODE.get() or router.running
            try:
                is_plain = is_causal is enable_gqa is False and scale is None and dropout_p == 0
                # Safety needs the strides, and with the sizes they stand in for the shapes. Two
                # shapes that shared all this would both still get torch's own result.
                known_by = (
                    _stride(query),
                    _stride(key),
                    _stride(value),
                    query.nbytes,
                    key.nbytes,
                    dtype := query.dtype,
                    query.is_cuda,
                    attn_mask is None or (attn_mask.shape, attn_mask.dtype),
                    is_plain or (dropout_p, is_causal, scale, enable_gqa),
                    dtype is float32 and _autocasting(),
                    scope,
                    CHOSEN.get() or scope.choice,
                    self._origin,
                )
                count = router.shortcuts.get(known_by)
                if count:
                    starts = _address(query) | _address(key) | _address(value)
                    if attn_mask is not None:
                        starts |= _address(attn_mask)
            except (AttributeError, RuntimeError, TypeError):  # no plain tensors or options
                count = known_by = None
            if count and not (starts & 15 or is_cudnn_on()):
                count.count += 1
                try:
                    if is_plain and attn_mask is None:
                        return NATIVE(query, key, value)
                    if scale is None and enable_gqa is False:
                        return NATIVE(query, key, value, attn_mask, dropout_p, is_causal)
                    given = query, key, value, attn_mask, dropout_p, is_causal
                    return as_given(Call(*given, scale=scale, enable_gqa=enable_gqa))
                except (IndexError, RuntimeError):  # the router may know how to run it
                    count.count -= 1
        options: dict[str, Any] = {
            "attn_mask": attn_mask,
            "dropout_p": dropout_p,
            "is_causal": is_causal,
        }
        # Older wrappers and torch 2.4 know neither of these.
        if scale is not None:
            options["scale"] = scale
        if enable_gqa is not False:
            options["enable_gqa"] = enable_gqa
        return self._route((query, key, value), options, known_by)

    def _route(self, inputs: Any, options: dict[str, Any], known_by: Key | None) -> Any:
        if is_dynamo_compiling():
            if not self._hook.active:
                return NATIVE(*inputs, **options)
            out = compiled.trace(self._origin, *inputs, **options)
            return self._below(*inputs, **options) if out is None else out
        call = Call(*inputs, **options)
        if known_by is None and _is_intercepted(*inputs, call.mask.tensor):
            # torch's nested tensors know the builtin by identity; others look up the public name.
            if any(getattr(tensor, "is_nested", False) is True for tensor in inputs):
                return as_given(call)
            return handle_torch_function(self, call.tensors, *inputs, **options)
        if not self._hook.is_routing and not self._hook.note_call():
            return as_given(call)
        out = self._router.run(call, self._origin, known_by if self._hook.is_routing else None)
        return nested(WRAPPED, self._below, *inputs, **options) if out is None else out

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
