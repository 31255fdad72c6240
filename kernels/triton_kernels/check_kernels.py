"""Compares rows of another kernel's result with exact attention, and judges it on the GPU.

A unit is one head of one batch item or segment. Each is judged alone, so none hides in another.
"""

import triton
import triton.language as tl

from . import aligned, constants
from .exact_kernels import attend_keys
from .primitives import (
    ERROR,
    LOG2_E,
    NON_FINITE,
    NOT_CAUSAL,
    UPSTREAM,
    VERDICTS,
    diagonal_of,
    finite_or_zero,
    normalised,
    segment_span,
)

MOST_ROWS = tl.constexpr(constants.MOST_ROWS)
END_SHARE = tl.constexpr(constants.END_SHARE)
TURNS = tl.constexpr(constants.TURNS)
GOLDEN_STEP = tl.constexpr(constants.GOLDEN_STEP)
ROW_ALLOWANCE = tl.constexpr(constants.ROW_ALLOWANCE)


@triton.jit
def _rows_for(places: tl.tensor, count: tl.tensor, length: tl.tensor, turn: tl.tensor) -> tl.tensor:
    places = places.to(tl.int64)
    ends = tl.maximum(count // END_SHARE, 1)
    within = (places * places + turn) * GOLDEN_STEP % TURNS
    stretches = tl.maximum(count - 2 * ends, 1)
    starts = (places - ends) * (length - 2 * ends) // stretches
    stops = (places - ends + 1) * (length - 2 * ends) // stretches
    between = ends + starts + (stops - starts) * within // TURNS
    rows = tl.where(places < count - ends, between, places + (length - count))
    return tl.where(places < ends, places, tl.minimum(rows, length - 1))


@triton.jit
def reference_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    q_offsets: tl.tensor,
    k_offsets: tl.tensor,
    parts: tl.tensor,  # (units, splits, rows, WIDTH): attention over each split of the keys
    weights: tl.tensor,  # (units, splits, rows, 2): its peak score and its total
    turn: tl.int32,
    q_batch: aligned.int64,
    q_head: aligned.int64,
    q_token: aligned.int32,
    k_batch: aligned.int64,
    k_head: aligned.int64,
    k_token: aligned.int32,
    v_batch: aligned.int64,
    v_head: aligned.int64,
    v_token: aligned.int32,
    mask_batch: aligned.int64,
    mask_head: aligned.int64,
    mask_token: aligned.int32,
    group: tl.int32,
    q_tokens: tl.int32,
    k_tokens: tl.int32,
    rows: tl.int32,
    splits: tl.int32,
    keys_per_split: tl.int32,
    causal: tl.int32,
    scale: tl.float32,
    head_dim: aligned.int32,
    MASK: tl.constexpr,
    VARLEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Computes exact attention for the sampled rows, over one split of the keys."""
    row_blocks = tl.cdiv(rows, ROWS)
    row_block, piece = tl.program_id(0) % row_blocks, tl.program_id(0) // row_blocks
    head, batch = tl.program_id(1), tl.program_id(2)
    q += batch * q_batch + head * q_head
    k += batch * k_batch + head // group * k_head
    v += batch * v_batch + head // group * v_head
    q_len, kv_len = q_tokens, k_tokens
    if VARLEN:
        q_first, q_len = segment_span(q_offsets, piece // splits, q_tokens)
        k_first, kv_len = segment_span(k_offsets, piece // splits, k_tokens)
        q += q_first * q_token
        k += k_first * k_token
        v += k_first * v_token
    count = tl.minimum(rows, q_len)
    if row_block * ROWS < count:
        places = row_block * ROWS + tl.arange(0, ROWS)
        positions = _rows_for(places, count, q_len, turn)
        channels = tl.arange(0, WIDTH)[None, :]
        inside = (places < count)[:, None] & (channels < head_dim)
        queries = tl.load(q + (positions * q_token)[:, None] + channels, inside, other=0.0)
        if MASK == 2:
            bias = mask + (batch * mask_batch + head * mask_head)
            bias += tl.minimum(positions, q_len - 1) * mask_token
        else:
            bias = mask + (batch * mask_batch + head * mask_head)
        limits = (positions + diagonal_of(causal, q_len, kv_len)).to(tl.int32)
        acc = tl.zeros([ROWS, WIDTH], tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        peak = tl.full([ROWS], float("-inf"), tl.float32)
        first = piece % splits * keys_per_split
        last = tl.minimum(first + keys_per_split, kv_len)
        # The rows are scattered, so a diagonal may cross any block.
        whole = tl.where(causal == NOT_CAUSAL, tl.maximum(first, last // KEYS * KEYS), first)
        # fmt: off
        acc, total, peak = attend_keys(
            acc, total, peak, queries, k, v, bias, k_token, v_token, limits, first, whole, scale,
            head_dim, KEYS, MASK, False)
        acc, total, peak = attend_keys(
            acc, total, peak, queries, k, v, bias, k_token, v_token, limits, whole, last, scale,
            head_dim, KEYS, MASK, True)
        # fmt: on
        plane = (batch * tl.num_programs(1) + head).to(tl.int64)
        at = (plane * (tl.num_programs(0) // row_blocks) + piece) * rows + places
        result = normalised(acc, total).to(parts.dtype.element_ty)
        tl.store(parts + at[:, None] * WIDTH + channels, result, inside)
        tl.store(weights + at * 2, peak, places < count)
        tl.store(weights + at * 2 + 1, total, places < count)


@triton.jit
def _norms(tile: tl.tensor) -> tl.tensor:
    """Of each row. bf16 holds values whose squares fp32 does not."""
    top = tl.maximum(tl.max(tl.abs(tile), 1), 1e-30)
    tile = tile / top[:, None]
    return top * tl.sqrt(tl.sum(tile * tile, 1))


@triton.jit
def judge_kernel(
    out: tl.tensor,
    q_offsets: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    norms: tl.tensor,  # (units, rows, 2): of each row's error, and of the exact row
    faults: tl.tensor,
    turn: tl.int32,
    tolerance: tl.float32,
    out_batch: aligned.int64,
    out_head: aligned.int64,
    out_token: aligned.int64,
    q_tokens: tl.int32,
    rows: tl.int32,
    splits: tl.int32,
    smallest_size: tl.float32,
    head_dim: aligned.int32,
    VARLEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Merges the splits, and judges a unit by how far its sampled rows are from them."""
    segment, head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    unit = (batch * tl.num_programs(1) + head).to(tl.int64) * tl.num_programs(0) + segment
    out += batch * out_batch + head * out_head
    q_len = q_tokens
    if VARLEN:
        q_first, q_len = segment_span(q_offsets, segment, q_tokens)
        out += q_first * out_token
    count = tl.minimum(rows, q_len)
    channels, blocks = tl.arange(0, WIDTH)[None, :], tl.arange(0, MOST_ROWS // ROWS)[:, None]
    missed = tl.zeros([MOST_ROWS // ROWS, ROWS], tl.float32)
    sizes = tl.zeros([MOST_ROWS // ROWS, ROWS], tl.float32)
    for block in range(tl.cdiv(count, ROWS)):
        places = block * ROWS + tl.arange(0, ROWS)
        wanted = places < count
        inside = wanted[:, None] & (channels < head_dim)
        acc = tl.zeros([ROWS, WIDTH], tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        peak = tl.full([ROWS], float("-inf"), tl.float32)
        for split in range(splits):
            at = (unit * splits + split) * rows + places
            top = tl.load(weights + at * 2, wanted, other=0.0)
            new_peak = tl.maximum(peak, top)
            shift = finite_or_zero(new_peak)
            decay = tl.exp2((peak - shift) * LOG2_E)
            share = tl.load(weights + at * 2 + 1, wanted, other=0.0)
            share *= tl.exp2((top - shift) * LOG2_E)
            part = tl.load(parts + at[:, None] * WIDTH + channels, inside, other=0.0)
            acc = acc * decay[:, None] + part.to(tl.float32) * share[:, None]
            total, peak = total * decay + share, new_peak
        exact = normalised(acc, total)
        out_rows = out + _rows_for(places, count, q_len, turn) * out_token
        miss = _norms(tl.load(out_rows[:, None] + channels, inside, other=0.0) - exact)
        size = tl.where(wanted, tl.maximum(_norms(exact), smallest_size), 0.0)
        tl.store(norms + (unit * rows + places) * 2, miss, places < rows)
        tl.store(norms + (unit * rows + places) * 2 + 1, size, places < rows)
        missed = tl.where(blocks == block, miss[None, :], missed)
        sizes = tl.where(blocks == block, size[None, :], sizes)
    if count > 0:
        largest = tl.max(tl.max(sizes, 1), 0)
        missed, sizes = missed / largest, sizes / largest
        power = tl.sum(tl.sum(sizes * sizes, 1), 0)
        error = tl.sqrt(tl.sum(tl.sum(missed * missed, 1), 0) / power)
        by_row = missed / tl.maximum(sizes, tl.sqrt(power / count)) * (1 / ROW_ALLOWANCE)
        worst_row = tl.max(tl.max(by_row, 1), 0)
        error = tl.where(worst_row > error, worst_row, error)  # a NaN stays
        tl.store(faults + VERDICTS + unit, tl.where(error <= tolerance, 0, 1))
        if error > tolerance:  # any failing unit's figure will do
            tl.store(faults + ERROR, (tl.minimum(error, 1e6) * 1000.0).to(tl.int32))


@triton.jit
def tally_kernel(faults: tl.tensor, tally: tl.tensor) -> None:
    """Counts a repaired call under its gravest fault. After the counts comes the latest error."""
    error = tl.load(faults + ERROR)
    has_nonfinite, is_upstream = tl.load(faults + NON_FINITE), tl.load(faults + UPSTREAM)
    if (error | has_nonfinite | is_upstream) != 0:  # only then is the host's memory touched
        count = tally + tl.where(is_upstream != 0, UPSTREAM, has_nonfinite * NON_FINITE)
        tl.store(tally + 3, error)
        tl.store(count, tl.load(count) + 1)
