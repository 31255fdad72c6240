"""What takes the place of torch's scaled_dot_product_attention."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function
from torch.overrides import has_torch_function_variadic as _is_intercepted

from ....kernels.backends.sdpa import NATIVE, natively
from ....kernels.call import Call
from ...calls.choice import WRAPPED, nested
from ...calls.origin import Origin
from ...guards.outcomes import Verbatim
from ...routing import compiled
from ..base import Hook

NAME = "scaled_dot_product_attention"


def _keywords(mask: Any, dropout_p: Any, is_causal: Any, scale: Any, gqa: Any) -> dict[str, Any]:
    options = {"attn_mask": mask, "dropout_p": dropout_p, "is_causal": is_causal}
    # Older wrappers and torch 2.4 know neither of these.
    if scale is not None:
        options["scale"] = scale
    if gqa is not False:
        options["enable_gqa"] = gqa
    return options


class SdpaProxy:
    """An object, since the original is a builtin and a Python function differs from one: it binds
    as a method, TorchScript compiles it, and tables of handlers would not find it."""

    def __init__(self, hook: Hook, origin: Origin, below: Callable[..., Tensor]) -> None:
        """`below` is what was there before: the builtin, or another pack's wrapper of it."""
        self._hook, self._origin, self._below = hook, origin, below
        self._attend, self._own = hook.router.attend, self._on_wrapper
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
        compiling, hook = is_dynamo_compiling(), self._hook
        mask, causal, gqa = attn_mask, is_causal, enable_gqa
        if not compiling and not _is_intercepted(query, key, value, mask):
            if not hook.is_routing and not hook.note_call():
                options = _keywords(mask, dropout_p, causal, scale, gqa)
                return self._below(query, key, value, **options)
            out = self._attend(
                self._origin, self._own, query, key, value, mask, dropout_p, causal, scale, gqa
            )
            return out.value if type(out) is Verbatim else out
        inputs, options = (query, key, value), _keywords(mask, dropout_p, causal, scale, gqa)
        if compiling:
            if not hook.active:
                return self._below(*inputs, **options)
            out = compiled.trace(self._origin, *inputs, **options)
            return self._below(*inputs, **options) if out is None else out
        # torch's nested tensors know the builtin by identity; others look up the public name.
        if any(getattr(tensor, "is_nested", False) is True for tensor in inputs):
            return natively(*inputs, mask, dropout_p, causal, scale, gqa)
        return handle_torch_function(self, (*inputs, mask), *inputs, **options)

    def _on_wrapper(self, call: Call, _by_model: bool) -> Verbatim:
        options = _keywords(
            call.mask.tensor, call.dropout_p, call.mask.causal, call.scale, call.gqa
        )
        return Verbatim(nested(WRAPPED, self._below, *call.qkv, **options))

    def __eq__(self, other: object) -> bool:
        return other is NATIVE or isinstance(other, SdpaProxy)

    def __hash__(self) -> int:
        return hash(NATIVE)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model then loads where the pack is not installed."""
        return pkgutil.resolve_name, (f"torch.nn.functional:{NAME}",)

    def __repr__(self) -> str:
        return f"<{NAME}, routed by Attention Router>"


_NEVER_FREED: list[SdpaProxy] = []
