"""Rounds Q, K and V to the blocks that the 8-bit kernels read.

A unit is one key head of one batch item. For each, Q and K are multiplied by a pair of matrices
that leaves their scores as they are: powers of two that balance each channel between them, and
then a Hadamard rotation, which spreads what outliers remain. K and V also lose their means.
"""

import triton
import triton.language as tl

from ..launch import jit
from ..primitives import LOG2_E, segment_span

SAMPLE = tl.constexpr(256)  # tokens that the means and the balance come from
CHUNKS = tl.constexpr(16)  # programs that share the search for V's range
# A unit's statistics are rows of WIDTH numbers.
K_SHIFT, V_MEAN, V_STEP, Q_POWER = (tl.constexpr(row) for row in range(4))
V_LEAST, V_MOST = tl.constexpr(4), tl.constexpr(4 + CHUNKS.value)
STATISTICS = tl.constexpr(4 + 2 * CHUNKS.value)
HIDDEN = tl.constexpr(-1000.0)  # a bias that leaves a key no weight


@triton.jit
def to_int8(values: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2^23 rounds into the low bits, several times quicker than a conversion."""
    return (values + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def inverse(step: tl.tensor) -> tl.tensor:
    """A step of zero comes from values that are all zero."""
    return 1.0 / tl.where(step > 1e-36, step, 1.0)


@triton.jit
def in_operand_order(tile: tl.tensor) -> tl.tensor:
    """Reorders each 16 keys, so that a thread's scores are the 8-bit operand that it must hold.

    The weights and V both get this order, which spares every shuffle between threads.
    """
    ROWS: tl.constexpr = tile.shape[0]
    KEYS: tl.constexpr = tile.shape[1]
    return tile.reshape(ROWS, KEYS // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, KEYS)


@triton.jit
def grid_of(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def load_rows(
    rows: tl.tensor, wanted: tl.tensor, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    channels = tl.arange(0, WIDTH)[None, :]
    return tl.load(rows[:, None] + channels, wanted[:, None] & (channels < HEAD_DIM), other=0.0)


@triton.jit
def _visible(bias: tl.tensor, keys: tl.tensor, inside: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    if MASK:
        inside &= tl.load(bias + keys, inside, other=0.0) > HIDDEN
    return inside


@triton.jit
def _store_rotations(rotations: tl.tensor, q_power: tl.tensor, k_power: tl.tensor) -> tl.tensor:
    """Returns K's. The floors keep a channel that is zero in the sample from being crushed."""
    WIDTH: tl.constexpr = q_power.shape[0]
    q_level = tl.log2(q_power * inverse(tl.sum(q_power, 0)) + 2e-6)
    k_level = tl.log2(k_power * inverse(tl.sum(k_power, 0)) + 2e-6)
    exponent = tl.floor((k_level - q_level) * 0.25 + 0.5)
    exponent = tl.where(tl.abs(exponent) < 8, exponent, 0.0)[:, None]
    rows = tl.arange(0, WIDTH)[:, None]
    bits = rows & tl.arange(0, WIDTH)[None, :]
    bits ^= bits >> 4
    bits ^= bits >> 2
    # Scattered signs keep a vector of like values from landing in one channel.
    bits ^= (bits >> 1) ^ (rows * rows * 40503 >> 9)
    signs = 1.0 - 2.0 * (bits & 1)
    at = rotations + grid_of(WIDTH, WIDTH)
    tl.store(at, (signs * tl.exp2(exponent)).to(rotations.dtype.element_ty))
    for_keys = signs * tl.exp2(-exponent)
    tl.store(at + WIDTH * WIDTH, for_keys.to(rotations.dtype.element_ty))
    return for_keys


@jit
def survey_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    bias: tl.tensor,
    q_offsets: tl.tensor,
    k_offsets: tl.tensor,
    statistics: tl.tensor,
    rotations: tl.tensor,
    q_batch: tl.int64,
    q_head: tl.int64,
    q_token: tl.int64,
    k_batch: tl.int64,
    k_head: tl.int64,
    k_token: tl.int64,
    v_batch: tl.int64,
    v_head: tl.int64,
    v_token: tl.int64,
    first_unit: tl.int32,
    kv_heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    kv_len: tl.int32,
    segments: tl.int32,
    UNIT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    MASK: tl.constexpr,
    VARLEN: tl.constexpr,
) -> None:
    """Program 0 samples the unit, and each other one finds the range of a chunk of V."""
    unit = tl.program_id(1).to(tl.int64)
    batch, head = (first_unit + unit) // kv_heads, (first_unit + unit) % kv_heads
    k += (batch * k_batch + head * k_head) * UNIT
    v += (batch * v_batch + head * v_head) * UNIT
    bias += batch * kv_len
    statistics += unit * STATISTICS * WIDTH + tl.arange(0, WIDTH)
    if VARLEN:  # tokens after the last segment may hold anything
        q_len = tl.minimum(q_len, tl.maximum(tl.load(q_offsets + segments), 1))
        kv_len = tl.minimum(kv_len, tl.maximum(tl.load(k_offsets + segments), 1))
    if tl.program_id(0) == 0:
        picks = tl.arange(0, SAMPLE).to(tl.int64)
        keys = picks * kv_len // SAMPLE
        seen = _visible(bias, keys, picks >= 0, MASK)
        weight = (seen * inverse(tl.sum(seen.to(tl.float32), 0)))[:, None]
        values = load_rows(v + keys * v_token * UNIT, seen, HEAD_DIM, WIDTH)
        tl.store(statistics + V_MEAN * WIDTH, tl.sum(values.to(tl.float32) * weight, 0))
        sample = load_rows(k + keys * k_token * UNIT, seen, HEAD_DIM, WIDTH).to(tl.float32)
        k_mean = tl.sum(sample * weight, 0)
        sample -= k_mean[None, :]
        k_power = tl.sum(sample * sample * weight, 0)
        rows = batch * q_batch + (head * group + picks % group) * q_head
        rows += picks * q_len // SAMPLE * q_token
        sample = load_rows(q + rows * UNIT, picks >= 0, HEAD_DIM, WIDTH).to(tl.float32)
        q_power = tl.sum(sample * sample, 0) * (1 / SAMPLE)
        for_keys = _store_rotations(rotations + unit * 2 * WIDTH * WIDTH, q_power, k_power)
        tl.store(statistics + K_SHIFT * WIDTH, tl.sum(k_mean[:, None] * for_keys, 0))
        tl.store(statistics + Q_POWER * WIDTH, q_power)
    else:
        chunk = tl.program_id(0) - 1
        least = tl.full([128, WIDTH], float("inf"), tl.float32)
        most = -least
        for start in range(chunk * 128, kv_len, CHUNKS * 128):
            tokens = start + tl.arange(0, 128)
            shown = _visible(bias, tokens, tokens < kv_len, MASK)
            tile = load_rows(v + tokens * v_token * UNIT, shown, HEAD_DIM, WIDTH).to(tl.float32)
            least = tl.where(shown[:, None], tl.minimum(least, tile), least)
            most = tl.where(shown[:, None], tl.maximum(most, tile), most)
        tl.store(statistics + (V_LEAST + chunk) * WIDTH, tl.min(least, 0))
        tl.store(statistics + (V_MOST + chunk) * WIDTH, tl.max(most, 0))


@jit
def pack_kernel(
    k: tl.tensor,
    v: tl.tensor,
    bias: tl.tensor,
    k_offsets: tl.tensor,
    order: tl.tensor,
    statistics: tl.tensor,
    rotations: tl.tensor,
    k_blocks: tl.tensor,
    k_steps: tl.tensor,
    v_blocks: tl.tensor,
    means: tl.tensor,  # of each block: (units, blocks, K and V, WIDTH)
    spreads: tl.tensor,  # of each block's scores, up to a factor
    k_batch: tl.int64,
    k_head: tl.int64,
    k_token: tl.int64,
    v_batch: tl.int64,
    v_head: tl.int64,
    v_token: tl.int64,
    first_unit: tl.int32,
    kv_heads: tl.int32,
    kv_len: tl.int32,
    blocks: tl.int32,  # that a unit has room for
    blocks_each: tl.int32,  # of the longest segment
    UNIT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    MASK: tl.constexpr,
    VARLEN: tl.constexpr,
    GROUPED: tl.constexpr,  # it takes the tokens in `order`, and pools each block
    KEYS: tl.constexpr,
    V_RANGE: tl.constexpr,
) -> None:
    unit = tl.program_id(1).to(tl.int64)
    batch, head = (first_unit + unit) // kv_heads, (first_unit + unit) % kv_heads
    block = tl.program_id(0) % blocks_each
    keys = block * KEYS + tl.arange(0, KEYS)
    place, first, length = unit * blocks + block, 0, kv_len
    if VARLEN:
        segment = tl.program_id(0) // blocks_each
        first, length = segment_span(k_offsets, segment, kv_len)
        place += first // KEYS + segment
    if block * KEYS < length:
        seen = _visible(bias + batch * kv_len, keys, keys < length, MASK)
        tokens = first + keys
        if GROUPED:
            tokens = tl.load(order + (first_unit + unit) * kv_len + keys, seen, other=0)
        channels = tl.arange(0, WIDTH)
        statistics += unit * STATISTICS * WIDTH
        k_rows = k + (batch * k_batch + head * k_head + tokens * k_token) * UNIT
        v_rows = v + (batch * v_batch + head * v_head + tokens * v_token) * UNIT
        k_tile = load_rows(k_rows, seen, HEAD_DIM, WIDTH)
        v_tile = load_rows(v_rows, seen, HEAD_DIM, WIDTH).to(tl.float32)
        if GROUPED:
            share = 1.0 / tl.minimum(length - block * KEYS, KEYS)
            k_mean = tl.sum(k_tile.to(tl.float32), 0) * share
            pooled = means + place * 2 * WIDTH + channels
            tl.store(pooled, k_mean.to(means.dtype.element_ty))
            tl.store(pooled + WIDTH, tl.sum(v_tile * share, 0).to(means.dtype.element_ty))
            apart = k_tile.to(tl.float32) - k_mean[None, :]
            q_power = tl.load(statistics + Q_POWER * WIDTH + channels)
            tl.store(spreads + place, tl.sum(tl.sum(apart * apart, 0) * q_power, 0))

        ranges = statistics + grid_of(CHUNKS, WIDTH)
        v_mean = tl.load(statistics + V_MEAN * WIDTH + channels)
        reach = tl.maximum(
            tl.max(tl.load(ranges + V_MOST * WIDTH), 0) - v_mean,
            v_mean - tl.min(tl.load(ranges + V_LEAST * WIDTH), 0),
        )
        v_step = tl.maximum(reach, 0.0) * (1 / V_RANGE)
        tl.store(statistics + V_STEP * WIDTH + channels, v_step)
        v_tile = (v_tile - v_mean[None, :]) * inverse(v_step)[None, :]
        v_tile = tl.where(
            seen[:, None], tl.clamp(v_tile, -V_RANGE, V_RANGE, tl.PropagateNan.ALL), 0.0
        )
        spoilt = tl.sum(v_tile * 0.0)  # rounding would hide a NaN, so K's step carries it
        v_tile = tl.trans(v_tile)
        if v_blocks.dtype.element_ty != tl.float16:
            v_tile = in_operand_order(v_tile)
        if v_blocks.dtype.element_ty == tl.int8:
            rounded = to_int8(v_tile)
        else:
            rounded = v_tile.to(v_blocks.dtype.element_ty)
        tl.store(v_blocks + place * KEYS * WIDTH + grid_of(WIDTH, KEYS), rounded)

        rotation = tl.load(rotations + (unit * 2 + 1) * WIDTH * WIDTH + grid_of(WIDTH, WIDTH))
        turned = (
            tl.dot(k_tile, rotation) - tl.load(statistics + K_SHIFT * WIDTH + channels)[None, :]
        )
        turned = tl.where(seen[:, None], turned, 0.0)
        step = tl.max(tl.max(tl.abs(turned), 1), 0) * (1 / 127)
        tl.store(k_steps + place, step + spoilt + tl.sum(tl.sum(turned * 0.0, 1), 0))
        tl.store(
            k_blocks + place * KEYS * WIDTH + grid_of(KEYS, WIDTH), to_int8(turned * inverse(step))
        )


@jit
def round_queries_kernel(
    q: tl.tensor,
    order: tl.tensor,
    rotations: tl.tensor,
    q_rows: tl.tensor,
    q_steps: tl.tensor,
    q_batch: tl.int64,
    q_head: tl.int64,
    q_token: tl.int64,
    first_head: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    scale: tl.float32,
    UNIT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each row has its own step, which also carries the scale, and any NaN or infinity."""
    slot = tl.program_id(1).to(tl.int64)
    head = first_head + slot
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside, tokens = rows < q_len, rows
    if GROUPED:
        tokens = tl.load(order + head * q_len + rows, inside, other=0)
    q += (head // heads * q_batch + head % heads * q_head + tokens * q_token) * UNIT
    rotation = tl.load(rotations + slot // group * 2 * WIDTH * WIDTH + grid_of(WIDTH, WIDTH))
    turned = tl.dot(load_rows(q, inside, HEAD_DIM, WIDTH), rotation)
    step = tl.max(tl.abs(turned), 1) * (1 / 127) + tl.sum(turned * 0.0, 1)
    at = q_rows + (slot * q_len + rows)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(at, to_int8(turned * inverse(step)[:, None]), inside[:, None])
    tl.store(q_steps + slot * q_len + rows, step * (scale * LOG2_E / WIDTH), inside)
