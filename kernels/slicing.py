"""Runs a kernel on a few heads at a time, to bound its scratch memory."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from .call import Bias, Call, Runner
from .layout import empty_output, unbroadcast

MIB = 2**20
LARGEST_BUDGET = 2048 * MIB  # keeps every slice within 32-bit offsets


class Slicing(NamedTuple):
    scratch_per_byte: float  # the kernel's scratch and output, for each byte of Q
    from_bytes: int  # a smaller Q runs whole
    smallest_budget: int  # a slice's scratch is half of Q, or this if it is more


def query_heads(call: Call, kv_heads: slice) -> slice:
    group = call.q.shape[1] // call.k.shape[1]
    return slice(kv_heads.start * group, kv_heads.stop * group)


def part_of(call: Call, items: slice, kv_heads: slice) -> Call:
    """Views of these batch items and key heads, with the query heads that share them."""
    heads, mask = query_heads(call, kv_heads), call.mask
    if mask.tensor is not None:
        bias = unbroadcast(mask.tensor)
        bias = bias[items] if bias.shape[0] > 1 else bias
        mask = Bias(bias[:, heads] if bias.shape[1] > 1 else bias)
    return call.replace(
        q=call.q[items, heads], k=call.k[items, kv_heads], v=call.v[items, kv_heads], mask=mask
    )


def in_head_slices(attend: Runner, slicing: Slicing, call: Call) -> Tensor:
    size = max(call.q.numel(), call.k.numel()) * call.q.element_size()
    if size <= slicing.from_bytes:
        return attend(call)
    batch, kv_heads = call.k.shape[:2]
    budget = min(max(size / 2, slicing.smallest_budget), LARGEST_BUDGET)
    at_once = max(1, int(batch * kv_heads * budget / (size * slicing.scratch_per_byte)))
    item_count, out = max(1, at_once // kv_heads), empty_output(call.q)
    for item in range(0, batch, item_count):
        for head in range(0, kv_heads, at_once):
            items, heads = slice(item, item + item_count), slice(head, head + at_once)
            out[items, query_heads(call, heads)] = attend(part_of(call, items, heads))
    return out
