"""flash-attn's results from plain torch, a block of rows at a time so that memory stays linear.

The router runs ordinary calls itself. This is for windows, ALiBi, soft caps, dropout, gradients and
the log-sum-exp. As in flash-attn, scores are never held in fewer than 32 bits.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..layout import expand_kv
from ..segments import Cuts

SCORES_AT_ONCE = 2**26


class Options(NamedTuple):
    """flash-attn's options, in the order of its arguments."""

    dropout_p: float
    scale: float | None
    causal: bool
    window: tuple[int, int]  # keys to the left and right of the query's own; -1 is no limit
    softcap: float
    slopes: Tensor | None  # (heads,) or (batch, heads)


class _Block(NamedTuple):
    """Some query rows, with the keys that any of them sees."""

    rows: slice
    keys: slice
    ahead: Tensor  # how far each key lies after each query's own
    is_seen: Tensor


def _blocks(q: Tensor, kv_len: int, options: Options) -> Iterator[_Block]:
    """Cuts the rows that see a key into blocks. The last query lines up with the last key."""
    batch, heads, q_len, _ = q.shape
    left, right = (q_len + kv_len if reach < 0 else reach for reach in options.window)
    right, shift = 0 if options.causal else right, kv_len - q_len
    step = max(16, SCORES_AT_ONCE // max(1, batch * heads * kv_len))
    for first in range(max(0, -shift - right), q_len if kv_len else 0, step):
        end = min(first + step, q_len)
        keys = slice(max(0, first + shift - left), min(kv_len, end + shift + right))
        own = torch.arange(first + shift, end + shift, device=q.device)
        ahead = torch.arange(keys.start, keys.stop, device=q.device) - own[:, None]
        yield _Block(slice(first, end), keys, ahead, (ahead >= -left) & (ahead <= right))


def _scores(q: Tensor, k: Tensor, block: _Block, options: Options) -> Tensor:
    wide = torch.promote_types(q.dtype, torch.float32)
    scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
    scores = q[:, :, block.rows].to(wide) @ k[:, :, block.keys].to(wide).mT * scale
    if options.softcap > 0:
        scores = (scores / options.softcap).tanh() * options.softcap
    if options.slopes is not None:
        scores = scores - options.slopes.to(wide).view(-1, q.shape[1], 1, 1) * block.ahead.abs()
    return scores.masked_fill(~block.is_seen, float("-inf"))


def _attend(q: Tensor, k: Tensor, v: Tensor, block: _Block, options: Options) -> Tensor:
    values = v[:, :, block.keys]
    if options.softcap > 0 or options.slopes is not None:  # SDPA takes a bias only in Q's dtype
        weights = _scores(q, k, block, options).softmax(-1)
        return functional.dropout(weights, options.dropout_p) @ values.to(weights.dtype)
    inputs = q[:, :, block.rows], k[:, :, block.keys], values
    return functional.scaled_dot_product_attention(
        *inputs, block.is_seen, options.dropout_p, scale=options.scale
    )


def _heads_first(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return q.transpose(1, 2), *expand_kv(k.transpose(1, 2), v.transpose(1, 2), q.shape[2])


def dense(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """Attends on (batch, tokens, heads, head_dim). A query with no key gives zeros."""
    out = q.new_zeros(*q.shape[:3], v.shape[3])
    q, k, v = _heads_first(q, k, v)
    with torch.autocast(q.device.type, enabled=False):
        for block in _blocks(q, k.shape[2], options):
            out[:, block.rows] = _attend(q, k, v, block, options).transpose(1, 2)
    return out


@torch.no_grad()
def dense_log_sums(q: Tensor, k: Tensor, options: Options) -> Tensor:
    """Gives each log-sum-exp as (batch, heads, tokens). With no key, flash-attn's is infinity."""
    q, k, _ = _heads_first(q, k, k[..., :0])
    sums = q.new_full(q.shape[:3], float("inf"), dtype=torch.float32)
    with torch.autocast(q.device.type, enabled=False):
        for block in _blocks(q, k.shape[2], options):
            sums[:, :, block.rows] = _scores(q, k, block, options).logsumexp(-1)
    return sums


def _segments(cuts: tuple[Cuts, Cuts], options: Options) -> Iterator[tuple[slice, slice, Options]]:
    spans = (pairwise(side.checked(side.offsets.tolist())) for side in cuts)
    for index, (rows, keys) in enumerate(zip(*spans, strict=True)):
        own = options
        if options.slopes is not None and options.slopes.ndim == 2:
            own = options._replace(slopes=options.slopes[index])
        yield slice(*rows), slice(*keys), own


def varlen(q: Tensor, k: Tensor, v: Tensor, cuts: tuple[Cuts, Cuts], options: Options) -> Tensor:
    """Attends within each segment of (tokens, heads, head_dim)."""
    out = q.new_zeros(*q.shape[:2], v.shape[2])
    for rows, keys, own in _segments(cuts, options):
        out[rows] = dense(q[None, rows], k[None, keys], v[None, keys], own)[0]
    return out


def varlen_log_sums(q: Tensor, k: Tensor, cuts: tuple[Cuts, Cuts], options: Options) -> Tensor:
    """Gives each log-sum-exp as (heads, tokens)."""
    sums = q.new_full((q.shape[1], len(q)), float("inf"), dtype=torch.float32)
    for rows, keys, own in _segments(cuts, options):
        sums[:, rows] = dense_log_sums(q[None, rows], k[None, keys], own)[0]
    return sums
