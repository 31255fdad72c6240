"""flash-attn's results from plain torch, a block of rows at a time so that memory stays linear.

The router runs ordinary calls itself. This is for windows, ALiBi, soft caps, dropout and gradients.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..layout import expand_kv
from ..segments import Cuts

SCORES_AT_ONCE = 2**26


class Options(NamedTuple):
    dropout_p: float
    scale: float | None
    causal: bool
    window: tuple[int, int]  # keys to the left and right of the query's own; -1 is no limit
    softcap: float
    slopes: Tensor | None  # (heads,) or (batch, heads)


def _block(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, options: Options) -> Tensor:
    if not options.softcap:
        return functional.scaled_dot_product_attention(
            q, k, v, bias.to(q.dtype), options.dropout_p, scale=options.scale
        )
    scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
    scores = (q.float() @ k.float().mT * (scale / options.softcap)).tanh() * options.softcap
    return functional.dropout((scores + bias).softmax(-1), options.dropout_p).to(v.dtype) @ v


def dense(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """On (batch, tokens, heads, head_dim). The last query lines up with the last key."""
    (batch, q_len, heads, _), kv_len = q.shape, k.shape[1]
    out = q.new_zeros(batch, q_len, heads, v.shape[3])
    k, v = expand_kv(k.transpose(1, 2), v.transpose(1, 2), heads)
    left, right = (q_len + kv_len if reach < 0 else reach for reach in options.window)
    right, shift = 0 if options.causal else right, kv_len - q_len
    step = max(16, SCORES_AT_ONCE // max(1, batch * heads * kv_len))
    for first in range(max(0, -shift - right), q_len if kv_len else 0, step):
        end = min(first + step, q_len)
        keys = slice(max(0, first + shift - left), min(kv_len, end + shift + right))
        own = torch.arange(first + shift, end + shift, device=q.device)
        ahead = torch.arange(keys.start, keys.stop, device=q.device) - own[:, None]
        bias = torch.where((ahead >= -left) & (ahead <= right), 0.0, float("-inf"))
        if options.slopes is not None:
            bias = bias - options.slopes.view(-1, heads, 1, 1) * ahead.abs()
        rows = q[:, first:end].transpose(1, 2)
        out[:, first:end] = _block(rows, k[:, :, keys], v[:, :, keys], bias, options).transpose(
            1, 2
        )
    return out


def varlen(q: Tensor, k: Tensor, v: Tensor, queries: Cuts, keys: Cuts, options: Options) -> Tensor:
    """On (tokens, heads, head_dim)."""
    out = q.new_zeros(*q.shape[:2], v.shape[2])
    spans = (pairwise(cuts.checked(cuts.offsets.tolist())) for cuts in (queries, keys))
    for index, (rows, seen) in enumerate(zip(*spans, strict=True)):
        own = options
        if options.slopes is not None and options.slopes.ndim == 2:
            own = options._replace(slopes=options.slopes[index])
        inputs = q[None, slice(*rows)], k[None, slice(*seen)], v[None, slice(*seen)]
        out[slice(*rows)] = dense(*inputs, own)[0]
    return out
