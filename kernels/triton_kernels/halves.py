"""Splits fp32 keys and values into their bf16 halves once, and not again for each block of rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .exact import bind_exact
from .launch import Launch, Tiles, bind, ceil_div, jit
from .operands import Operands
from .primitives import halves_of, load_tile
from .tiles import Chip, width_for

FEWEST_ROWS = 1024  # for each key head; fewer do not repay the extra pass
MOST_BYTES = 128 * 2**20  # larger calls save the memory
TILES = Tiles(0, keys=32, warps=4, stages=1)


@triton.jit
def _halve(rows: tl.tensor, target: tl.tensor, wanted: tl.tensor, HEAD_DIM: tl.constexpr) -> None:
    WIDTH: tl.constexpr = target.shape[1]
    channels = tl.arange(0, WIDTH)
    tile = load_tile(rows[:, None] + channels[None, :], wanted, channels < HEAD_DIM, True, True)
    high, low = halves_of(tile)
    tl.store(target, high, wanted[:, None])
    tl.store(target + WIDTH, low, wanted[:, None])


@jit
def halve_kernel(
    k: tl.tensor,
    v: tl.tensor,
    k_halves: tl.tensor,  # (batch, heads, keys, high and low, WIDTH)
    v_halves: tl.tensor,
    k_batch: tl.int64,
    k_head: tl.int64,
    k_token: tl.int64,
    v_batch: tl.int64,
    v_head: tl.int64,
    v_token: tl.int64,
    kv_len: tl.int32,
    UNIT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    head, batch = tl.program_id(1), tl.program_id(2)
    keys = tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    slots = (batch * tl.num_programs(1) + head) * kv_len + keys
    at = slots[:, None] * (2 * WIDTH) + tl.arange(0, WIDTH)[None, :]
    wanted = keys < kv_len
    k_rows = k + (batch * k_batch + head * k_head + keys * k_token) * UNIT
    v_rows = v + (batch * v_batch + head * v_head + keys * v_token) * UNIT
    _halve(k_rows, k_halves + at, wanted, HEAD_DIM)
    _halve(v_rows, v_halves + at, wanted, HEAD_DIM)


def halving_pays(q: Tensor, k: Tensor) -> bool:
    if q.dtype != torch.float32 or q.shape[1] // k.shape[1] * q.shape[2] < FEWEST_ROWS:
        return False
    return 2 * k.shape[:3].numel() * width_for(k.shape[3]) * k.element_size() <= MOST_BYTES


def bind_halved(operands: Operands, causal: bool, scale: float, chip: Chip) -> Launch:
    q, k, v, out, mask = operands.tensors
    batch, kv_heads, kv_len, head_dim = k.shape
    width, unit, strides = width_for(head_dim), operands.unit, operands.strides
    like = torch.empty(batch, kv_heads, kv_len, 2 * width, dtype=torch.bfloat16, device="meta")
    halve = bind(
        halve_kernel,
        (ceil_div(kv_len, TILES.keys), kv_heads, batch),
        TILES,
        (k, v, like.dtype, like.dtype),
        (*strides[3:9], kv_len),
        (unit, head_dim, width, TILES.keys),
    )
    own_strides = [stride // unit for stride in like.stride()[:3]]
    halved = operands._replace(
        tensors=(q, like, like, out, mask), strides=strides[:3] + own_strides * 2 + strides[9:]
    )
    attend = bind_exact(halved, causal, scale, chip, repairing=False)

    def run(q: Tensor, k: Tensor, v: Tensor, *rest: Tensor | None) -> None:
        halves = q.new_empty((2, *like.shape), dtype=like.dtype).unbind()
        halve(k, v, *halves)
        attend(q, *halves, *rest)

    return run
