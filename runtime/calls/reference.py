"""Exact attention to compare a backend with."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.call import Call, Runner
from ...kernels.layout import additive_mask, unbroadcast
from ...kernels.segments import Segments
from ..system.findings import brief
from ..system.host import is_cancellation

SCRATCH_ELEMENTS = 2**24


def spread_rows(q: Tensor, count: int) -> Tensor:
    """Returns evenly spread query rows, the first and last among them. None is random."""
    length = q.shape[2]
    count = min(count, length)
    return torch.arange(count, device=q.device) * (length - 1) // max(count - 1, 1)


def mask_of_rows(call: Call, rows: Tensor) -> Tensor | None:
    """Returns the call's mask for these query rows, with causality as a tensor."""
    if call.mask.causal or type(call.mask) is Segments:
        keys = torch.arange(call.k.shape[2], device=call.k.device)
        if type(call.mask) is Segments:
            first, end = call.mask.visible_range(rows)
            return ((keys >= first[:, None]) & (keys < end[:, None]))[None, None]
        return (keys <= rows[:, None])[None, None]
    if call.mask.tensor is None:
        return None
    mask = unbroadcast(call.mask.tensor)
    return mask[:, :, rows].contiguous() if mask.shape[2] > 1 else mask


def in_float64(call: Call, rows: Tensor) -> Tensor:
    """Computes attention by its definition for these query rows, a few key heads at a time."""
    q, k, v = call.q[:, :, rows], call.k, call.v
    batch, kv_heads, kv_len, head_dim = k.shape
    group = q.shape[1] // kv_heads
    scale = head_dim**-0.5 if call.scale is None else call.scale
    mask = mask_of_rows(call, rows)
    bias = None if mask is None else additive_mask(mask, torch.float64).expand(*q.shape[:3], kv_len)
    step = max(1, SCRATCH_ELEMENTS // (batch * kv_len * max(head_dim, group * len(rows))))
    parts = []
    for first in range(0, kv_heads, step):
        kv, heads = slice(first, first + step), slice(first * group, (first + step) * group)
        queries = q[:, heads].double().unflatten(1, (-1, group))
        scores = torch.einsum("bhgqd,bhkd->bhgqk", queries, k[:, kv].double()) * scale
        if bias is not None:
            scores += bias[:, heads].unflatten(1, (-1, group))
        weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
        parts.append(torch.einsum("bhgqk,bhkd->bhgqd", weights, v[:, kv].double()).flatten(1, 2))
    return torch.cat(parts, 1)


def relative_error(out: Tensor, exact: Tensor) -> float:
    """Returns the norm of the difference over the exact result's. NaN carries through."""
    exact = exact.double()
    return float((out.double() - exact).norm() / exact.norm().clamp_min(1e-30))


def error_against_float64(out: Tensor, call: Call, count: int = 64) -> float:
    """Returns a result's relative error on a spread of its rows."""
    rows = spread_rows(call.q, count)
    return relative_error(out[:, :, rows], in_float64(call, rows))


def all_finite(tensor: Tensor) -> bool:
    """Says whether no value is NaN or infinite. It waits for the GPU."""
    # A sum reads any layout in one pass, and in fp32 no sum of sane values overflows.
    return math.isfinite(tensor.sum(dtype=torch.float32)) or bool(tensor.isfinite().all())


class Outcome(NamedTuple):
    """What came of running a call to see whether its result is right."""

    error: float = math.nan
    trouble: str = ""  # what is wrong whatever the error

    def fault(self, tolerance: float) -> str:
        """Says what is wrong with the result, if anything."""
        return self.trouble or ("" if self.error <= tolerance else f"the error is over {tolerance}")


NOT_FINITE = Outcome(trouble="the result holds NaN or infinity")


def verify(run: Runner, call: Call, rows: int = 64) -> Outcome:
    """Runs a call, and compares it with exact attention. It raises only a cancellation."""
    before = call.with_copied_inputs()
    try:
        if not all_finite(out := run(call)):
            return NOT_FINITE
        error = error_against_float64(out, before, rows)
    except Exception as failure:
        if is_cancellation(failure):
            raise
        return Outcome(trouble=f"it raised {brief(failure)}")
    pairs = zip(call.qkv, before.qkv, strict=True)
    is_kept = all(torch.equal(now.nan_to_num(), then.nan_to_num()) for now, then in pairs)
    return Outcome(error, "" if is_kept else "an input was altered")
