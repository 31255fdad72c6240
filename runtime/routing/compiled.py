"""Under torch.compile a call becomes one opaque operator, which routes it when the graph runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...kernels.backends.sdpa import plain
from ...kernels.layout import tokens_first_strides
from ..calls.describe import autocast_inputs
from ..calls.scope import Origin

# A graph cannot call back into the host's function, so only the wish for exactness travels.
_ORIGINS = (Origin(), Origin(host_exact=True), Origin(model_exact="in a compiled graph"))
_SCHEMA = (
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale, bool gqa, int origin)"
    " -> Tensor"
)


def _tokens_first_like(q: Tensor, _k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], v.shape[3])).transpose(1, 2)


def register(dispatch: Callable[..., Tensor | None]) -> None:
    def run(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float | None,
        gqa: bool,
        origin: int,
    ) -> Tensor:
        out: Any = dispatch(q, k, v, mask, 0.0, causal, scale, gqa, _ORIGINS[origin])
        # The graph was compiled for one layout, whichever backend runs now.
        if out.transpose(1, 2).is_contiguous() and not out.data_ptr() % 16:
            return out.as_strided(out.shape, tokens_first_strides(out)).detach()
        return _tokens_first_like(q, k, v).copy_(out)

    operator = torch.library.custom_op(
        "attention_router::attention", run, mutates_args=(), schema=_SCHEMA
    )
    operator.register_fake(_tokens_first_like)


def _suits_operator(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float) -> bool:
    inputs = (q, k, v) if mask is None else (q, k, v, mask)
    for tensor in inputs:
        if type(tensor) is not Tensor or tensor.is_nested:
            return False
        if torch.is_grad_enabled() and tensor.requires_grad:
            return False
    # Up to torch 2.11, is_exporting() is true under any compile.
    exporting = getattr(torch.compiler, "_is_exporting_flag", False)
    if dropout_p != 0 or exporting or not q.ndim == k.ndim == v.ndim == 4:
        return False
    return q.shape[0] == k.shape[0] == v.shape[0] and q.shape[1] >= k.shape[1]


def trace(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    gqa: bool,
    origin: Origin,
) -> Tensor | None:
    on_nvidia = q.is_cuda and torch.version.hip is None
    if origin.model_choice or origin.wrapper or not (on_nvidia or origin.host_is_sdpa):
        return None
    if not _suits_operator(q, k, v, mask, dropout_p):
        return plain(q, k, v, mask, dropout_p, causal, scale, gqa)
    q, k, v, mask = autocast_inputs(q, k, v, mask)
    number = 2 if origin.model_exact else 1 if origin.host_exact else 0
    out: Tensor = torch.ops.attention_router.attention(q, k, v, mask, causal, scale, gqa, number)
    return out
