"""Memory layouts and mask forms that several backends need."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

INT32_SPAN = 2**31
Layout = Literal["heads first", "tokens first", "like the query"]


def aligned(tensor: Tensor) -> Tensor:
    """Returns the tensor, or a copy where 16-byte loads with 32-bit offsets could not read it."""
    batch, heads, tokens, width = tensor.shape
    by_batch, by_head, by_token, by_channel = tensor.stride()
    # From first element to last: a view of fused QKV spans three times its size.
    span = (batch - 1) * by_batch + (heads - 1) * by_head + (tokens - 1) * by_token + width
    if (
        by_channel == 1
        and not (by_batch | by_head | by_token) % 8
        and not tensor.data_ptr() % 16
        and span < INT32_SPAN
    ):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def is_tokens_first(tensor: Tensor) -> bool:
    """Says whether it lies in memory as (batch, tokens, heads, head_dim)."""
    return tensor.stride(2) > tensor.stride(1)


def tokens_first_strides(tensor: Tensor) -> tuple[int, int, int, int]:
    """Returns the strides that it would have if it lay densely with its tokens first."""
    _, heads, tokens, width = tensor.shape
    return tokens * heads * width, width, heads * width, 1


def empty_output(q: Tensor, device: str | None = None) -> Tensor:
    """Makes an output in the query's order, so that the caller's reshape copies nothing."""
    if not is_tokens_first(q):
        return q.new_empty(q.shape, device=device)
    return q.new_empty_strided(q.shape, tokens_first_strides(q), device=device)


def empty_laid_out(q: Tensor, width: int, layout: Layout, device: str | None = None) -> Tensor:
    """Makes a dense result for this query. On the meta device, it only gives the strides."""
    shape = (*q.shape[:3], width)
    if layout == "like the query" and width == q.shape[3]:
        return torch.empty_like(q, device=device)
    inner_to_outer = {"heads first": (2, 1, 0), "tokens first": (1, 2, 0)}.get(layout)
    strides, step = [1] * 4, width
    for axis in inner_to_outer or sorted((2, 1, 0), key=q.stride):
        strides[axis], step = step, step * shape[axis]
    return q.new_empty_strided(shape, strides, device=device)


def laid_out(out: Tensor, q: Tensor, layout: Layout) -> Tensor:
    """Gives a result the strides that a caller's .view() needs, and copies only where it must."""
    strides = out.stride()
    if layout == "like the query" and strides == q.stride():
        return out
    if layout == "tokens first" and strides == tokens_first_strides(out):
        return out
    if out.shape[:3] != q.shape[:3]:  # torch broadcast the inputs
        return out
    wanted = empty_laid_out(q, out.shape[3], layout, "meta").stride()
    if all(a == b or size == 1 for a, b, size in zip(strides, wanted, out.shape, strict=True)):
        return out if strides == wanted else out.as_strided(out.shape, wanted)
    return out.new_empty_strided(out.shape, wanted).copy_(out)


def expand_kv(k: Tensor, v: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """Repeats grouped keys and values, so that each query head has its own."""
    if k.shape[-3] == heads and v.shape[-3] == heads:
        return k, v
    return (
        k.repeat_interleave(heads // k.shape[-3], dim=-3),
        v.repeat_interleave(heads // v.shape[-3], dim=-3),
    )


def unbroadcast(mask: Tensor) -> Tensor:
    """Returns the mask as 4-D, with expanded axes back at size 1 so that no copy repeats them."""
    mask = mask[(None,) * (4 - mask.ndim)] if mask.ndim < 4 else mask
    if 0 not in mask.stride():
        return mask
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]


def additive_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts any mask into a bias of this dtype."""
    if mask.dtype == dtype:
        return mask
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, float("-inf"))
    if dtype.itemsize > mask.element_size():
        return mask.to(dtype)
    # A finite minimum must stay finite: a row of them averages, a row of -inf gives zeros.
    limits = torch.finfo(dtype)
    return torch.where(mask.isinf(), mask, mask.clamp(limits.min, limits.max)).to(dtype)


def aligned_bias(mask: Tensor, q: Tensor, kv_len: int) -> Tensor:
    """Makes an additive mask in the query's dtype whose rows start on 16-byte boundaries."""
    bias = additive_mask(unbroadcast(mask), q.dtype)
    *by_row, by_key = bias.stride()
    if bias.shape[3] == kv_len and by_key == 1 and not any(s % 8 for s in by_row):
        if not bias.data_ptr() % 16:
            return bias
    padded = bias.new_empty((*bias.shape[:3], kv_len + -kv_len % 8))
    return padded[..., :kv_len].copy_(bias)
