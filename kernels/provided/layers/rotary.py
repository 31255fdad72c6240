"""Rotary position embedding, with flash-attn's arguments."""

from __future__ import annotations

import torch
from torch import Tensor


def _positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return tokens + (offsets[:, None] if isinstance(offsets, Tensor) else offsets)
    segment = torch.searchsorted(cu_seqlens[1:-1].long(), tokens, right=True)
    shift = offsets[segment] if isinstance(offsets, Tensor) else offsets
    return tokens - cu_seqlens[segment] + shift


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`x` is (batch, tokens, heads, head_dim), without the batch where cu_seqlens is given."""
    positions, pairs = _positions(x, seqlen_offsets, cu_seqlens), cos.shape[-1]
    cos, sin = cos[positions].unsqueeze(-2).float(), sin[positions].unsqueeze(-2).float()
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    a, b = x[..., first], x[..., second]
    turned = a * cos - b * sin, a * sin + b * cos
    out = x if inplace else x.clone()
    out[..., first], out[..., second] = turned
    return out


apply_rotary_emb_func = apply_rotary_emb
