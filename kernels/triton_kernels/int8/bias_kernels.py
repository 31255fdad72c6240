"""Turns a mask into each unit's bias, in powers of two, with minus infinity for hidden keys.

Hidden keys are left out of the rounding, so they may hold anything. A finite bias hides a key only
if no score could make up for it.
"""

import triton
import triton.language as tl

from ..launch import jit
from ..mask_survey import HIDING_GAP
from ..primitives import LOG2_E
from .packing_kernels import CHUNKS, load_rows

ROWS, WINDOW = tl.constexpr(128), tl.constexpr(2048)
WEIGHTLESS = tl.constexpr(-104.0)  # its exponential is zero in fp32
# torch adds the bias in fp32, where numbers from here on are eight or more apart.
SWALLOWING = tl.constexpr(2.0**26)


@triton.jit
def _lengths(tile: tl.tensor) -> tl.tensor:
    return tl.sqrt(tl.sum(tile * tile, 1))


@jit
def reach_kernel(
    q: tl.tensor,
    reaches: tl.tensor,  # (units, CHUNKS)
    q_batch: tl.int64,
    q_head: tl.int64,
    q_token: tl.int64,
    first_unit: tl.int32,
    kv_heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    UNIT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The longest query in a chunk of the unit's, among those that give a finite result."""
    unit = tl.program_id(1).to(tl.int64)
    batch, head = (first_unit + unit) // kv_heads, (first_unit + unit) % kv_heads
    blocks, longest = tl.cdiv(q_len, ROWS), tl.zeros([ROWS], tl.float32)
    for block in range(tl.program_id(0), group * blocks, CHUNKS):
        rows = block % blocks * ROWS + tl.arange(0, ROWS)
        at = batch * q_batch + (head * group + block // blocks) * q_head + rows * q_token
        lengths = _lengths(load_rows(q + at * UNIT, rows < q_len, HEAD_DIM, WIDTH).to(tl.float32))
        longest = tl.maximum(longest, tl.where(lengths < float("inf"), lengths, 0.0))
    tl.store(reaches + unit * CHUNKS + tl.program_id(0), tl.max(longest, 0))


@triton.jit
def _highest(mask: tl.tensor, kv_len: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The highest bias, and a key that has it."""
    best, where = tl.full([WINDOW], float("-inf"), tl.float32), tl.zeros([WINDOW], tl.int32)
    for start in range(0, kv_len, WINDOW):
        keys = start + tl.arange(0, WINDOW)
        given = tl.load(mask + keys, keys < kv_len, other=float("-inf"))
        best, where = tl.where(given > best, given, best), tl.where(given > best, keys, where)
    highest = tl.max(best, 0)
    return highest, tl.max(tl.where(best == highest, where, 0), 0)


@jit
def bias_kernel(
    k: tl.tensor,
    mask: tl.tensor,  # (batch, keys)
    reaches: tl.tensor,
    bias: tl.tensor,  # (units, keys)
    gains: tl.tensor,  # of each unit's scores: zero where the bias swallows them, else one
    k_batch: tl.int64,
    k_head: tl.int64,
    k_token: tl.int64,
    first_unit: tl.int32,
    kv_heads: tl.int32,
    kv_len: tl.int32,
    scale: tl.float32,
    UNIT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    unit = tl.program_id(1).to(tl.int64)
    batch, head = (first_unit + unit) // kv_heads, (first_unit + unit) % kv_heads
    k += (batch * k_batch + head * k_head) * UNIT
    mask += batch * kv_len
    highest, favourite = _highest(mask, kv_len)
    highest = tl.where(highest == float("-inf"), 0.0, highest)
    tl.store(gains + unit, tl.where(tl.abs(highest) < SWALLOWING, 1.0, 0.0))
    channels = tl.arange(0, WIDTH)[None, :]
    rival = tl.load(k + favourite * k_token * UNIT + channels, channels < HEAD_DIM, other=0.0)
    reach = tl.max(tl.load(reaches + unit * CHUNKS + tl.arange(0, CHUNKS)), 0) * tl.abs(scale)
    for start in range(tl.program_id(0) * ROWS, kv_len, CHUNKS * ROWS):
        keys = start + tl.arange(0, ROWS)
        gap = tl.load(mask + keys, keys < kv_len, other=float("-inf")) - highest
        in_doubt = (gap < WEIGHTLESS) & (gap > -HIDING_GAP)
        tile = load_rows(k + keys * k_token * UNIT, in_doubt, HEAD_DIM, WIDTH).to(tl.float32)
        # No query scores a key further above its rival than this.
        can_count = gap + reach * _lengths(tile - rival.to(tl.float32)) >= WEIGHTLESS
        gap = tl.where((gap < WEIGHTLESS) & ~(in_doubt & can_count), float("-inf"), gap)
        tl.store(bias + unit * kv_len + keys, gap * LOG2_E, keys < kv_len)
