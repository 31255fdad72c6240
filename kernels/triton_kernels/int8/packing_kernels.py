"""Rounds Q, K and V to the blocks that the 8-bit kernels read.

A unit is one key head of one batch item. Its Q and K are changed in ways that leave their scores as
they are: powers of two balance each channel between them, and then a Hadamard rotation spreads what
outliers remain. K and V also lose their means. With variable lengths, each segment of a unit has
its own statistics, so that none depends on what another holds.
"""

import triton
import triton.language as tl

from .. import aligned, constants
from ..mask_kernels import HIDING_GAP
from ..primitives import LOG2_E, segment_span

CHUNKS, STATISTICS = tl.constexpr(constants.CHUNKS), tl.constexpr(constants.STATISTICS)
K_SHIFT, BALANCE = tl.constexpr(constants.K_SHIFT), tl.constexpr(constants.BALANCE)
V_MEAN, V_STEP = tl.constexpr(constants.V_MEAN), tl.constexpr(constants.V_STEP)


@triton.jit
def to_int8(values: tl.tensor) -> tl.tensor:
    """Rounds by adding 1.5 * 2^23, which is several times quicker than a conversion."""
    return (values + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def inverse(step: tl.tensor) -> tl.tensor:
    """Returns 1 / step, or 1 for the step of values that are all zero."""
    return 1.0 / tl.where(step > 1e-36, step, 1.0)


@triton.jit
def step_for(tile: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Returns the step that fits the values into INT8, or NaN where one is not finite."""
    highest = tl.max(tile.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS)  # a NaN is highest of all
    step = highest.to(tl.float32, bitcast=True) * (1 / 127)
    return step + step * 0.0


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
    rows: tl.tensor, wanted: tl.tensor, head_dim: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    channels = tl.arange(0, WIDTH)[None, :]
    return tl.load(rows[:, None] + channels, wanted[:, None] & (channels < head_dim), other=0.0)


@triton.jit
def _visible(bias: tl.tensor, keys: tl.tensor, inside: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    if MASK:
        inside &= tl.load(bias + keys, inside, other=0.0) > float("-inf")
    return inside


@triton.jit
def _hadamard(WIDTH: tl.constexpr) -> tl.tensor:
    rows = tl.arange(0, WIDTH)[:, None]
    bits = rows & tl.arange(0, WIDTH)[None, :]
    bits ^= bits >> 4
    bits ^= bits >> 2
    # Scattered signs keep a vector of like values from landing in one channel.
    bits ^= (bits >> 1) ^ (rows * rows * 40503 >> 9)
    return 1.0 - 2.0 * (bits & 1)


@triton.jit
def _balance(q_power: tl.tensor, k_power: tl.tensor) -> tl.tensor:
    """Returns Q's exponents. Floors protect a channel that is zero in the sample."""
    q_level = tl.log2(q_power * inverse(tl.sum(q_power, 0)) + 2e-6)
    k_level = tl.log2(k_power * inverse(tl.sum(k_power, 0)) + 2e-6)
    exponent = tl.floor((k_level - q_level) * 0.25 + 0.5)
    return tl.where(tl.abs(exponent) < 8, exponent, 0.0)


@triton.jit
def rotated(
    tile: tl.tensor, signs: tl.tensor, statistics: tl.tensor, SIDE: tl.constexpr
) -> tl.tensor:
    """Balances and rotates Q (SIDE 1) or K (-1). It scales the signs, lest the tile overflow."""
    WIDTH: tl.constexpr = tile.shape[1]
    exponent = tl.load(statistics + BALANCE * WIDTH + tl.arange(0, WIDTH)[:, None])
    factor = tl.exp2(exponent * SIDE).to(tile.dtype)
    return tl.dot(tile, tl.load(signs + grid_of(WIDTH, WIDTH)).to(tile.dtype) * factor)


@triton.jit
def survey_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    bias: tl.tensor,
    q_offsets: tl.tensor,
    k_offsets: tl.tensor,
    statistics: tl.tensor,
    ranges: tl.tensor,  # of V: (units, segments, chunks, least and most, WIDTH)
    signs: tl.tensor,  # the rotation, which all share
    q_batch: aligned.int64,
    q_head: aligned.int64,
    q_token: aligned.int64,
    k_batch: aligned.int64,
    k_head: aligned.int64,
    k_token: aligned.int64,
    v_batch: aligned.int64,
    v_head: aligned.int64,
    v_token: aligned.int64,
    first_unit: tl.int32,
    kv_heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    kv_len: tl.int32,
    chunks: tl.int32,
    head_dim: aligned.int32,
    WIDTH: tl.constexpr,
    MASK: tl.constexpr,
    VARLEN: tl.constexpr,
    SAMPLE: tl.constexpr,  # tokens that the means and the balance come from
    ROWS: tl.constexpr,
) -> None:
    """Finds the statistics in a segment's first program, and part of V's range in each other."""
    unit = tl.program_id(1).to(tl.int64)
    batch, head = (first_unit + unit) // kv_heads, (first_unit + unit) % kv_heads
    k += batch * k_batch + head * k_head
    v += batch * v_batch + head * v_head
    bias += unit * kv_len
    part, job = unit, tl.program_id(0)
    if VARLEN:
        segment, job = job // (1 + chunks), job % (1 + chunks)
        part = unit * (tl.num_programs(0) // (1 + chunks)) + segment
        q_first, q_len = segment_span(q_offsets, segment, q_len)
        k_first, kv_len = segment_span(k_offsets, segment, kv_len)
        q += q_first * q_token
        k += k_first * k_token
        v += k_first * v_token
    if job == 0:
        statistics += part * STATISTICS * WIDTH
        channels = statistics + tl.arange(0, WIDTH)
        picks = tl.arange(0, SAMPLE).to(tl.int64)
        keys = picks * kv_len // SAMPLE
        seen = _visible(bias, keys, keys < kv_len, MASK)
        weight = (seen * inverse(tl.sum(seen.to(tl.float32), 0)))[:, None]
        values = load_rows(v + keys * v_token, seen, head_dim, WIDTH)
        values = values.to(tl.float32)
        v_mean = tl.sum(values * weight, 0)
        # The weights' rounding multiplies this mean. One that is only the sample's noise saves
        # no range, and outweighs a result that averages many keys.
        is_real = tl.abs(v_mean) * 3 > tl.sum(tl.abs(values) * weight, 0)
        tl.store(channels + V_MEAN * WIDTH, tl.where(is_real, v_mean, 0.0))
        sample = load_rows(k + keys * k_token, seen, head_dim, WIDTH).to(tl.float32)
        k_mean = tl.sum(sample * weight, 0)
        sample -= k_mean[None, :]
        k_power = tl.sum(sample * sample * weight, 0)
        queries = picks * q_len // SAMPLE
        rows = batch * q_batch + (head * group + picks % group) * q_head + queries * q_token
        sample = load_rows(q + rows, queries < q_len, head_dim, WIDTH).to(tl.float32)
        # Each row has one vote, so that a loud or broken head cannot spoil the rest of its group.
        sample *= sample
        power = tl.sum(sample, 1)[:, None]
        q_power = tl.sum(tl.where(power < float("inf"), sample * inverse(power), 0.0), 0)
        exponent, rotation = _balance(q_power, k_power), _hadamard(WIDTH)
        k_shift = tl.sum((k_mean * tl.exp2(-exponent))[:, None] * rotation, 0)
        tl.store(channels + K_SHIFT * WIDTH, k_shift)
        tl.store(channels + BALANCE * WIDTH, exponent)
        if part == 0:
            tl.store(signs + grid_of(WIDTH, WIDTH), rotation.to(signs.dtype.element_ty))
    else:
        least = tl.full([ROWS, WIDTH], float("inf"), tl.float32)
        most = -least
        for start in range((job - 1) * ROWS, kv_len, chunks * ROWS):
            tokens = start + tl.arange(0, ROWS)
            shown = _visible(bias, tokens, tokens < kv_len, MASK)
            tile = load_rows(v + tokens * v_token, shown, head_dim, WIDTH).to(tl.float32)
            least = tl.where(shown[:, None], tl.minimum(least, tile), least)
            most = tl.where(shown[:, None], tl.maximum(most, tile), most)
        found = ranges + (part * chunks + job - 1) * 2 * WIDTH + tl.arange(0, WIDTH)
        tl.store(found, tl.min(least, 0))
        tl.store(found + WIDTH, tl.max(most, 0))


@triton.jit
def pack_kernel(
    k: tl.tensor,
    v: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    k_offsets: tl.tensor,
    order: tl.tensor,
    statistics: tl.tensor,
    ranges: tl.tensor,
    signs: tl.tensor,
    k_blocks: tl.tensor,
    k_steps: tl.tensor,
    v_blocks: tl.tensor,
    k_batch: aligned.int64,
    k_head: aligned.int64,
    k_token: aligned.int64,
    v_batch: aligned.int64,
    v_head: aligned.int64,
    v_token: aligned.int64,
    first_unit: tl.int32,
    kv_heads: tl.int32,
    kv_len: tl.int32,
    blocks: tl.int32,  # that a unit has room for
    blocks_each: tl.int32,  # of the longest segment
    chunks: tl.int32,
    head_dim: aligned.int32,
    WIDTH: tl.constexpr,
    MASK: tl.constexpr,
    VARLEN: tl.constexpr,
    ORDERED: tl.constexpr,  # it takes the tokens in `order`
    KEYS: tl.constexpr,
    V_RANGE: tl.constexpr,
) -> None:
    """Rounds one block of keys and values."""
    unit = tl.program_id(1).to(tl.int64)
    batch, head = (first_unit + unit) // kv_heads, (first_unit + unit) % kv_heads
    block = tl.program_id(0) % blocks_each
    keys = block * KEYS + tl.arange(0, KEYS)
    part, place, first, length = unit, unit * blocks + block, 0, kv_len
    if VARLEN:
        segment = tl.program_id(0) // blocks_each
        part = unit * (tl.num_programs(0) // blocks_each) + segment
        first, length = segment_span(k_offsets, segment, kv_len)
        place += first // KEYS + segment
    if block * KEYS < length:
        seen = _visible(bias + unit * kv_len, keys, keys < length, MASK)
        tokens = first + keys
        if ORDERED:
            tokens = tl.load(order + (first_unit + unit) * kv_len + keys, seen, other=0)
        channels = tl.arange(0, WIDTH)
        statistics += part * STATISTICS * WIDTH

        k_rows = k + (batch * k_batch + head * k_head + tokens * k_token)
        k_tile = load_rows(k_rows, seen, head_dim, WIDTH)
        turned = rotated(k_tile, signs, statistics, -1)
        turned -= tl.load(statistics + K_SHIFT * WIDTH + channels)[None, :]
        turned = tl.where(seen[:, None], turned, 0.0)
        step = step_for(turned, None)
        tl.store(
            k_blocks + place * KEYS * WIDTH + grid_of(KEYS, WIDTH), to_int8(turned * inverse(step))
        )

        # V is loaded only now, since both tiles at once would spill registers.
        v_rows = v + (batch * v_batch + head * v_head + tokens * v_token)
        v_tile = load_rows(v_rows, seen, head_dim, WIDTH).to(tl.float32)
        chunk = tl.minimum(tl.arange(0, CHUNKS), chunks - 1)[:, None]
        found = ranges + (part * chunks + chunk) * 2 * WIDTH + channels[None, :]
        v_mean = tl.load(statistics + V_MEAN * WIDTH + channels)
        reach = tl.maximum(
            tl.load(found + WIDTH) - v_mean[None, :], v_mean[None, :] - tl.load(found)
        )
        v_step = tl.maximum(tl.max(reach, 0), 0.0) * (1 / V_RANGE)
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
        gain = tl.load(gains + unit) if MASK else 1.0
        tl.store(k_steps + place, step * gain + spoilt)


@triton.jit
def round_queries(
    tile: tl.tensor, signs: tl.tensor, statistics: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the rows in INT8, and their steps, which carry the scale and any NaN or infinity."""
    turned = rotated(tile, signs, statistics, 1)
    step = step_for(turned, 1)
    return to_int8(turned * inverse(step)[:, None]), step * (scale * LOG2_E / tile.shape[1])


@triton.jit
def round_queries_kernel(
    q: tl.tensor,
    q_offsets: tl.tensor,
    statistics: tl.tensor,
    signs: tl.tensor,
    q_rows: tl.tensor,
    q_steps: tl.tensor,
    q_batch: aligned.int64,
    q_head: aligned.int64,
    q_token: aligned.int64,
    first_head: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    row_blocks: tl.int32,  # of the longest segment
    scale: tl.float32,
    head_dim: aligned.int32,
    WIDTH: tl.constexpr,
    VARLEN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Rounds a tile of queries, and stores it."""
    slot = tl.program_id(1).to(tl.int64)
    head = first_head + slot
    part, start, end = slot // group, tl.program_id(0) * ROWS, q_len
    if VARLEN:
        segment = tl.program_id(0) // row_blocks
        part = part * (tl.num_programs(0) // row_blocks) + segment
        first, length = segment_span(q_offsets, segment, q_len)
        start, end = first + tl.program_id(0) % row_blocks * ROWS, first + length
    if start < end:
        rows = start + tl.arange(0, ROWS)
        inside = rows < end
        q_at = q + (head // heads * q_batch + head % heads * q_head + rows * q_token)
        tile = load_rows(q_at, inside, head_dim, WIDTH)
        rounded, steps = round_queries(tile, signs, statistics + part * STATISTICS * WIDTH, scale)
        at = q_rows + (slot * q_len + rows)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
        tl.store(at, rounded, inside[:, None])
        tl.store(q_steps + slot * q_len + rows, steps, inside)


ROWS, WINDOW = tl.constexpr(128), tl.constexpr(2048)
WEIGHTLESS = tl.constexpr(-104.0)  # its exponential is zero in fp32
# torch adds the bias in fp32, where numbers from here on are eight or more apart.
SWALLOWING = tl.constexpr(2.0**26)


@triton.jit
def _lengths(tile: tl.tensor) -> tl.tensor:
    return tl.sqrt(tl.sum(tile * tile, 1))


@triton.jit
def reach_kernel(
    q: tl.tensor,
    reaches: tl.tensor,  # (units, CHUNKS)
    q_batch: aligned.int64,
    q_head: aligned.int64,
    q_token: aligned.int64,
    first_unit: tl.int32,
    kv_heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    head_dim: aligned.int32,
    WIDTH: tl.constexpr,
) -> None:
    """Finds the longest query in a chunk of the unit's, among those that give a finite result."""
    unit = tl.program_id(1).to(tl.int64)
    batch, head = (first_unit + unit) // kv_heads, (first_unit + unit) % kv_heads
    blocks, longest = tl.cdiv(q_len, ROWS), tl.zeros([ROWS], tl.float32)
    for block in range(tl.program_id(0), group * blocks, CHUNKS):
        rows = block % blocks * ROWS + tl.arange(0, ROWS)
        at = batch * q_batch + (head * group + block // blocks) * q_head + rows * q_token
        lengths = _lengths(load_rows(q + at, rows < q_len, head_dim, WIDTH).to(tl.float32))
        longest = tl.maximum(longest, tl.where(lengths < float("inf"), lengths, 0.0))
    tl.store(reaches + unit * CHUNKS + tl.program_id(0), tl.max(longest, 0))


@triton.jit
def _highest(mask: tl.tensor, kv_len: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the highest bias, and a key that has it."""
    best, where = tl.full([WINDOW], float("-inf"), tl.float32), tl.zeros([WINDOW], tl.int32)
    for start in range(0, kv_len, WINDOW):
        keys = start + tl.arange(0, WINDOW)
        given = tl.load(mask + keys, keys < kv_len, other=float("-inf"))
        best, where = tl.where(given > best, given, best), tl.where(given > best, keys, where)
    highest = tl.max(best, 0)
    return highest, tl.max(tl.where(best == highest, where, 0), 0)


@triton.jit
def bias_kernel(
    k: tl.tensor,
    mask: tl.tensor,  # (batch, keys)
    reaches: tl.tensor,
    bias: tl.tensor,  # (units, keys)
    gains: tl.tensor,  # of each unit's scores: zero where the bias swallows them, else one
    k_batch: aligned.int64,
    k_head: aligned.int64,
    k_token: aligned.int64,
    first_unit: tl.int32,
    kv_heads: tl.int32,
    kv_len: tl.int32,
    scale: tl.float32,
    head_dim: aligned.int32,
    WIDTH: tl.constexpr,
) -> None:
    """Turns a mask into each unit's bias, in powers of two, with minus infinity for hidden keys.

    Hidden keys are left out of the rounding, so they may hold anything. A finite bias hides a key
    only if no score could make up for it.
    """
    unit = tl.program_id(1).to(tl.int64)
    batch, head = (first_unit + unit) // kv_heads, (first_unit + unit) % kv_heads
    k += batch * k_batch + head * k_head
    mask += batch * kv_len
    highest, favourite = _highest(mask, kv_len)
    highest = tl.where(highest == float("-inf"), 0.0, highest)
    tl.store(gains + unit, tl.where(tl.abs(highest) < SWALLOWING, 1.0, 0.0))
    channels = tl.arange(0, WIDTH)[None, :]
    rival = tl.load(k + favourite * k_token + channels, channels < head_dim, other=0.0)
    reach = tl.max(tl.load(reaches + unit * CHUNKS + tl.arange(0, CHUNKS)), 0) * tl.abs(scale)
    for start in range(tl.program_id(0) * ROWS, kv_len, CHUNKS * ROWS):
        keys = start + tl.arange(0, ROWS)
        gap = tl.load(mask + keys, keys < kv_len, other=float("-inf")) - highest
        in_doubt = (gap < WEIGHTLESS) & (gap > -HIDING_GAP)
        tile = load_rows(k + keys * k_token, in_doubt, head_dim, WIDTH).to(tl.float32)
        # No query scores a key further above its rival than this.
        can_count = gap + reach * _lengths(tile - rival.to(tl.float32)) >= WEIGHTLESS
        gap = tl.where((gap < WEIGHTLESS) & ~(in_doubt & can_count), float("-inf"), gap)
        tl.store(bias + unit * kv_len + keys, gap * LOG2_E, keys < kv_len)
