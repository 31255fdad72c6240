"""Runs a kernel on a few heads at a time, to bound its scratch memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from torch import Tensor

from .layout import empty_output

MIB = 2**20
SCRATCH_PER_OUTPUT_BYTE = 4.5  # Sage's quantised copies, transposed V and output
UNSLICED_LIMIT = 512 * MIB  # below this, slices cost more time than the memory is worth
SMALLEST_BUDGET = 128 * MIB
LARGEST_BUDGET = 2048 * MIB  # keeps every slice within 32-bit offsets

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def _slices(batch: int, kv_heads: int, at_once: int) -> Iterator[tuple[slice, slice]]:
    items = max(1, at_once // kv_heads)
    for item in range(0, batch, items):
        for head in range(0, kv_heads, at_once):
            yield slice(item, item + items), slice(head, head + at_once)


def in_head_slices(attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    size = max(q.numel(), k.numel()) * q.element_size()
    scratch = size * SCRATCH_PER_OUTPUT_BYTE
    if scratch <= UNSLICED_LIMIT:
        return attend(q, k, v)
    batch, kv_heads = k.shape[:2]
    group = q.shape[1] // kv_heads
    budget = min(max(size / 2, SMALLEST_BUDGET), LARGEST_BUDGET)
    out = empty_output(q)
    for items, kv in _slices(batch, kv_heads, max(1, int(batch * kv_heads * budget / scratch))):
        heads = slice(kv.start * group, kv.stop * group)
        out[items, heads] = attend(q[items, heads], k[items, kv], v[items, kv])
    return out
