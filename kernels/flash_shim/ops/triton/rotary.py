"""Turns pairs of channels by their token's angles, with flash-attn's arguments."""

from __future__ import annotations

import torch
from torch import Tensor


def _positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Negative for a token in no segment."""
    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return tokens + (offsets[:, None] if isinstance(offsets, Tensor) else offsets)
    segment = torch.searchsorted(cu_seqlens[1:-1].long(), tokens, right=True)
    shift = offsets[segment] if isinstance(offsets, Tensor) else offsets
    is_inside = (tokens >= cu_seqlens[0]) & (tokens < cu_seqlens[-1])
    return torch.where(is_inside, tokens - cu_seqlens[segment] + shift, -1)


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`x` is (batch, tokens, heads, head_dim), without the batch where cu_seqlens is given.

    A token in no segment, or one that a tensor of offsets puts past the table, is not turned.
    """
    (known, pairs), longest = cos.shape, x.shape[1] if cu_seqlens is None else max_seqlen or 0
    needed = longest + (0 if isinstance(seqlen_offsets, Tensor) else seqlen_offsets)
    if needed > known:
        raise ValueError(f"cos and sin have {known} positions, but {needed} are needed")
    positions = _positions(x, seqlen_offsets, cu_seqlens)
    rows = positions.clamp(0, known - 1)
    is_turned = (rows == positions)[..., None, None]
    cos = torch.where(is_turned, cos[rows].unsqueeze(-2).float(), 1)
    sin = torch.where(is_turned, sin[rows].unsqueeze(-2).float() * (-1 if conjugate else 1), 0)
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    a, b = x[..., first], x[..., second]
    turned = a * cos - b * sin, a * sin + b * cos
    out = x if inplace else x.clone()
    out[..., first], out[..., second] = turned
    return out
