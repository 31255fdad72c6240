"""Each block of queries ranks the blocks of keys, computes the best, and pools the rest.

The blocks' means are packed like any keys, so one softmax takes both. The first blocks of each
side are pinned: every query computes those keys, and those queries compute every key.
The last block of keys, which may be ragged, is always computed too.
"""

import triton.language as tl

from ..int8.attention_kernels import NO_PEAK, fold_block, load_queries, products, store_result
from ..int8.packing_kernels import STATISTICS, grid_of
from ..launch import jit

# Means in a tile. With more, their bias would make the long loop spill registers.
POOL = tl.constexpr(64)


@jit
def rank_kernel(
    q_rows: tl.tensor,
    q_steps: tl.tensor,
    pooled_keys: tl.tensor,
    pooled_steps: tl.tensor,
    spreads: tl.tensor,
    table: tl.tensor,  # (heads, blocks of queries, blocks of keys rounded up to POOL)
    group: tl.int32,
    q_len: tl.int32,
    kv_len: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """What pooling a block would cost: its share of each row's softmax, times its spread."""
    slot = tl.program_id(1).to(tl.int64)
    unit = slot // group
    blocks = tl.cdiv(kv_len, KEYS)
    whole = blocks - 1
    pools = tl.cdiv(blocks, POOL)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    queries, steps = load_queries(q_rows, q_steps, slot * q_len + rows, rows < q_len, WIDTH)
    pooled_keys += unit * pools * POOL * WIDTH
    pooled_steps += unit * pools
    total = tl.zeros([ROWS], tl.float32)
    peak = tl.full([ROWS], NO_PEAK, tl.float32)
    for pool in range(pools):
        factor = steps * tl.load(pooled_steps + pool)
        scores = products(queries, pooled_keys, pool, POOL).to(tl.float32) * factor[:, None]
        scores = tl.where(tl.arange(0, POOL)[None, :] + pool * POOL < whole, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        total = total * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(scores - new_peak[:, None]), 1)
        peak = new_peak
    level = tl.where(rows < q_len, peak + tl.log2(total), float("inf"))
    table += (slot * tl.num_programs(0) + tl.program_id(0)) * pools * POOL
    for pool in range(pools):
        # With the keys as rows, the sum over queries stays within each warp.
        keys = tl.load(pooled_keys + pool * POOL * WIDTH + grid_of(POOL, WIDTH))
        turned = tl.dot(keys, tl.trans(queries)).to(tl.float32) * tl.load(pooled_steps + pool)
        shares = tl.sum(tl.exp2(turned * steps[None, :] - level[None, :]), 1)
        index = tl.arange(0, POOL) + pool * POOL
        spread = tl.load(spreads + unit * blocks + index, index < whole, other=0.0)
        tl.store(table + index, shares * spread)


@jit
def choose_kernel(
    table: tl.tensor,
    chosen: tl.tensor,
    columns: tl.int32,
    whole: tl.int32,
    kept: tl.int32,
    pinned_rows: tl.int32,
    pinned_blocks: tl.int32,
    MOST: tl.constexpr,
    LOG2_KEYS: tl.constexpr,
) -> None:
    """Lists each row's best blocks in order, and turns its costs into the pooled terms' bias."""
    row = (tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * columns
    if tl.program_id(0) < pinned_rows:
        kept = whole
    index = tl.arange(0, MOST)
    cost = tl.load(table + row + index, index < whole, other=0.0).to(tl.int32, bitcast=True)
    cost = tl.where(index < pinned_blocks, 0x7FFFFFFF, cost & 0x7FFFFFFF)
    cost = tl.where(index < whole, cost & -MOST | index, -1)  # no two are equal
    lowest = 0
    for place in range(31):
        higher = lowest | (0x40000000 >> place)
        lowest = tl.where(tl.sum((cost >= higher).to(tl.int32)) >= kept, higher, lowest)
    is_kept = cost >= lowest
    tl.store(chosen + row + tl.cumsum(is_kept.to(tl.int32), 0) - 1, index, is_kept)
    bias = tl.where(is_kept | (index >= whole), float("-inf"), LOG2_KEYS)
    tl.store(table + row + index, bias, index < columns)


@jit
def sparse_kernel(
    out: tl.tensor,
    order: tl.tensor,
    table: tl.tensor,
    chosen: tl.tensor,
    statistics: tl.tensor,
    q_rows: tl.tensor,
    q_steps: tl.tensor,
    k_blocks: tl.tensor,
    k_steps: tl.tensor,
    v_blocks: tl.tensor,
    pooled_keys: tl.tensor,
    pooled_steps: tl.tensor,
    pooled_values: tl.tensor,
    out_batch: tl.int64,
    out_head: tl.int64,
    out_token: tl.int64,
    first_unit: tl.int32,
    kv_heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    kv_len: tl.int32,
    kept: tl.int32,
    pinned_rows: tl.int32,
    UNIT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    HALF_SUMS: tl.constexpr,
) -> None:
    row_blocks, blocks = tl.cdiv(q_len, ROWS), tl.cdiv(kv_len, KEYS)
    whole, pools = blocks - 1, tl.cdiv(blocks, POOL)
    # The pinned rows of all heads start first, since they take longest.
    later = tl.program_id(0) - tl.num_programs(0) // row_blocks * pinned_rows
    if later < 0:
        slot, row_block = tl.program_id(0) // pinned_rows, tl.program_id(0) % pinned_rows
        kept = whole
    else:
        others = row_blocks - pinned_rows
        slot, row_block = later // others, pinned_rows + later % others
    unit, head = (slot // group).to(tl.int64), first_unit * group + slot.to(tl.int64)
    batch, head_of_batch = head // (kv_heads * group), head % (kv_heads * group)
    rows = row_block * ROWS + tl.arange(0, ROWS)
    at = slot.to(tl.int64) * q_len + rows
    queries, steps = load_queries(q_rows, q_steps, at, rows < q_len, WIDTH)
    row = (slot.to(tl.int64) * row_blocks + row_block) * pools * POOL
    first = slot // group * blocks
    acc = tl.zeros([ROWS, WIDTH], tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    level = tl.full([ROWS], NO_PEAK, tl.float32)
    edge = tl.where(whole * KEYS + tl.arange(0, KEYS)[None, :] < kv_len, 0.0, float("-inf"))
    # fmt: off
    acc, total, level = fold_block(
        acc, total, level, queries, steps, k_blocks, k_steps, v_blocks, first + whole, edge, KEYS,
        HALF_SUMS)
    for pool in tl.range(pools, num_stages=2):
        bias = tl.load(table + row + pool * POOL + tl.arange(0, POOL)[None, :])
        acc, total, level = fold_block(
            acc, total, level, queries, steps, pooled_keys, pooled_steps, pooled_values,
            slot // group * pools + pool, bias, POOL, HALF_SUMS)
    for place in range(kept):
        acc, total, level = fold_block(
            acc, total, level, queries, steps, k_blocks, k_steps, v_blocks,
            first + tl.load(chosen + row + place), None, KEYS, HALF_SUMS)
    # fmt: on
    tokens = tl.load(order + head * q_len + rows, rows < q_len, other=0)
    out_rows = out + (batch * out_batch + head_of_batch * out_head + tokens * out_token) * UNIT
    statistics += unit * STATISTICS * WIDTH
    store_result(out_rows, rows < q_len, acc, total, statistics, HEAD_DIM)
