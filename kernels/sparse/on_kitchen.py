"""Puts the tokens in order, a few heads at a time, for comfy-kitchen's sparse kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..call import Call
from ..layout import aligned, empty_output
from .grouping import find_orders
from .orders import SMALLEST_SCRATCH, marked_in, orders_for, pinned_count

BLOCK = 64
SCRATCH_PER_BYTE = 5.6  # of Q: three ordered copies, the kernel's rounded ones, and its result
SCRATCH_SHARE = 0.6
WORD = torch.complex128  # torch indexes by element, so the widest type moves rows quickest


def _gathered(x: Tensor, at: tuple[Tensor, Tensor]) -> Tensor:
    """As (1, tokens, heads, channels)."""
    return x.view(WORD)[at].view(x.dtype)[None].transpose(1, 2)


def _in_pieces(attend: Callable[..., Tensor], q: Tensor, most: int, dense_blocks: int) -> Tensor:
    """The kernel takes no more queries than keys, and padding that was dropped leaves fewer."""
    if q.shape[1] <= most:
        return attend(q, sink_q=[0, dense_blocks])
    size = most // BLOCK * BLOCK or most
    pieces = (
        attend(q[:, first : first + size], sink_q=[0, max(0, dense_blocks - first // BLOCK)])
        for first in range(0, q.shape[1], size)
    )
    return torch.cat(tuple(pieces), 1)


def attend(sol_attn: Callable[..., Tensor], call: Call, keep: float) -> Tensor:
    """Each block of queries computes the pinned keys and that share of the rest."""
    orders = orders_for(call, partial(find_orders, call.q, call.k))
    (batch, heads, q_len, _), kv_len, marked = call.q.shape, call.k.shape[2], marked_in(call)
    dense_blocks = -(-pinned_count(q_len, marked.queries) // BLOCK)
    exact = pinned_count(kv_len, marked.keys) if keep < 1 else kv_len
    # It takes no ratio of 1, and with 0 chooses by another rule.
    options = {"sink_blocks": [0, -(-exact // BLOCK)], "topk_ratio": min(max(keep, 1e-4), 0.999)}
    (q, k, v), out = map(aligned, call.qkv), empty_output(call.q)
    size = max(q.numel(), k.numel()) * q.element_size()
    scratch = max(SMALLEST_SCRATCH, size * SCRATCH_SHARE)
    at_once = max(1, int(batch * heads * scratch / (size * SCRATCH_PER_BYTE)))
    numbers = torch.arange(heads, device=q.device)[:, None]
    q_orders, k_orders = (order.unflatten(0, (batch, heads)) for order in orders)
    for item in range(batch):
        for first in range(0, heads, at_once):
            some = slice(first, first + at_once)
            queries, keys = ((numbers[some], x[item, some].long()) for x in (q_orders, k_orders))
            ordered_k, ordered_v = _gathered(k[item], keys), _gathered(v[item], keys)
            run = partial(sol_attn, k=ordered_k, v=ordered_v, scale=call.scale, **options)
            result = _in_pieces(run, _gathered(q[item], queries), kv_len, dense_blocks)
            out[item].view(WORD)[queries] = result[0].transpose(0, 1).view(WORD)
            del ordered_k, ordered_v, run, result
    return out
