"""k-means under a metric M, with no atomics, so that the same tokens give the same groups.

A token x is nearest the centre c with the highest x . Mc - c . Mc / 2. Mc is the centre's
direction, and the second term its offset.
"""

import triton
import triton.language as tl

from .. import aligned, constants
from ..int8.packing_kernels import grid_of, load_rows

MOST_CENTRES = tl.constexpr(constants.MOST_CENTRES)
CENTRES, TOKENS = tl.constexpr(constants.CENTRES), tl.constexpr(constants.TOKENS)
CHANNELS = tl.constexpr(32)  # at a time, where whole rows in fp32 would spill registers
# A centre with fewer sampled tokens is dropped, so that those tokens stand out as strays.
FEWEST_MEMBERS = tl.constexpr(3)
DROPPED = tl.constexpr(-1e30)
WITHIN_BITS = tl.constexpr(constants.WITHIN_BITS)


@triton.jit
def _centred(
    rows: tl.tensor, wanted: tl.tensor, mean: tl.tensor, head_dim: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    tile = load_rows(rows, wanted, head_dim, WIDTH).to(tl.float32)
    return (tile - tl.load(mean + tl.arange(0, WIDTH))[None, :]).to(tl.bfloat16)


@triton.jit
def _with_index(closeness: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Puts the index in the lowest bits, so that a plain maximum finds both."""
    bits = closeness.to(tl.int32, bitcast=True) & -MOST_CENTRES | index
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _index_in(marked: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Reads the index back, within bounds, since a NaN may hold any."""
    return tl.minimum(marked.to(tl.int32, bitcast=True) & (MOST_CENTRES - 1), count - 1)


@triton.jit
def centres_kernel(
    x: tl.tensor,
    means: tl.tensor,
    metrics: tl.tensor,
    labels: tl.tensor,
    centres: tl.tensor,
    directions: tl.tensor,
    offsets: tl.tensor,
    x_batch: aligned.int64,
    x_head: aligned.int64,
    x_token: aligned.int64,
    heads: tl.int32,
    count: tl.int32,
    first: tl.int32,
    stride: tl.int32,
    samples: tl.int32,
    head_dim: aligned.int32,
    WIDTH: tl.constexpr,
    SEEDING: tl.constexpr,
) -> None:
    """Moves each centre to the mean of its sampled tokens, or seeds it with one token."""
    head = tl.program_id(1).to(tl.int64)
    x += head // heads * x_batch + head % heads * x_head + first * x_token
    means += head * WIDTH
    index = tl.program_id(0) * CENTRES + tl.arange(0, CENTRES)
    if SEEDING:
        tokens = (2 * index.to(tl.int64) + 1) * samples // (2 * count) * stride
        centre = _centred(x + tokens * x_token, index >= 0, means, head_dim, WIDTH)
        is_kept = index >= 0
    else:
        sums = tl.zeros([CENTRES, WIDTH], tl.float32)
        members = tl.zeros([CENTRES, TOKENS], tl.float32)
        for start in range(0, samples, TOKENS):
            picks = start + tl.arange(0, TOKENS)
            label = tl.load(labels + head * samples + picks, picks < samples, other=-1)
            belongs = tl.where(label[None, :] == index[:, None], 1.0, 0.0)
            tile = load_rows(x + picks * stride * x_token, picks < samples, head_dim, WIDTH)
            sums = tl.dot(belongs.to(tile.dtype), tile, sums)
            members += belongs
        size = tl.sum(members, 1)
        mean = tl.load(means + tl.arange(0, WIDTH))[None, :]
        centre = (sums / tl.maximum(size, 1.0)[:, None] - mean).to(tl.bfloat16)
        is_kept = size >= FEWEST_MEMBERS
    metric = tl.load(metrics + head * WIDTH * WIDTH + grid_of(WIDTH, WIDTH))
    direction = tl.dot(centre, metric).to(tl.bfloat16)
    at = (head * count + index)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(centres + at, centre)
    tl.store(directions + at, direction)
    offset = -0.5 * tl.sum(centre.to(tl.float32) * direction.to(tl.float32), 1)
    tl.store(offsets + head * count + index, tl.where(is_kept, offset, DROPPED))


@triton.jit
def _sortable(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an integer that sorts as the float does, or back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _line_up(closeness: tl.tensor, chain: tl.tensor, places: tl.tensor, tiles: tl.tensor) -> None:
    """Chains one head's centres. Each turn waits for the last, so it has one integer maximum."""
    head, count = tl.program_id(0).to(tl.int64), tiles * CENTRES
    index = tl.arange(0, MOST_CENTRES)
    is_left = index < count
    centre = 0
    for place in range(count):
        row = tl.load(closeness + (head * count + centre) * count + index, index < count)
        tl.store(chain + head * count + place, centre)
        tl.store(places + head * count + centre, place)
        is_left &= index != centre
        row = tl.where(tl.abs(row) < -DROPPED, row, DROPPED)  # so that even a NaN gets its turn
        marked = _sortable(_with_index(row, index).to(tl.int32, bitcast=True))
        centre = _sortable(tl.max(tl.where(is_left, marked, -0x7FFFFFFF))) & (MOST_CENTRES - 1)


@triton.jit
def chain_kernel(
    q_closeness: tl.tensor,
    q_chain: tl.tensor,
    q_places: tl.tensor,
    k_closeness: tl.tensor,
    k_chain: tl.tensor,
    k_places: tl.tensor,
    q_tiles: tl.int32,  # of centres
    k_tiles: tl.int32,
    k_heads: tl.int32,
) -> None:
    """Lines the centres up, each followed by the nearest that is left.

    Most blocks straddle two clusters, so this halves the error. It is serial, so both sides share a
    launch.
    """
    if tl.program_id(1) == 0:
        _line_up(q_closeness, q_chain, q_places, q_tiles)
    elif tl.program_id(0) < k_heads:
        _line_up(k_closeness, k_chain, k_places, k_tiles)


@triton.jit
def assign_kernel(
    x: tl.tensor,
    means: tl.tensor,
    metrics: tl.tensor,
    directions: tl.tensor,
    offsets: tl.tensor,
    chain: tl.tensor,
    places: tl.tensor,
    labels: tl.tensor,
    distances: tl.tensor,
    x_batch: aligned.int64,
    x_head: aligned.int64,
    x_token: aligned.int64,
    heads: tl.int32,
    count: tl.int32,
    first: tl.int32,
    stride: tl.int32,
    samples: tl.int32,
    head_dim: aligned.int32,
    WIDTH: tl.constexpr,
    FINAL: tl.constexpr,
) -> None:
    """Labels tokens with their nearest centres. FINAL labels sort them along the chain."""
    head = tl.program_id(1).to(tl.int64)
    x += head // heads * x_batch + head % heads * x_head + first * x_token
    picks = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    inside = picks < samples
    rows, means = x + picks * stride * x_token, means + head * WIDTH
    tile = _centred(rows, inside, means, head_dim, WIDTH)
    directions += head * count * WIDTH
    offsets += head * count
    best = tl.full([TOKENS], float("-inf"), tl.float32)
    for start in range(0, count, CENTRES):
        index = start + tl.arange(0, CENTRES)[None, :]
        direction = tl.load(directions + start * WIDTH + grid_of(CENTRES, WIDTH))
        closeness = tl.dot(tile, tl.trans(direction)) + tl.load(offsets + index)
        best = tl.maximum(best, tl.max(_with_index(closeness, index), 1))
    label = _index_in(best, count)
    if FINAL:
        place = tl.load(places + head * count + label)
        before = tl.load(chain + head * count + tl.maximum(place - 1, 0))
        after = tl.load(chain + head * count + tl.minimum(place + 1, count - 1))
        metric = metrics + (head * WIDTH + tl.arange(0, WIDTH)[:, None]) * WIDTH
        # From halfway between the neighbours, since a label keeps few of its digits.
        along = tl.load(offsets + after) - tl.load(offsets + before)
        along = tl.where(tl.abs(along) < -DROPPED / 2, along, 0.0)
        length = tl.zeros([TOKENS], tl.float32)
        for start in tl.range(0, WIDTH, CHANNELS, num_stages=1):
            some = start + tl.arange(0, CHANNELS)[None, :]
            part = tl.load(rows[:, None] + some, inside[:, None] & (some < head_dim), other=0.0)
            centred = part.to(tl.float32) - tl.load(means + some)
            length += tl.sum(tl.dot(tile, tl.load(metric + some)) * centred, 1)
            onward = tl.load(directions + after[:, None] * WIDTH + some).to(tl.float32)
            onward -= tl.load(directions + before[:, None] * WIDTH + some).to(tl.float32)
            along += tl.sum(centred * onward, 1)
        tl.store(distances + head * samples + picks, 0.5 * length - best, inside)
        within = _sortable(along.to(tl.int32, bitcast=True)) >> (32 - WITHIN_BITS)
        label = ((2 * place + 1) << (WITHIN_BITS - 1)) + within
    tl.store(labels + head * samples + picks, label, inside)
