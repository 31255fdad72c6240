"""Puts the tokens in order, a few heads at a time, for comfy-kitchen's sparse kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from ..call import Call, Runner, Sparsity
from ..layout import aligned, empty_output
from .budget import found_once, shares_by_slice
from .kmeans import find_orders
from .orders import SMALLEST_SCRATCH, marked_in, pinned_count

BLOCK = 64
SCRATCH_PER_BYTE = 5.8  # of Q: three ordered copies, the kernel's rounded ones, and its result
SCRATCH_SHARE = 0.6
WORD = torch.complex128  # torch indexes by element, so the widest type moves rows quickest


def _gathered(x: Tensor, at: tuple[Tensor, Tensor]) -> Tensor:
    """Gathers rows as (1, tokens, heads, channels)."""
    return x.view(WORD)[at].view(x.dtype)[None].transpose(1, 2)


def _in_pieces(sol_attn: Callable[..., Tensor], q: Tensor, kv_len: int, dense_rows: int) -> Tensor:
    """Runs the queries in pieces, since the kernel takes no more of them than there are keys.

    Told to group keys, it weighs the skipped blocks for each query and not for their mean, which
    cuts the error by 30%. Given only the last block to group, it leaves our order alone.
    """
    pieces = []
    for stop in reversed(range(q.shape[1], 0, -kv_len)):  # the short piece holds the dense rows
        start = max(0, stop - kv_len)
        last_block = (kv_len - 1) // BLOCK * BLOCK if stop >= kv_len else None
        dense_blocks = [0, max(0, -((start - dense_rows) // BLOCK))]
        pieces.append(sol_attn(q[:, start:stop], sink_q=dense_blocks, key_order_from=last_block))
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)


def _redo_rows(exact: Runner, call: Call, rows: Tensor, out: Tensor) -> None:
    """Computes these (batch, heads, count) rows exactly, in place."""
    at = rows[..., None].long().expand(*rows.shape, out.shape[3])
    out.scatter_(2, at, exact(call.replace(q=call.q.gather(2, at))))


def attend(
    sol_attn: Callable[..., Tensor], exact: Runner, call: Call, sparsity: Sparsity
) -> Tensor:
    """Computes the pinned keys, and one share of the rest for all rows of a slice's heads."""
    (batch, heads, q_len, _), kv_len, marked = call.q.shape, call.k.shape[2], marked_in(call)
    with torch.autocast(call.q.device.type, enabled=False):
        orders = found_once(sparsity, partial(find_orders, call.q, call.k, marked))
    pinned_rows = pinned_count(q_len, marked.queries)
    # Each slice would wait for its dense rows, so strays alone are left to one call at the end.
    dense_rows = pinned_rows if marked.queries or sparsity.keep >= 1 else 0
    (q, k, v), out = map(aligned, call.qkv), empty_output(call.q)
    size = max(q.numel(), k.numel()) * q.element_size()
    scratch = max(SMALLEST_SCRATCH, size * SCRATCH_SHARE)
    at_once = max(1, int(batch * heads * scratch / (size * SCRATCH_PER_BYTE)))
    numbers, shares = shares_by_slice(call, sparsity, at_once)
    q_orders, k_orders = (order.unflatten(0, (batch, heads)) for order in orders)
    sinks = pinned_count(kv_len, marked.keys) if sparsity.keep < 1 else kv_len
    options = {"sink_blocks": [0, -(-sinks // BLOCK)], "scale": call.scale}
    for item, first in product(range(batch), range(0, heads, at_once)):
        # It takes no ratio of 1, and with 0 chooses by another rule.
        ratio = min(max(float(shares[item, first]), 1e-4), 0.999)
        some = numbers[item, first : first + at_once]
        queries, keys = ((some[:, None], x[item, some].long()) for x in (q_orders, k_orders))
        ordered_k, ordered_v = _gathered(k[item], keys), _gathered(v[item], keys)
        run = partial(sol_attn, k=ordered_k, v=ordered_v, topk_ratio=ratio, **options)
        result = _in_pieces(run, _gathered(q[item], queries), kv_len, dense_rows)
        out[item].view(WORD)[queries] = result[0].transpose(0, 1).view(WORD)
        del ordered_k, ordered_v, run, result
    if not dense_rows:
        _redo_rows(exact, call, q_orders[..., :pinned_rows], out)
    return out
