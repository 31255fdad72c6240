"""The pack's exact attention, and the check and repair of other kernels' results."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import tile_picks
from ..bounded import Bounded
from ..call import NO_MASK, Call
from ..layout import empty_output
from ..segments import Segments
from ..tile_picks import picks
from .check import bind_measure, bind_tally
from .constants import ALIGNMENT, VERDICTS
from .exact import bind_exact, bind_halved, bind_varlen, bind_wide, halving_pays
from .launch import Launch
from .operands import (
    Operands,
    causal_code,
    of_any_width,
    prepare,
    readable,
    readable_offsets,
    widened,
    with_widened_heads,
)
from .tiles import Chip, chip_of

WIDEST_ONE_PASS_HEAD = 256

_bound: Bounded[tuple[object, ...], Any] = Bounded(512)


def _launch(
    binder: Callable[[Call, Operands, float, Chip], Any], call: Call, out: Tensor
) -> tuple[Any, tuple[Tensor, ...]]:
    """What the binder makes for calls like this one, and the Q, K, V, output and mask to pass."""
    q, k, v, mask, scale = call.q, call.k, call.v, call.mask.tensor, call.scale
    if mask is not None and mask.dtype == torch.bool:
        mask = mask.view(torch.uint8)
    key: tuple[object, ...] = (
        (q.shape, q.stride(), k.shape, k.stride(), v.stride(), out.stride()),
        call.mask.key() if mask is None else (mask.shape, mask.stride(), mask.dtype),
        (q.dtype, (device := q.get_device()), scale, binder, picks.get(("exact", device))),
    )
    bias = q if mask is None else mask
    launch, given = _bound.get(key), (q, k, v, out, bias)
    if launch and not (q.data_ptr() | k.data_ptr() | v.data_ptr() | bias.data_ptr()) % 16:
        return launch, given
    operands = prepare(q, k, v, out, mask)
    # A launch for copies of the inputs holds the copies' strides, and must not meet the originals.
    if any(a.data_ptr() != b.data_ptr() for a, b in zip(operands.tensors, given, strict=True)):
        key = (*key, *operands.strides)
    if (launch := _bound.get(key)) is None:
        factor = float(q.shape[3] ** -0.5 if scale is None else scale)
        launch = _bound[key] = binder(call, operands, factor, chip_of(q.device))
    return launch, operands.tensors


def _bind_attention(call: Call, operands: Operands, scale: float, chip: Chip) -> Launch:
    if type(call.mask) is Segments:
        return bind_varlen(operands, call.mask, scale, chip, repairing=False)
    if call.q.shape[3] > WIDEST_ONE_PASS_HEAD:
        return bind_wide(operands, call.mask.causal, scale, chip)
    if halving_pays(call.q, call.k):
        return bind_halved(operands, causal_code(call.mask), scale, chip)
    is_timed = call.q.shape[3] == tile_picks.HEAD_DIM and call.mask is NO_MASK
    pick = picks.get(("exact", call.q.get_device()), 0) if is_timed else 0
    return bind_exact(operands, causal_code(call.mask), scale, chip, repairing=False, pick=pick)


def _bind_repair(call: Call, operands: Operands, scale: float, chip: Chip) -> tuple[Launch, Launch]:
    tally = bind_tally(call.q.new_empty(0, dtype=torch.int32))
    if type(call.mask) is Segments:
        return bind_varlen(operands, call.mask, scale, chip, repairing=True), tally
    return bind_exact(operands, causal_code(call.mask), scale, chip, repairing=True), tally


def _offsets(call: Call) -> tuple[Tensor, ...]:
    return readable_offsets(call.mask, call.q.device) if type(call.mask) is Segments else ()


@of_any_width
def attend(call: Call) -> Tensor:
    """Computes exact attention."""
    out = empty_output(call.q)
    launch, tensors = _launch(_bind_attention, call, out)
    if offsets := _offsets(call):
        launch(*tensors[:4], *offsets, offsets[0])
    else:
        launch(*tensors, None)
    return out


def _no_faults(call: Call) -> Tensor:
    segments = call.mask.count if type(call.mask) is Segments else 1
    units = call.q.shape[0] * call.q.shape[1] * segments
    return call.q.new_zeros(VERDICTS + units, dtype=torch.int32)


def measure(out: Tensor, call: Call, turn: int) -> Tensor:
    """Gives the norms of each sampled row and its error: (batch, heads, segments, rows, 2)."""
    if call.q.shape[3] % ALIGNMENT:
        out, call = widened(out), with_widened_heads(call)
    launch, tensors = _launch(bind_measure, call, readable(out))
    faults = _no_faults(call)
    norms: Tensor = launch(tensors, _offsets(call) or (faults, faults), faults, turn, math.inf)
    return norms


def repair(
    out: Tensor, call: Call, tally: Tensor, turn: int = 0, tolerance: float | None = None
) -> Tensor:
    """Recomputes tiles that are not finite, and heads whose sampled rows are over a tolerance.

    It repairs `out` itself, counts that in `tally`, and does not wait for the GPU.
    """
    if (width := call.q.shape[3]) % ALIGNMENT:
        wider = repair(widened(out), with_widened_heads(call), tally, turn, tolerance)
        return out.copy_(wider[..., :width])
    if (copy := readable(out)) is not out:
        return out.copy_(repair(copy, call, tally, turn, tolerance))
    faults, offsets = _no_faults(call), _offsets(call)
    if tolerance is not None:
        launch, tensors = _launch(bind_measure, call, out)
        launch(tensors, offsets or (faults, faults), faults, turn, tolerance)
    (recompute, count), tensors = _launch(_bind_repair, call, out)
    recompute(*tensors[:4], *offsets or tensors[4:], faults)
    count(faults, tally)
    return out
