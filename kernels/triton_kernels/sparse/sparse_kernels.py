"""Each tile of queries computes the blocks of keys that matter most, and pools the rest.

A pooled block enters the same softmax as its mean key and value, with two corrections. Its weight
grows with the variance of its scores, and its value shifts as keys and values vary together. Both
come from a head's covariances within blocks, scaled by the block's spread: for a query q, the
variance is spread^2 qCq, and the shift is spread qH.

The first blocks of each side are pinned: every query computes those keys, and those queries
compute every key. The last block of keys, which may be ragged, is always computed too.

A rounded query waits in its own row of the output, so that a slice has room for more heads.
"""

import triton
import triton.language as tl

from .. import aligned, constants
from ..int8.attention_kernels import (
    NO_PEAK,
    fold_block,
    fold_scores,
    products,
    rough_log2,
    store_result,
)
from ..int8.packing_kernels import (
    STATISTICS,
    V_MEAN,
    V_STEP,
    grid_of,
    inverse,
    load_rows,
    rotated,
    round_queries,
    step_for,
    to_int8,
)
from ..primitives import LOG2_E

POOL = tl.constexpr(constants.POOL)
ABSENT = tl.constexpr(-1.0)  # the spread of a block that is not pooled
COVARIANCE_BLOCKS, COVARIANCE_PARTS = tl.constexpr(96), tl.constexpr(constants.COVARIANCE_PARTS)
# A pooled weight grows by this times the variance. For normal scores that is a half, and in the
# exponent, where one wide block would swamp all the others.
GROWTH = tl.constexpr(0.6)
SATURATION = tl.constexpr(8.0)  # the variance from which a few keys hold all of a block's weight
SURE_LEAD, DOUBTED_LEAD = tl.constexpr(2.2), tl.constexpr(0.25)  # what counts in a row's total
# Floors of the forecast, too low to move a budget. They rank the blocks that seem to cost nothing:
# a wide one may hide an outlier, and the mean of a narrow one is still rounded to 8 bits.
LEAST_SQUARED_SHARE, LEAST_VARIANCE = tl.constexpr(2.0**-50), tl.constexpr(0.002)
PINNED = tl.constexpr(constants.LEVELS)
LEVELS_PER_OCTAVE = tl.constexpr(constants.LEVELS_PER_OCTAVE)
LEVEL_OF_ONE = tl.constexpr(constants.LEVEL_OF_ONE)
WINDOW = tl.constexpr(256)  # levels that a warp reads at a time


@triton.jit
def pool_kernel(
    k: tl.tensor,
    v: tl.tensor,
    order: tl.tensor,
    statistics: tl.tensor,
    moments: tl.tensor,  # of the queries: (units, WIDTH, WIDTH)
    means: tl.tensor,  # (units, columns, K and V, WIDTH)
    spreads: tl.tensor,  # (units, columns): the deviation of a block's scores, up to a factor
    distances: tl.tensor,  # (units, columns): of its values from the head's mean
    k_batch: aligned.int64,
    k_head: aligned.int64,
    k_token: aligned.int64,
    v_batch: aligned.int64,
    v_head: aligned.int64,
    v_token: aligned.int64,
    kv_heads: tl.int32,
    kv_len: tl.int32,
    head_dim: aligned.int32,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Describes one block of keys. The columns are the blocks, rounded up to whole pools."""
    unit, first = tl.program_id(1).to(tl.int64), tl.program_id(0) * KEYS
    batch, head = unit // kv_heads, unit % kv_heads
    place, channels = unit * tl.num_programs(0) + tl.program_id(0), tl.arange(0, WIDTH)
    # The last block is never pooled. Its first key stands for it, as a mean that is within range.
    is_pooled = first + KEYS < kv_len
    keys = tl.minimum(first + tl.arange(0, KEYS) * is_pooled, kv_len - 1)
    tokens, seen = tl.load(order + unit * kv_len + keys), keys >= 0
    k_rows = k + (batch * k_batch + head * k_head + tokens * k_token)
    tile = load_rows(k_rows, seen, head_dim, WIDTH).to(tl.float32)
    mean = tl.sum(tile * (1 / KEYS), 0)
    tl.store(means + place * 2 * WIDTH + channels, mean.to(means.dtype.element_ty))
    tile -= mean[None, :]
    moment = tl.load(moments + unit * WIDTH * WIDTH + grid_of(WIDTH, WIDTH))
    variance = tl.sum(tl.dot(tile.to(tl.bfloat16), moment) * tile) * (1 / KEYS)
    spread = tl.sqrt(tl.where(variance > 0, tl.minimum(variance, 1e36), 0.0))
    tl.store(spreads + place, tl.where(is_pooled, spread, ABSENT))

    v_rows = v + (batch * v_batch + head * v_head + tokens * v_token)
    tile = load_rows(v_rows, seen, head_dim, WIDTH).to(tl.float32)
    mean = tl.sum(tile * (1 / KEYS), 0)
    tl.store(means + (place * 2 + 1) * WIDTH + channels, mean.to(means.dtype.element_ty))
    tile -= tl.load(statistics + (unit * STATISTICS + V_MEAN) * WIDTH + channels)[None, :]
    top = tl.max(tl.abs(tile))  # bf16 holds values whose squares fp32 does not
    tile *= inverse(top)
    tl.store(distances + place, top * tl.sqrt(tl.sum(tile * tile) * (1 / KEYS)))


@triton.jit
def covariance_kernel(
    k: tl.tensor,
    v: tl.tensor,
    order: tl.tensor,
    means: tl.tensor,
    spreads: tl.tensor,
    parts: tl.tensor,  # (units, COVARIANCE_PARTS, C and H, WIDTH, WIDTH), which add up
    k_batch: aligned.int64,
    k_head: aligned.int64,
    k_token: aligned.int64,
    v_batch: aligned.int64,
    v_head: aligned.int64,
    v_token: aligned.int64,
    kv_heads: tl.int32,
    kv_len: tl.int32,
    pinned_blocks: tl.int32,
    head_dim: aligned.int32,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Finds C and H from a sample of the blocks. Each counts alike, so outliers do not rule."""
    unit = tl.program_id(1).to(tl.int64)
    k += unit // kv_heads * k_batch + unit % kv_heads * k_head
    v += unit // kv_heads * v_batch + unit % kv_heads * v_head
    blocks, channels = tl.cdiv(kv_len, KEYS), tl.arange(0, WIDTH)[None, :]
    choices = blocks - 1 - pinned_blocks
    count = tl.minimum(choices, COVARIANCE_BLOCKS)
    with_keys = tl.zeros([WIDTH, WIDTH], tl.float32)
    with_values = tl.zeros([WIDTH, WIDTH], tl.float32)
    for pick in range(tl.program_id(0), count, COVARIANCE_PARTS):
        block = pinned_blocks + pick * choices // count
        place, keys = unit * tl.cdiv(blocks, POOL) * POOL + block, block * KEYS + tl.arange(0, KEYS)
        tokens = tl.load(order + unit * kv_len + keys)
        tile = load_rows(k + tokens * k_token, keys >= 0, head_dim, WIDTH).to(tl.float32)
        tile -= tl.load(means + place * 2 * WIDTH + channels).to(tl.float32)
        scaled = (tile * inverse(tl.load(spreads + place))).to(tl.bfloat16)
        with_keys = tl.dot(tl.trans(scaled), scaled, with_keys)
        tile = load_rows(v + tokens * v_token, keys >= 0, head_dim, WIDTH).to(tl.float32)
        tile -= tl.load(means + (place * 2 + 1) * WIDTH + channels).to(tl.float32)
        with_values = tl.dot(tl.trans(tile.to(tl.bfloat16)), scaled, with_values)
    parts += (unit * COVARIANCE_PARTS + tl.program_id(0)) * 2 * WIDTH * WIDTH + grid_of(
        WIDTH, WIDTH
    )
    share = 1.0 / (tl.maximum(count, 1) * KEYS)
    tl.store(parts, with_keys * share)
    tl.store(parts + WIDTH * WIDTH, with_values * share)


@triton.jit
def pack_covariances_kernel(
    parts: tl.tensor,
    statistics: tl.tensor,
    signs: tl.tensor,
    covariances: tl.tensor,
    shifts: tl.tensor,
    shift_steps: tl.tensor,  # (units, of H and of the mean values, WIDTH)
    WIDTH: tl.constexpr,
) -> None:
    """Adds up some rows of C and H. Each channel of H is rotated and rounded as a key would be."""
    unit, rows = tl.program_id(1).to(tl.int64), tl.program_id(0) * 16 + tl.arange(0, 16)
    at = rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    statistics += unit * STATISTICS * WIDTH
    with_keys, with_values = tl.zeros([16, WIDTH], tl.float32), tl.zeros([16, WIDTH], tl.float32)
    # The steps are still those of the blocks' means. Packing the blocks will replace them.
    mean_steps = tl.load(statistics + V_STEP * WIDTH + rows)
    tl.store(shift_steps + (unit * 2 + 1) * WIDTH + rows, mean_steps)
    in_steps = inverse(mean_steps)[:, None]
    apart = tl.zeros([16], tl.float32)
    for part in range(unit * COVARIANCE_PARTS, (unit + 1) * COVARIANCE_PARTS):
        with_keys += tl.load(parts + part * 2 * WIDTH * WIDTH + at)
        some = tl.load(parts + (part * 2 + 1) * WIDTH * WIDTH + at) * in_steps
        with_values += some
        apart += tl.sum(some * some, 1)
    tl.store(covariances + unit * WIDTH * WIDTH + at, with_keys.to(tl.bfloat16))
    # What the parts do not agree on is the sample's noise, which would only add error.
    agreed = 1.0 - apart * inverse(tl.sum(with_values * with_values, 1))
    with_values *= tl.maximum(agreed * (COVARIANCE_PARTS / (COVARIANCE_PARTS - 1)), 0.0)[:, None]
    turned = rotated(with_values.to(tl.bfloat16), signs, statistics, -1)
    step = step_for(turned, 1)
    tl.store(shifts + unit * WIDTH * WIDTH + at, to_int8(turned * inverse(step)[:, None]))
    # The queries' steps give powers of two.
    tl.store(shift_steps + unit * 2 * WIDTH + rows, tl.where(step > 0, step / LOG2_E, 0.0))


@triton.jit
def _as_bytes(rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return rows.to(tl.pointer_type(tl.int8))[:, None] + tl.arange(0, WIDTH)[None, :]


@triton.jit
def pack_queries_kernel(
    q: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor,
    signs: tl.tensor,
    covariances: tl.tensor,  # C: (units, WIDTH, WIDTH)
    q_factors: tl.tensor,  # (heads, queries, its step and qCq)
    q_batch: aligned.int64,
    q_head: aligned.int64,
    q_token: aligned.int64,
    out_batch: aligned.int64,
    out_head: aligned.int64,
    out_token: aligned.int64,
    heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    scale: tl.float32,
    head_dim: aligned.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Rounds a tile of queries into the output, and finds the variance of each one's scores."""
    head, rows = tl.program_id(1).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    unit, inside = head // group, rows < q_len
    q_rows = q + (head // heads * q_batch + head % heads * q_head + rows * q_token)
    tile = load_rows(q_rows, inside, head_dim, WIDTH)
    covariance = tl.load(covariances + unit * WIDTH * WIDTH + grid_of(WIDTH, WIDTH))
    variances = tl.sum(tl.dot(tile.to(tl.bfloat16), covariance) * tile.to(tl.float32), 1)
    # Rounding can make one negative. Zero is kept for rows that are not finite.
    is_finite = tl.abs(variances) < 1e36
    variances = tl.where(is_finite, tl.maximum(variances * scale * scale, 1e-30), 0.0)
    q_factors += (head * q_len + rows) * 2
    tl.store(q_factors + 1, variances, inside)
    rounded, steps = round_queries(tile, signs, statistics + unit * STATISTICS * WIDTH, scale)
    tl.store(q_factors, steps, inside)
    out += head // heads * out_batch + head % heads * out_head
    tl.store(_as_bytes(out + rows * out_token, WIDTH), rounded, inside[:, None])


@triton.jit
def _load_queries(
    out_rows: tl.tensor, factors: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the rounded rows, their steps and their variances."""
    queries = tl.load(_as_bytes(out_rows, WIDTH), inside[:, None], other=0)
    return queries, tl.load(factors, inside, other=0.0), tl.load(factors + 1, inside, other=0.0)


@triton.jit
def _lead(variance: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns how far a block's weight may be over its mean's, in powers of two, and how sure."""
    certainty = tl.rsqrt(1.0 + variance * (1 / SATURATION))
    return variance * certainty * (GROWTH * LOG2_E), certainty


@triton.jit
def rank_kernel(
    out: tl.tensor,
    order: tl.tensor,
    q_factors: tl.tensor,
    pooled_keys: tl.tensor,
    pooled_steps: tl.tensor,
    spreads: tl.tensor,
    distances: tl.tensor,  # over the size of the head's result
    levels: tl.tensor,  # (heads, tiles of queries, columns)
    out_batch: aligned.int64,
    out_head: aligned.int64,
    out_token: aligned.int64,
    heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    kv_len: tl.int32,
    pinned_rows: tl.int32,
    pinned_blocks: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Forecasts the squared error that pooling each block would add to one tile of queries.

    That is the block's squared share of each row, times the variance of its scores, times the
    squared distance of its values. A wide block's share is in doubt, so it is drawn towards one.
    """
    head = tl.program_id(1).to(tl.int64)
    unit, blocks = head // group, tl.cdiv(kv_len, KEYS)
    pools = tl.cdiv(blocks, POOL)
    # Neighbours in the order are alike, so it looks at one of each two.
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS // 2) * 2
    tokens = tl.load(order + head * q_len + rows, rows < q_len, other=0)
    q_factors += head * q_len * 2
    out += head // heads * out_batch + head % heads * out_head
    queries, steps, variances = _load_queries(
        out + tokens * out_token, q_factors + tokens * 2, rows < q_len, WIDTH
    )
    steps = tl.where(variances > 0, steps, 0.0)  # so that a row of NaN has no say
    total = tl.zeros([ROWS // 2], tl.float32)
    peak = tl.full([ROWS // 2], NO_PEAK, tl.float32)
    for pool in range(unit * pools, (unit + 1) * pools):
        spread = tl.load(spreads + pool * POOL + tl.arange(0, POOL)[None, :])
        factor = steps * tl.load(pooled_steps + pool)
        scores = products(queries, pooled_keys, pool, POOL).to(tl.float32) * factor[:, None]
        lead, _ = _lead(variances[:, None] * (spread * spread))
        # A long lead is a guess. Counted in full, it would make every other block look harmless.
        lead = tl.minimum(lead, lead * DOUBTED_LEAD + SURE_LEAD)
        scores += lead + tl.where(spread == ABSENT, float("-inf"), 0.0)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        total = total * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(scores - new_peak[:, None]), 1)
        peak = new_peak
    peak += tl.log2(total)
    levels += (head * tl.num_programs(0) + tl.program_id(0)) * pools * POOL
    for number in range(pools):
        # With the keys as rows, the sum over queries stays within each warp.
        pool, lanes = unit * pools + number, tl.arange(0, POOL)
        keys = tl.load(pooled_keys + pool * POOL * WIDTH + grid_of(POOL, WIDTH))
        turned = tl.dot(keys, tl.trans(queries)).to(tl.float32) * tl.load(pooled_steps + pool)
        width = tl.load(spreads + pool * POOL + lanes)
        variance = (width * width)[:, None] * variances[None, :]
        lead, certainty = _lead(variance)
        log_shares = turned * steps[None, :] - peak[None, :] + lead
        misses = tl.exp2(tl.minimum(log_shares, 0.0, tl.PropagateNan.ALL) * certainty) * certainty
        distance = tl.load(distances + pool * POOL + lanes)
        cost = tl.sum((misses * misses + LEAST_SQUARED_SHARE) * (variance + LEAST_VARIANCE), 1)
        cost *= distance * distance * 2 / q_len
        level = tl.log2(tl.where(cost > 1e-30, cost, 1e-30)) * LEVELS_PER_OCTAVE + LEVEL_OF_ONE
        level = tl.minimum(tl.maximum(level + 0.5, 0.0), PINNED - 1).to(tl.int32)
        index = number * POOL + lanes
        is_fixed = (
            (index < pinned_blocks) | (index >= blocks - 1) | (tl.program_id(0) < pinned_rows)
        )
        tl.store(levels + index, tl.where(is_fixed, PINNED, level).to(tl.uint8))


@triton.jit
def histogram_kernel(levels: tl.tensor, counts: tl.tensor, pools: tl.int32) -> None:
    """Counts the levels in part of one head's table, which holds that many pools."""
    SPAN: tl.constexpr = 4 * WINDOW
    head, size = tl.program_id(1).to(tl.int64), pools * POOL
    found = tl.zeros([PINNED + 1], tl.int32)
    for start in range(tl.program_id(0) * SPAN, size, tl.num_programs(0) * SPAN):
        index = start + tl.arange(0, SPAN)
        level = tl.load(levels + head * size + index, index < size, other=PINNED)
        found += tl.histogram(level.to(tl.int32), PINNED + 1)
    counts += (head * tl.num_programs(0) + tl.program_id(0)) * (PINNED + 1)
    tl.store(counts + tl.arange(0, PINNED + 1), found)


@triton.jit
def choose_kernel(
    levels: tl.tensor,
    thresholds: tl.tensor,
    spreads: tl.tensor,
    skipped: tl.tensor,  # (the slice's heads, tiles of queries, columns): a spread, or ABSENT
    chosen: tl.tensor,  # of the same shape
    counts: tl.tensor,
    first_head: tl.int32,
    group: tl.int32,
    whole: tl.int32,  # blocks before the last
) -> None:
    """Lists the blocks that one tile of queries computes, and the spreads of those it pools."""
    head, tile = first_head + tl.program_id(1).to(tl.int64), tl.program_id(0)
    row, columns = (
        tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tile,
        (whole // POOL + 1) * POOL,
    )
    levels += (head * tl.num_programs(0) + tile) * columns
    threshold, count = tl.load(thresholds + head), 0
    for start in range(0, columns, WINDOW):
        index = start + tl.arange(0, WINDOW)
        inside = index < columns
        # An even scatter decides which blocks of the threshold's own level are kept.
        scatter = ((index * 40503 + tile * 27146) & 0xFFFF).to(tl.float32) * (1 / 65536)
        level = tl.load(levels + index, inside, other=0).to(tl.float32)
        is_kept = (level + scatter >= threshold) & (index < whole)
        places = count + tl.cumsum(is_kept.to(tl.int32), 0) - 1
        tl.store(chosen + row * columns + places, index, is_kept)
        count += tl.sum(is_kept.to(tl.int32), 0)
        spread = tl.load(spreads + head // group * columns + index, inside)
        spread = tl.where(is_kept, ABSENT, spread).to(skipped.dtype.element_ty)
        tl.store(skipped + row * columns + index, spread, inside)
    tl.store(counts + row, count)


@triton.jit
def sparse_kernel(
    out: tl.tensor,  # as int16
    order: tl.tensor,
    statistics: tl.tensor,
    shifts: tl.tensor,  # H, packed as keys: (units, V's channel, WIDTH)
    shift_steps: tl.tensor,
    q_factors: tl.tensor,
    pooled_keys: tl.tensor,
    pooled_steps: tl.tensor,
    pooled_values: tl.tensor,
    schedule: tl.tensor,  # each program's row of the next three. From here on, all is the slice's
    skipped: tl.tensor,
    chosen: tl.tensor,
    counts: tl.tensor,
    k_blocks: tl.tensor,
    k_steps: tl.tensor,
    v_blocks: tl.tensor,
    out_batch: aligned.int64,
    out_head: aligned.int64,
    out_token: aligned.int64,
    first_head: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    kv_len: tl.int32,
    is_bfloat: tl.int32,
    head_dim: aligned.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    HALF_SUMS: tl.constexpr,
) -> None:
    """Attends from one tile of queries: over the pooled blocks, and then the chosen ones."""
    tiles, blocks = tl.cdiv(q_len, ROWS), tl.cdiv(kv_len, KEYS)
    whole, pools = blocks - 1, tl.cdiv(blocks, POOL)
    row = tl.load(schedule + tl.program_id(0)).to(tl.int32)
    head, first = (first_head + row // tiles).to(tl.int64), row // tiles // group * blocks
    unit, rows = head // group, row % tiles * ROWS + tl.arange(0, ROWS)
    statistics += unit * STATISTICS * WIDTH
    tokens = tl.load(order + head * q_len + rows, rows < q_len, other=0)
    out += head // heads * out_batch + head % heads * out_head
    queries, steps, variances = _load_queries(
        out + tokens * out_token,
        q_factors + (head * q_len + tokens) * 2,
        rows < q_len,
        WIDTH,
    )
    skipped += row.to(tl.int64) * pools * POOL
    chosen += row.to(tl.int64) * pools * POOL
    acc = tl.zeros([ROWS, WIDTH], tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    shift = tl.zeros([ROWS], tl.float32)  # the pooled weights, each times its block's spread
    level = tl.full([ROWS], NO_PEAK, tl.float32)
    log_keys = rough_log2(tl.full([1, 1], KEYS, tl.float32), 0.0)
    # fmt: off
    for number in tl.range(pools, num_stages=2):
        pool = unit * pools + number
        spread = tl.load(skipped + number * POOL + tl.arange(0, POOL)[None, :]).to(tl.float32)
        factor = steps * tl.load(pooled_steps + pool)
        scores = products(queries, pooled_keys, pool, POOL).to(tl.float32) * factor[:, None]
        bias = tl.where(spread == ABSENT, float("-inf"), log_keys)
        scores += rough_log2(1.0 + (variances * GROWTH)[:, None] * (spread * spread), bias)
        acc, total, new_level, weights = fold_scores(
            acc, total, level, scores, tl.full([ROWS], 1.0, tl.float32), tl.max(scores, 1),
            pooled_values, pool, HALF_SUMS)
        shift = shift * tl.exp2(level - new_level) + tl.sum(weights * spread, 1)
        level = new_level
    # However wide the scores are, a value cannot shift past the block's own.
    usual = shift * inverse(total)
    shift *= tl.rsqrt(1.0 + usual * usual * variances * (1 / SATURATION))
    shifted = products(queries, shifts, unit, WIDTH).to(tl.float32)
    channels = tl.arange(0, WIDTH)[None, :]
    shift_steps += unit * 2 * WIDTH + channels
    acc += shifted * tl.load(shift_steps) * (shift * steps)[:, None]
    # From the steps of the means to those of the values.
    acc *= tl.load(shift_steps + WIDTH) * inverse(tl.load(statistics + V_STEP * WIDTH + channels))
    edge = tl.where(whole * KEYS + tl.arange(0, KEYS)[None, :] < kv_len, 0.0, float("-inf"))
    acc, total, level = fold_block(
        acc, total, level, queries, steps, k_blocks, k_steps, v_blocks, first + whole, edge, KEYS,
        HALF_SUMS)
    for place in range(tl.load(counts + row)):
        acc, total, level = fold_block(
            acc, total, level, queries, steps, k_blocks, k_steps, v_blocks,
            first + tl.load(chosen + place), None, KEYS, HALF_SUMS)
    # fmt: on
    # The tokens are read again, since the long loop has no registers for them.
    tokens = tl.load(order + head * q_len + rows, rows < q_len, other=0, volatile=True)
    store_result(
        out + tokens * out_token, rows < q_len, acc, total, statistics, is_bfloat, head_dim
    )
