"""Compares a few rows of a kernel's result with exact attention, on the user's own data."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from ...kernels.backends import sdpa
from ...kernels.call import NO_MASK, Bias, Call
from ...kernels.segments import segments_of
from ...kernels.signature import Signature
from ..calls.reference import mask_of_rows

ROWS = 32
ROW_ALLOWANCE = 3.0  # one row may be this many times worse than the whole


def rows_for(length: int, turn: int) -> slice:
    """Evenly spread, and shifted on each turn. Every fourth turn, from 0, has the last row."""
    count = min(ROWS, length)
    step = length // count
    latest = length - 1 - (count - 1) * step
    start = latest - (turn * 37 % (latest + 1) if turn % 4 else 0)
    return slice(start, start + (count - 1) * step + 1, step)


def _part_for(call: Call, turn: int) -> tuple[slice, slice | None]:
    """The rows, and the keys if not all. Of segments one will do, the last on turn 0."""
    segments = segments_of(call)
    spans = zip(*map(pairwise, segments.known), strict=True) if segments and segments.known else ()
    filled = [(rows, keys) for rows, keys in spans if rows[0] < rows[1] and keys[0] < keys[1]]
    if not filled:
        return rows_for(call.q.shape[2], turn), None
    (first, end), keys = filled[-1 - turn % len(filled)]
    rows = rows_for(end - first, turn)
    return slice(first + rows.start, first + rows.stop, rows.step), slice(*keys)


class Reading:
    """A check's figures on their way from the GPU, which goes on working meanwhile."""

    def __init__(self, out: Tensor, exact: Tensor) -> None:
        exact = exact.float()
        both = torch.stack((out - exact, exact))
        norms = torch.linalg.vector_norm(both, dim=(1, 2, 4), dtype=torch.float64)
        self._norms = norms.to("cpu", non_blocking=True)
        self._arrived = (
            torch.cuda.current_stream(out.device).record_event() if out.is_cuda else None
        )

    def has_arrived(self) -> bool:
        return self._arrived is None or bool(self._arrived.query())

    def error(self) -> float:
        """The relative error, except that one wrong row, such as a wrong tail, cannot hide in it.

        NaN where either result is not finite. It waits until the figures have arrived.
        """
        if self._arrived is not None:
            self._arrived.synchronize()
        missed, sizes = self._norms.tolist()
        whole_miss, whole_size = math.hypot(*missed), max(math.hypot(*sizes), 1e-30)
        if not math.isfinite(whole_miss):
            return math.nan
        usual = whole_size / math.sqrt(len(sizes))
        by_row = max(miss / max(size, usual) for miss, size in zip(missed, sizes, strict=True))
        return max(whole_miss / whole_size, by_row / ROW_ALLOWANCE)


class SampledCheck:
    def __init__(self, signature: Signature) -> None:
        if signature.varlen:
            signature = replace(signature, batch=1, varlen=False, causal=True)
        if signature.causal:
            signature = replace(signature, causal=False, mask="bool", mask_per_query=True)
        self._exact = sdpa.prepare(signature)

    def start(self, out: Tensor, call: Call, turn: int) -> Reading:
        rows, keys = _part_for(call, turn)
        bias = mask_of_rows(call, rows, keys)
        mask = NO_MASK if bias is None else Bias(bias)
        part = call.replace(q=call.q[:, :, rows].contiguous(), mask=mask)
        if keys is not None:
            part.k, part.v = call.k[:, :, keys], call.v[:, :, keys]
        exact = self._exact(part)
        if bias is not None and segments_of(call):  # torch 2.4 gives NaN for a row with no key
            exact = exact.masked_fill(~bias.any(3, keepdim=True), 0)
        return Reading(out[:, :, rows], exact)
