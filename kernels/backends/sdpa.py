"""PyTorch's own operator: the fallback for everything, so it refuses nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..base import HALF
from ..layout import additive_mask, expand_kv, unbroadcast
from ..signature import Signature

# The C binding, which no assignment to torch.nn.functional can replace: calling it cannot recurse.
NATIVE: Callable[..., Tensor] = torch._C._nn.scaled_dot_product_attention
HAS_GQA = torch.__version__ >= "2.5"
BATCH_LIMIT = 2**15

# (q, k, v, mask, dropout_p, is_causal, scale, enable_gqa)
Attention = Callable[
    [Tensor, Tensor, Tensor, Tensor | None, float, bool, float | None, bool], Tensor
]

_cudnn_enabled = torch._C._get_cudnn_sdp_enabled


def plain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    gqa: bool,
) -> Tensor:
    if gqa is False:
        if scale is None:
            return NATIVE(q, k, v, mask, dropout_p, causal)
    elif HAS_GQA:
        return NATIVE(q, k, v, mask, dropout_p, causal, scale=scale, enable_gqa=gqa)
    else:
        k, v = expand_kv(k, v, q.shape[-3])
    return NATIVE(q, k, v, mask, dropout_p, causal, scale=scale)


def _without_cudnn(
    attend: Attention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    gqa: bool,
) -> Tensor:
    # Any sdpa_kernel list that names cuDNN turns it back on. It is left on only for a caller
    # whose list excludes the math kernel, since no other kernel may be able to run.
    if not _cudnn_enabled() or not torch.backends.cuda.math_sdp_enabled():
        return attend(q, k, v, mask, dropout_p, causal, scale, gqa)
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        return attend(q, k, v, mask, dropout_p, causal, scale, gqa)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


def _usual(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    gqa: bool,
) -> Tensor:
    """plain() without cuDNN, spared two Python frames where cuDNN is already off."""
    if _cudnn_enabled() or not HAS_GQA:
        return _without_cudnn(plain, q, k, v, mask, dropout_p, causal, scale, gqa)
    if gqa is False and scale is None:
        return NATIVE(q, k, v, mask, dropout_p, causal)
    return NATIVE(q, k, v, mask, dropout_p, causal, scale=scale, enable_gqa=gqa)


def _ungrouped(
    fold: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    _gqa: bool,
) -> Tensor:
    """Grouped heads in a form that the memory-efficient kernel takes."""
    if not fold:
        return NATIVE(q, *expand_kv(k, v, q.shape[1]), mask, dropout_p, causal, scale=scale)
    folded = q.reshape(q.shape[0], k.shape[1], -1, q.shape[3])
    return NATIVE(folded, k, v, mask, dropout_p, False, scale=scale).reshape(q.shape)


def _with_mask_cast(
    attend: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Any, *options: Any
) -> Tensor:
    """The memory-efficient kernel takes a mask only in the query's dtype."""
    return attend(q, k, v, additive_mask(unbroadcast(mask), q.dtype), *options)


def _in_batches(
    attend: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any
) -> Tensor:
    parts = []
    for start in range(0, q.shape[0], BATCH_LIMIT):
        items = slice(start, start + BATCH_LIMIT)
        per_item = mask is not None and mask.ndim == 4 and mask.shape[0] > 1
        part = mask[items] if mask is not None and per_item else mask
        parts.append(attend(q[items], k[items], v[items], part, *options))
    return torch.cat(parts)


def flash_takes(call: Signature) -> bool:
    return (
        HAS_GQA
        and call.device.has_flash
        and call.mask is None
        and call.dtype in HALF
        and call.head_dim <= 256
        and (not call.causal or call.q_len == call.kv_len)
    )


def native_for(call: Signature) -> Attention:
    """The form of native SDPA that runs this call without cuDNN and in linear memory."""
    attend: Attention = plain
    if call.device.kind not in ("nvidia", "rocm"):
        return attend
    if call.mask and call.causal:  # only torch's math kernel rejects this, so the form must stay
        return _usual
    if call.grouped and (call.irregular or not flash_takes(call)):
        fold = not (call.irregular or call.causal or call.mask_per_query or call.mask_per_head)
        attend = partial(_ungrouped, fold)
    if call.mask_needs_cast:
        attend = partial(_with_mask_cast, attend)
    if call.batch > BATCH_LIMIT and not call.irregular:
        attend = partial(_in_batches, attend)
    return _usual if attend is plain else partial(_without_cudnn, attend)
