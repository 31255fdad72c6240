"""Runs a call in slices of its batch, heads or rows, to bound a kernel's scratch memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .call import Bias, Call, Runner
from .layout import Layout, empty_laid_out, empty_output, unbroadcast

MIB = 2**20
LARGEST_BUDGET = 2048 * MIB  # keeps every slice within 32-bit offsets
SCRATCH_SHARE = 0.097  # of Q, K, V and the output, which are all that stock's exact kernels hold


class Slicing(NamedTuple):
    """How much scratch memory a kernel needs, and so when and how finely to slice its calls."""

    per_query_byte: float  # the kernel's scratch and output, for each byte of Q
    per_key_byte: float  # and for each byte of K
    from_bytes: int  # a smaller Q runs whole
    smallest_budget: int  # for a slice's scratch. Smaller slices cost more time than they are worth


def query_heads(call: Call, kv_heads: slice) -> slice:
    """Returns the query heads that share these key heads."""
    group = call.q.shape[1] // call.k.shape[1]
    return slice(kv_heads.start * group, kv_heads.stop * group)


def part_of(call: Call, items: slice, kv_heads: slice) -> Call:
    """Returns views of these batch items and key heads, with the query heads that share them."""
    heads, mask = query_heads(call, kv_heads), call.mask
    if mask.tensor is not None:
        bias = unbroadcast(mask.tensor)
        bias = bias[items] if bias.shape[0] > 1 else bias
        mask = Bias(bias[:, heads] if bias.shape[1] > 1 else bias)
    return call.replace(
        q=call.q[items, heads], k=call.k[items, kv_heads], v=call.v[items, kv_heads], mask=mask
    )


def rows_of(call: Call, rows: slice) -> Call:
    """Returns views of these query rows, with the keys and the mask that they need."""
    q, k, v, mask = call.q[:, :, rows], call.k, call.v, call.mask
    if mask.causal:
        k, v = k[:, :, : rows.stop], v[:, :, : rows.stop]
        if rows.start:
            sees = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
            mask = Bias(sees.tril_(rows.start))
    elif mask.tensor is not None:
        bias = unbroadcast(mask.tensor)
        mask = Bias(bias[:, :, rows] if bias.shape[2] > 1 else bias)
    return call.replace(q=q, k=k, v=v, mask=mask)


def output_for(call: Call) -> Tensor:
    """Makes an empty result in the layout that spares the caller a copy."""
    if call.context.layout:
        return empty_laid_out(call.q, call.q.shape[3], call.context.layout)
    return empty_output(call.q)


def _sizes(slicing: Slicing, call: Call) -> tuple[int, int]:
    """How many key heads the first slice may have, and how many each later one.

    The first runs before the output exists, so it has that room too.
    """
    units = call.k.shape[:2].numel()
    queries, keys = call.q.nbytes, call.k.nbytes
    scratch = (queries * slicing.per_query_byte + keys * slicing.per_key_byte) / units
    budget = max(SCRATCH_SHARE * 2 * (queries + keys), slicing.smallest_budget)
    budget, room = min(budget, LARGEST_BUDGET), min(budget + queries, LARGEST_BUDGET)
    later = max(1, int(budget / scratch))
    first = max(later, int(min(room / scratch, budget * units / queries)))
    return first - (first - call.k.shape[1]) % later, later  # so that no third size is compiled


def _slices(call: Call, size: int, later: int) -> Iterator[tuple[slice, slice]]:
    (batch, kv_heads), item, head = call.k.shape[:2], 0, 0
    while item < batch:
        items = 1 if head else max(1, size // kv_heads)
        yield slice(item, item + items), slice(head, head + size)
        item, head = (item, head + size) if head + size < kv_heads else (item + items, 0)
        size = later


def in_head_slices(attend: Runner, slicing: Slicing, call: Call) -> Tensor:
    """Runs a large call a few key heads at a time, and a small one whole."""
    if max(call.q.nbytes, call.k.nbytes) <= slicing.from_bytes:
        return attend(call)
    out = None
    for items, heads in _slices(call, *_sizes(slicing, call)):
        part = attend(part_of(call, items, heads))
        out = output_for(call) if out is None else out
        out[items, query_heads(call, heads)] = part
        del part
    assert out is not None
    return out


def in_pieces(attend: Runner, most_scores: int, layout: Layout, call: Call) -> Tensor:
    """Runs a few batch items at a time, or a few heads, or a few rows of one key head's queries."""
    (_, heads, q_len, _), (_, kv_heads, kv_len, _) = call.q.shape, call.k.shape
    rows_at_once = max(1, most_scores // (heads // kv_heads * kv_len))
    heads_at_once = max(1, rows_at_once // q_len)
    out = empty_laid_out(call.q, call.v.shape[3], layout)
    for items, some in _slices(call, heads_at_once, heads_at_once):
        part = part_of(call, items, some)
        for row in range(0, q_len, rows_at_once):
            rows = slice(row, row + rows_at_once)
            out[items, query_heads(call, some), rows] = attend(rows_of(part, rows))
    return out
