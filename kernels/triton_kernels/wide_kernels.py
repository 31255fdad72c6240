"""Attention for wide heads as two matrix products, since their sums do not fit in registers.

Scores stay in fp32. Each block of weights is stored relative to a whole power of two, so that
bringing blocks to a common scale rounds nothing.
"""

import triton
import triton.language as tl

from . import aligned
from .primitives import (
    LOG2_E,
    as_bias,
    finite_or_zero,
    load_tile,
    normalised,
    product,
)

LOWEST_SCORE = tl.constexpr(-1e30)


@triton.jit
def weights_kernel(
    q: tl.tensor,
    k: tl.tensor,
    mask: tl.tensor,
    weights: tl.tensor,
    summaries: tl.tensor,
    q_batch: aligned.int64,
    q_head: aligned.int64,
    q_token: aligned.int64,
    k_batch: aligned.int64,
    k_head: aligned.int64,
    k_token: aligned.int64,
    mask_batch: aligned.int64,
    mask_head: aligned.int64,
    mask_token: aligned.int64,
    first_tile: tl.int32,
    first_key: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    kv_len: tl.int32,
    scale: tl.float32,
    MASK: tl.constexpr,
    CAUSAL: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Computes one block of the softmax's weights, with the summaries that will rescale them."""
    tile, row_blocks = first_tile + tl.program_id(1), tl.cdiv(q_len, ROWS)
    batch, head = tile // row_blocks // heads, tile // row_blocks % heads
    rows, lanes = tl.arange(0, ROWS), tl.arange(0, KEYS)
    positions = tl.minimum(tile % row_blocks * ROWS + rows, q_len - 1)
    keys = first_key + tl.program_id(0) * KEYS + lanes
    real_keys = tl.minimum(keys, kv_len - 1)
    q_rows = q + (batch * q_batch + head * q_head + positions * q_token)
    k_rows = k + (batch * k_batch + head // group * k_head + real_keys * k_token)

    RAGGED: tl.constexpr = HEAD_DIM % DEPTH != 0
    scores = tl.zeros([ROWS, KEYS], tl.float32)
    for start in range(0, HEAD_DIM, DEPTH):
        channels = start + tl.arange(0, DEPTH)
        in_head = channels < HEAD_DIM
        queries = load_tile(q_rows[:, None] + channels[None, :], rows, in_head, False, RAGGED)
        k_tile = load_tile(k_rows[:, None] + channels[None, :], rows, in_head, False, RAGGED)
        scores = product(queries, tl.trans(k_tile), scores)

    scores *= scale * LOG2_E
    if MASK != 0:
        mask_rows = mask + (batch * mask_batch + head * mask_head + positions * mask_token)
        bias = as_bias(tl.load(mask_rows[:, None] + real_keys[None, :]))
        scores = tl.where(
            bias == float("-inf"),
            bias,
            tl.maximum(scores + bias * LOG2_E, LOWEST_SCORE, tl.PropagateNan.ALL),
        )
    if CAUSAL:
        scores = tl.where(keys[None, :] <= positions[:, None], scores, float("-inf"))
    scores = tl.where((keys < kv_len)[None, :], scores, float("-inf"))
    power = tl.ceil(tl.max(scores, 1))
    block = tl.exp2(scores - finite_or_zero(power)[:, None])

    slot = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    weights += slot.to(tl.int64) * (ROWS * KEYS)
    tl.store(weights + rows[:, None] * KEYS + lanes[None, :], block.to(weights.dtype.element_ty))
    tl.store(summaries + slot * 2 * ROWS + rows, power)
    tl.store(summaries + (slot * 2 + 1) * ROWS + rows, tl.sum(block, 1))


@triton.jit
def values_kernel(
    v: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    summaries: tl.tensor,
    carry: tl.tensor,  # sums over earlier spans of keys, where one span cannot hold them all
    v_batch: aligned.int64,
    v_head: aligned.int64,
    v_token: aligned.int32,
    out_batch: aligned.int64,
    out_head: aligned.int64,
    out_token: aligned.int64,
    first_tile: tl.int32,
    first_key: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    kv_len: tl.int32,
    blocks: tl.int32,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    STORED_KEYS: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Sums the values by those weights, for one block of rows and channels."""
    tile, row_blocks = first_tile + tl.program_id(1), tl.cdiv(q_len, ROWS)
    batch, head = tile // row_blocks // heads, tile // row_blocks % heads
    rows, lanes, columns = tl.arange(0, ROWS), tl.arange(0, KEYS), tl.arange(0, DEPTH)
    channels = tl.program_id(0) * DEPTH + columns
    summaries += tl.program_id(1) * blocks * 2 * ROWS
    weights += (tl.program_id(1) * blocks).to(tl.int64) * (ROWS * STORED_KEYS)
    carry += (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * ROWS * (DEPTH + 4)
    carried = carry + rows * (DEPTH + 4)

    acc = tl.zeros([ROWS, DEPTH], tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    earlier_peak = tl.full([ROWS], float("-inf"), tl.float32)
    if first_key > 0:
        acc = tl.load(carried[:, None] + columns[None, :])
        total = tl.load(carried + DEPTH)
        earlier_peak = tl.load(carried + DEPTH + 1)
    peak = earlier_peak
    for first_block in range(0, blocks, 32):
        index = first_block + tl.arange(0, 32)
        slots = summaries + index[:, None] * (2 * ROWS) + rows[None, :]
        powers = tl.load(slots, (index < blocks)[:, None], other=float("-inf"))
        sums = tl.load(slots + ROWS, (index < blocks)[:, None], other=0.0)
        new_peak = tl.maximum(peak, tl.max(powers, 0))
        level = finite_or_zero(new_peak)
        total = total * tl.exp2(peak - level) + tl.sum(sums * tl.exp2(powers - level[None, :]), 0)
        peak = new_peak
    shift = finite_or_zero(peak)
    acc *= tl.exp2(earlier_peak - shift)[:, None]

    STEPS: tl.constexpr = STORED_KEYS // KEYS
    v += batch * v_batch + head // group * v_head
    v_offsets = lanes[:, None] * v_token + channels[None, :]
    weight_offsets = rows[:, None] * STORED_KEYS + lanes[None, :]
    for step in range(0, blocks * STEPS):
        start = first_key + step * KEYS
        share = tl.exp2(tl.load(summaries + step // STEPS * (2 * ROWS) + rows) - shift)
        block = tl.load(
            weights + (step // STEPS * (ROWS * STORED_KEYS) + step % STEPS * KEYS) + weight_offsets
        )
        v_rows = v + start.to(tl.int64) * v_token + v_offsets
        v_tile = load_tile(v_rows, start + lanes < kv_len, channels < HEAD_DIM, True, True)
        acc = product(block * share.to(block.dtype)[:, None], v_tile, acc)

    if first_key + blocks * STORED_KEYS < kv_len:
        tl.store(carried[:, None] + columns[None, :], acc)
        tl.store(carried + DEPTH, total)
        tl.store(carried + DEPTH + 1, peak)
    else:
        positions = tile % row_blocks * ROWS + rows
        out_rows = out + (batch * out_batch + head * out_head + positions * out_token)
        inside = (positions < q_len)[:, None] & (channels < HEAD_DIM)[None, :]
        result = normalised(acc, total).to(out.dtype.element_ty)
        tl.store(out_rows[:, None] + channels[None, :], result, inside)
