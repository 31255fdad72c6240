"""Rotary position embedding. The names are flash-attn's, the private ones too: models subclass."""

from __future__ import annotations

from typing import Any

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
    """Turns pairs of channels of (batch, tokens, heads, head_dim) by their token's angles.

    With cu_seqlens there is no batch. A token in no segment, or one that a tensor of offsets puts
    past the table, is not turned.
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


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Gives each pair of channels a quarter turn."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack((-b, a), axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Turns `x` by tables that have a row for each token, and may have a batch."""
    cos, sin = (
        torch.stack((table, table), -1 if interleaved else -2).flatten(-2).unsqueeze(-2)
        for table in (cos, sin)
    )
    paired, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return torch.cat((paired * cos + rotate_half(paired, interleaved) * sin, rest), -1)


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
    """Is apply_rotary, with its arguments in another order."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns Q and K in place, in (batch, tokens, 3, heads, head_dim) or with the heads joined."""
    parts: tuple[int | slice, int | slice] = 0, 1
    if qkv.ndim == 4:
        if num_heads_q is None or (qkv.shape[2] - num_heads_q) % 2:
            raise ValueError("num_heads_q must leave as many heads of qkv for K as for V")
        parts = slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2)
    for_keys = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    for part, tables in zip(parts, ((cos, sin), for_keys), strict=True):
        apply_rotary_emb(qkv[:, :, part], *tables, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Turns K in place, in (batch, tokens, 2, heads, head_dim)."""
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


class RotaryEmbedding(torch.nn.Module):
    """Turns Q and K in place. With `scale_base` it is xPos, which also damps by distance."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        scale = None if scale_base is None else self._decays(device)
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", scale, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _shares(self, device: Any) -> Tensor:
        """How far along the head each pair lies, from 0 to 1."""
        return torch.arange(0, self.dim, 2, device=device).float() / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return torch.pow(self.base, self._shares(device)).reciprocal()

    def _decays(self, device: Any) -> Tensor:
        return (self._shares(device) + 0.4) / 1.4

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        table = self._cos_cached
        fits = table is not None and (table.device, table.dtype) == (device, dtype)
        if fits and seqlen <= self._seq_len_cached:
            return
        # Casting the model rounds its buffers, and a position would multiply that error.
        is_whole = self.inv_freq.dtype == torch.float32
        frequencies = self.inv_freq.to(device) if is_whole else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, device=device).float()[:, None]
        angles, self._seq_len_cached = positions * frequencies, seqlen
        tables = torch.stack((angles.cos(), angles.sin()))
        if self.scale_base is not None:
            damping = self._decays(device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / damping).to(dtype)
            tables = tables * damping
        self._cos_cached, self._sin_cached = tables.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Turns `qkv`, or Q and `kv`. A tensor of offsets needs `max_seqlen` once."""
        if max_seqlen is None and isinstance(seqlen_offset, int):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        for_queries = for_keys = self._cos_cached, self._sin_cached
        if self.scale_base is not None:
            for_keys = self._cos_k_cached, self._sin_k_cached
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *for_queries, *for_keys, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, *for_queries, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *for_keys, self.interleaved, seqlen_offset)
