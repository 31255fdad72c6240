"""Checks a result before it is used, by comparing sampled rows with exact attention.

The pack's kernels check and repair with no wait. Where they cannot run, torch checks, with one.
Both give norms of shape (batch, heads, segments, rows, 2): each row's error, and its size.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ...kernels import triton_kernels
from ...kernels.backends import sdpa
from ...kernels.call import NO_MASK, Bias, Call
from ...kernels.layout import aligned
from ...kernels.sampling import ROW_ALLOWANCE, TURNS, row_count, rows_for, smallest_size
from ...kernels.segments import Cuts, Segments
from ...kernels.signature import Signature
from ...kernels.stock import efficient_takes
from ...kernels.torch_compat import efficient_attention
from ..calls.errors import is_out_of_memory, is_sticky
from ..calls.reference import all_finite, mask_of_rows
from ..calls.scope import Scope
from ..system.findings import brief, log
from .outcomes import NOT_FINITE, Passthrough, too_wrong
from .repair_counters import RepairCounters

MOST_SPLITS, FEWEST_KEYS_PER_SPLIT = 16, 1024
TURNS_PER_COPY = 64
SWAMPING_BIAS = -6e4  # from here on, adding it in fp32 takes digits from a score
BLOCKS_PER_PROCESSOR = 3  # of 64 rows


def relative_errors(norms: Tensor, allowance: float = ROW_ALLOWANCE) -> Tensor:
    """Returns each head's error. One wrong row, such as a tail, cannot hide in the rest."""
    missed, sizes = norms.unbind(-1)
    whole_miss, whole_size = torch.linalg.vector_norm(norms, dim=-2).unbind(-1)
    usual = whole_size[..., None] * sizes.shape[-1] ** -0.5
    by_row = (missed / torch.maximum(sizes, usual)).amax(-1)
    return torch.maximum(whole_miss / whole_size, by_row / allowance)


def _see_no_key(call: Call, rows: Tensor) -> Tensor:
    """Marks the rows that see no key, such as padding. torch's own kernels disagree on those."""
    mask = mask_of_rows(call, rows)
    assert mask is not None
    highest = mask.amax(3, keepdim=True)
    return ~highest if mask.dtype == torch.bool else highest < SWAMPING_BIAS


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tuple(tensors))


def _over_split_keys(call: Call, splits: int) -> Tensor:
    """Attends over pieces of the keys, since a few rows would leave most of a GPU idle."""
    folded = call.q.reshape(*call.k.shape[:2], -1, call.q.shape[3])
    length, results = call.k.shape[2], []
    # A remainder costs another launch, which a nearby number of splits may spare.
    splits = min(range(splits, splits // 2, -1), key=lambda n: bool(length % n))
    size = length // splits
    for q, k, v in zip(*map(aligned, (folded, call.k, call.v)), strict=True):
        whole = (x[:, : size * splits].unflatten(1, (splits, size)).transpose(0, 1) for x in (k, v))
        pieces = [(q.expand(splits, *q.shape), *whole)]
        if size * splits < length:
            pieces.append((q[None], k[None, :, size * splits :], v[None, :, size * splits :]))
        outputs = [
            efficient_attention(*piece, None, True, scale=call.scale)[:2] for piece in pieces
        ]
        parts, log_totals = map(_joined, zip(*outputs, strict=True))
        results.append((parts * log_totals[..., : q.shape[1], None].softmax(0)).sum(0))
    return _joined(results).reshape(call.q.shape)


class SampledCheck:
    """Measures a result's sampled rows in plain torch."""

    def __init__(self, signature: Signature, is_of_exact: bool = False) -> None:
        self._is_of_exact, self._splits, device = is_of_exact, 1, signature.device
        if signature.causal and not signature.varlen:
            signature = replace(signature, causal=False, mask="bool", mask_per_query=True)
        can_split = efficient_attention and device.is_cuda and not signature.mask
        if can_split and efficient_takes(signature.as_one_segment()):
            blocks = signature.batch * signature.heads * -(-row_count(signature.q_len) // 64)
            wanted = BLOCKS_PER_PROCESSOR * device.processors // blocks
            self._splits = min(wanted, MOST_SPLITS)
        self._exact = sdpa.prepare(signature)
        self._run = -1  # of turns, whose rows the table holds
        self._table: Tensor | None = None

    def _rows_for(self, q: Tensor, turn: int) -> Tensor:
        """Returns a turn's rows from a table, since a copy from the host can wait."""
        run, place = divmod(turn % TURNS, TURNS_PER_COPY)
        if self._table is None:  # once, since ComfyUI may be recording later allocations
            with torch.inference_mode(False):
                shape = TURNS_PER_COPY, row_count(q.shape[2])
                self._table = torch.empty(shape, dtype=torch.int64, device=q.device)
        if run != self._run:
            turns = torch.arange(TURNS_PER_COPY, device="cpu")[:, None] + run * TURNS_PER_COPY
            self._table.copy_(rows_for(q.shape[2], turns), non_blocking=True)
            self._run = run
        return self._table[place]

    def _dense(self, call: Call, turn: int) -> tuple[Tensor, Tensor]:
        rows = self._rows_for(call.q, turn)
        bias = mask_of_rows(call, rows)
        part = call.replace(
            q=call.q.index_select(2, rows), mask=NO_MASK if bias is None else Bias(bias)
        )
        splits = min(self._splits, call.k.shape[2] // FEWEST_KEYS_PER_SPLIT)
        return rows, _over_split_keys(part, splits) if splits > 1 else self._exact(part)

    def _in_segments(self, call: Call, segments: Segments, turn: int) -> tuple[Tensor, Tensor]:
        (queries, keys), count = segments.bounds(), row_count(segments.q.longest)
        spans = list(pairwise(queries))
        by_length = {n: rows_for(n, turn, count) for n in {end - at for at, end in spans} if n}
        picked = [by_length[end - at] + at for at, end in spans if end > at]
        rows = torch.cat(picked or [torch.arange(count, device="cpu")])
        rows = rows.to(call.q.device, non_blocking=True)
        if segments.causal or not picked:  # no kernel takes scattered rows with their own limits
            return rows, self._exact(call)[:, :, rows]
        offsets = [0, *accumulate(count * (end > at) for at, end in spans)]
        on_device = torch.tensor(offsets, device="cpu").to(call.q.device, non_blocking=True)
        sampled = Segments(Cuts("q", on_device, len(rows), count), segments.k, causal=False)
        sampled.known = offsets, keys
        return rows, self._exact(call.replace(q=call.q[:, :, rows], mask=sampled))

    def measure(self, out: Tensor, call: Call, turn: int) -> Tensor:
        """Returns the norms of this turn's rows."""
        if type(call.mask) is Segments:
            rows, exact = self._in_segments(call, call.mask, turn)
            count = row_count(call.mask.q.longest)
        else:
            rows, exact = self._dense(call, turn)
            count = len(rows)
        both = torch.stack((out.index_select(2, rows) - exact, exact), 3)
        norms = torch.linalg.vector_norm(both, dim=4, dtype=torch.float64)
        if self._is_of_exact and call.mask.tensor is not None:
            norms.masked_fill_(_see_no_key(call, rows), 0)
        norms[..., 1].clamp_min_(smallest_size(out.dtype, out.shape[3]))
        return norms.unflatten(2, (-1, count))


def has_nonfinite(out: Any) -> bool:
    """Says whether a result holds NaN or infinity. It waits for the GPU."""
    out = out.value if type(out) is Passthrough else out
    return type(out) is Tensor and not out.is_meta and not all_finite(out.detach())


def read_together(*figures: Tensor) -> list[float]:
    """Reads several figures with one wait for the GPU."""
    return torch.stack(figures).tolist()


def _in_layout_of(call: Call, out: Any) -> Tensor | None:
    """Returns a view of someone else's result that can be repaired in place, if any."""
    if type(out) is not Tensor or out.requires_grad:
        return None
    if out.ndim == 3 and out.shape[2] == call.q.shape[1] * call.q.shape[3]:
        out = out.unflatten(2, (call.q.shape[1], -1)).transpose(1, 2)
    if (out.shape, out.dtype, out.device) != (call.q.shape, call.q.dtype, call.q.device):
        return None
    return None if 0 in out.stride() else out


class ResultCheck:
    """Checks the results of one guard."""

    def __init__(
        self,
        tallies: RepairCounters,
        signature: Signature,
        scope: Scope,
        on_gpu: bool,
        is_exact: bool,
    ) -> None:
        self._tallies, self._signature, self._scope = tallies, signature, scope
        self.on_gpu = on_gpu and (tallies.is_allocated or not signature.capturing)
        self._is_exact = is_exact
        self._sampled: dict[int, SampledCheck] = {}  # by the number of queries

    def measure(self, out: Tensor, call: Call, turn: int | None = None) -> Tensor:
        """Returns the norms of the sampled rows. Nothing waits."""
        turn = self._scope.next_turn() if turn is None else turn
        if self.on_gpu:
            return triton_kernels.measure(out, call, turn)
        if (length := call.q.shape[2]) not in self._sampled:
            self._sampled[length] = SampledCheck(self._signature, self._is_exact)
        return self._sampled[length].measure(out, call, turn)

    def __call__(self, out: Any, call: Call, record: object, tolerance: float | None) -> Any:
        """Returns the result, repaired where the GPU can do that, or a Failure.

        With no tolerance it looks only for NaN and infinity.
        """
        is_ours = type(out) is not Passthrough
        if self.on_gpu and (own := out if is_ours else _in_layout_of(call, out.value)) is not None:
            if (repaired := self._repaired(own, call, record, tolerance)) is not None:
                return repaired if is_ours else out
        if self._signature.capturing:  # which forbids waiting
            return out
        if tolerance is None:
            return NOT_FINITE if has_nonfinite(out) else out
        worst = relative_errors(self.measure(out, call)).max()
        error, total = read_together(worst, out.sum(dtype=torch.float32))
        if not math.isfinite(error) or not (math.isfinite(total) or all_finite(out)):
            return NOT_FINITE
        return out if error <= tolerance else too_wrong(error, tolerance)

    def _repaired(
        self, out: Tensor, call: Call, record: object, tolerance: float | None
    ) -> Tensor | None:
        try:
            tally, turn = (
                self._tallies.slot_of(record, self._signature.device.index),
                self._scope.next_turn(),
            )
            return triton_kernels.repair(out, call, tally, turn, tolerance)
        except Exception as error:  # our trouble is no fault of the kernel that is checked
            if is_out_of_memory(error) or is_sticky(error) or self._signature.capturing:
                raise
            log.debug("Attention Router: checking on the host, after %s", brief(error))
            self.on_gpu = False
            return None
