"""Exact attention over all the segments of a call, in one launch."""

import torch
import triton.language as tl
from torch import Tensor

from ..segments import Segments
from .exact_kernel import attend_keys
from .launch import Launch, Tiles, bind, ceil_div, jit
from .operands import Operands
from .primitives import VERDICTS, clear_tail, has_non_finite, normalised, note_repair, segment_span
from .tiles import Chip, exact_tiles, width_for, with_tiles_that_fit

SHORT_SEGMENT = 2048  # up to here, a program spends much of its time starting and ending


@jit
def varlen_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    q_offsets: tl.tensor,
    k_offsets: tl.tensor,
    faults: tl.tensor,
    q_head: tl.int64,
    q_token: tl.int32,
    k_head: tl.int64,
    k_token: tl.int32,
    v_head: tl.int64,
    v_token: tl.int32,
    out_head: tl.int64,
    out_token: tl.int32,
    group: tl.int32,
    q_tokens: tl.int32,
    k_tokens: tl.int32,
    row_blocks: tl.int32,  # of the longest segment
    scale: tl.float32,
    UNIT: tl.constexpr,
    CAUSAL: tl.constexpr,
    FROM_END: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    REPAIR: tl.constexpr,
) -> None:
    segment, row_block = tl.program_id(0) // row_blocks, tl.program_id(0) % row_blocks
    head = tl.program_id(1)
    q_first, q_len = segment_span(q_offsets, segment, q_tokens)
    k_first, kv_len = segment_span(k_offsets, segment, k_tokens)
    rows = row_block * ROWS + tl.arange(0, ROWS)
    channels = tl.arange(0, WIDTH)
    in_head = (channels < HEAD_DIM)[None, :]
    inside = (rows < q_len)[:, None] & in_head
    out += head * out_head * UNIT
    out_tile = out + ((q_first + rows) * out_token * UNIT)[:, None] + channels[None, :]

    needed = row_block * ROWS < q_len
    if REPAIR:
        spoilt = has_non_finite(tl.load(out_tile, inside, other=0.0))
        unit = head * (tl.num_programs(0) // row_blocks) + segment
        needed &= spoilt | (tl.load(faults + VERDICTS + unit) != 0)
    if needed:
        q_rows = q + (head * q_head + (q_first + rows) * q_token) * UNIT
        queries = tl.load(q_rows[:, None] + channels[None, :], inside, other=0.0)
        k_start = k + (head // group * k_head + k_first * k_token) * UNIT
        v_start = v + (head // group * v_head + k_first * v_token) * UNIT
        acc = tl.zeros([ROWS, WIDTH], tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        peak = tl.full([ROWS], float("-inf"), tl.float32)
        last, whole, diagonal = kv_len, kv_len // KEYS * KEYS, row_block * ROWS
        if FROM_END:
            diagonal += kv_len - q_len
        if CAUSAL:
            last = tl.maximum(tl.minimum(last, diagonal + ROWS), 0)
            whole = tl.minimum(whole, tl.maximum(diagonal, 0) // KEYS * KEYS)
        positions = diagonal + tl.arange(0, ROWS)
        # fmt: off
        acc, total, peak = attend_keys(
            acc, total, peak, queries, k_start, v_start, q, k_token * UNIT, v_token * UNIT,
            positions, 0, whole, scale, HEAD_DIM, KEYS, 0, False, False)
        acc, total, peak = attend_keys(
            acc, total, peak, queries, k_start, v_start, q, k_token * UNIT, v_token * UNIT,
            positions, whole, last, scale, HEAD_DIM, KEYS, 0, True, CAUSAL)
        # fmt: on
        result = normalised(acc, total).to(out.dtype.element_ty)
        tl.store(out_tile, result, inside)
        if REPAIR:
            note_repair(faults, spoilt, result)

    clear_tail(out, out_token * UNIT, q_first + q_len, q_tokens, HEAD_DIM, WIDTH, ROWS)


def bind_varlen(
    operands: Operands, segments: Segments, scale: float, chip: Chip, repairing: bool
) -> Launch:
    """The launch takes Q, K, V, the output, the two int32 offsets and a check's faults."""
    q, k, v, out, _ = operands.tensors
    _, heads, q_tokens, head_dim = q.shape
    width = width_for(head_dim)
    strides = [stride for axis, stride in enumerate(operands.strides[:12]) if axis % 3]

    def bound_with(tiles: Tiles) -> Launch:
        row_blocks = ceil_div(segments.q.longest, tiles.rows)
        return bind(
            varlen_kernel,
            (row_blocks * segments.count, heads, 1),
            tiles,
            (q, k, v, out, torch.int32, torch.int32, torch.int32),
            (*strides, heads // k.shape[1], q_tokens, k.shape[2], row_blocks, scale),
            (operands.unit, segments.causal, segments.from_end, head_dim, width)
            + (tiles.rows, tiles.keys, repairing),
        )

    is_short = segments.k.longest <= SHORT_SEGMENT
    purpose = "repair" if repairing else "short" if is_short else "bulk"
    return with_tiles_that_fit(bound_with, exact_tiles(chip, purpose, width, q.element_size(), 0))


def readable_offsets(segments: Segments, device: torch.device) -> tuple[Tensor, ...]:
    """The kernels are compiled for aligned pointers."""
    both = segments.on(device)
    return tuple(offsets.clone() if offsets.data_ptr() % 16 else offsets for offsets in both)
