"""Runs a kernel on a few heads at a time, to bound its scratch memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

from .layout import empty_output

MIB = 2**20
SCRATCH_PER_OUTPUT_BYTE = 4.5  # Sage's quantised copies, transposed V and output
UNSLICED_LIMIT = 512 * MIB  # below this, slices cost more time than the memory is worth
SMALLEST_BUDGET = 128 * MIB
LARGEST_BUDGET = 2048 * MIB  # keeps every slice within 32-bit offsets
WAVES_PER_SLICE = 0.1  # what a slice's own launches cost

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@cache
def _rows_per_wave(device: torch.device) -> int:
    """Query rows that Sage's CUDA kernels hold on the whole GPU at one time."""
    if device.type != "cuda":
        return 1
    gpu = torch.cuda.get_device_properties(device)
    return int(gpu.multi_processor_count) * (192 if gpu.major == 9 else 256)


def _heads_at_once(heads: int, most: int, waves_per_head: float) -> int:
    """Each slice ends in a part-filled wave, so the largest that fits is not always quickest."""

    def waves(at_once: int) -> float:
        whole, rest = divmod(heads, at_once)
        each = math.ceil(at_once * waves_per_head) + WAVES_PER_SLICE
        return whole * each + math.ceil(rest * waves_per_head)

    return min(range(most, most // 2, -1), key=waves)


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
    at_once = max(1, int(batch * kv_heads * budget / scratch))
    if at_once < kv_heads:
        at_once = _heads_at_once(kv_heads, at_once, group * q.shape[2] / _rows_per_wave(q.device))
    out = empty_output(q)
    for items, kv in _slices(batch, kv_heads, at_once):
        heads = slice(kv.start * group, kv.stop * group)
        out[items, heads] = attend(q[items, heads], k[items, kv], v[items, kv])
    return out
