"""Sizes and launches the check of a result on the GPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import sampling
from ..call import Call
from ..segments import segments_of
from .launch import Launch, Tiles, bind, ceil_div
from .operands import Operands, causal_code
from .tiles import Chip, exact_tiles, width_for, with_tiles_that_fit

MOST_SPLITS = 16
FEWEST_KEYS_PER_SPLIT, MOST_KEYS_PER_SPLIT = 512, 4096
PROGRAMS_PER_PROCESSOR = 2
JUDGE = Tiles(64, 0, warps=8, stages=1)
FP32, INT32 = torch.float32, torch.int32
# Takes the operands' tensors, the offsets, the faults, the turn and the tolerance.
Measure = Callable[[tuple[Tensor, ...], tuple[Tensor, ...], Tensor, int, float], Tensor]


def bind_measure(call: Call, operands: Operands, scale: float, chip: Chip) -> Measure:
    """Binds the check, which writes a verdict on each unit and gives the norms of its rows."""
    q, k, v, out, mask = operands.tensors
    (batch, heads, q_tokens, head_dim), k_tokens = q.shape, k.shape[2]
    segments, width, strides = segments_of(call), width_for(head_dim), operands.strides
    count, q_len, kv_len = (
        (segments.count, segments.q.longest, segments.k.longest)
        if segments
        else (1, q_tokens, k_tokens)
    )
    rows, units = sampling.row_count(q_len), batch * heads * count
    smallest = sampling.smallest_size(q.dtype, head_dim)

    def bound_with(tiles: Tiles) -> Measure:
        row_blocks = ceil_div(rows, tiles.rows)
        # So few rows would leave most of the GPU idle, so each program takes part of the keys.
        wanted = PROGRAMS_PER_PROCESSOR * chip.processors // (units * row_blocks)
        wanted = max(wanted, kv_len // MOST_KEYS_PER_SPLIT)  # long programs end unevenly
        wanted = max(1, min(wanted, MOST_SPLITS, kv_len // FEWEST_KEYS_PER_SPLIT))
        keys_per_split = ceil_div(kv_len, wanted * tiles.keys) * tiles.keys
        splits = ceil_div(kv_len, keys_per_split)
        reference = bind(
            "reference_kernel",
            (row_blocks * splits * count, heads, batch),
            tiles,
            (q, k, v, mask, INT32, INT32, q.dtype, FP32),
            (*strides[:9], *strides[12:], heads // k.shape[1], q_tokens, k_tokens)
            + (rows, splits, keys_per_split, causal_code(call.mask), scale, head_dim),
            (operands.mask_kind, bool(segments), width, tiles.rows, tiles.keys),
        )
        judge = bind(
            "judge_kernel",
            (count, heads, batch),
            JUDGE,
            (out, INT32, q.dtype, FP32, FP32, INT32),
            (*strides[9:12], q_tokens, rows, splits, smallest, head_dim),
            (bool(segments), width, JUDGE.rows),
        )
        return _measure(reference, judge, (batch, heads, count, rows, 2), splits, width)

    mask_bytes = mask.element_size() if operands.mask_kind > 1 else 0
    purpose = "long check" if rows == sampling.MOST_ROWS else "check"
    return with_tiles_that_fit(
        bound_with, exact_tiles(chip, purpose, width, q.element_size(), mask_bytes)
    )


def _measure(
    reference: Launch, judge: Launch, shape: tuple[int, ...], splits: int, width: int
) -> Measure:
    """Made here so that the cached launch holds no tensor."""
    all_rows = torch.Size(shape[:4]).numel() * splits

    def measure(
        tensors: tuple[Tensor, ...],
        offsets: tuple[Tensor, ...],
        faults: Tensor,
        turn: int,
        tolerance: float,
    ) -> Tensor:
        q, k, v, out, mask = tensors
        parts, weights = q.new_empty(all_rows * width), q.new_empty(all_rows * 2, dtype=FP32)
        norms, turn = weights.new_empty(shape), turn % sampling.TURNS
        reference(q, k, v, mask, *offsets, parts, weights, changing=(turn,))
        judge(out, offsets[0], parts, weights, norms, faults, changing=(turn, tolerance))
        return norms

    return measure


def bind_tally(faults: Tensor) -> Launch:
    """Binds the kernel that counts a repaired call."""
    return bind("tally_kernel", (1, 1, 1), Tiles(0, 0, warps=1, stages=1), (faults, INT32), (), ())
