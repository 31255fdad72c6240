"""8-bit attention over every block of keys."""

import triton
import triton.language as tl

from ..launch import jit
from ..primitives import clear_tail, segment_span
from .packing_kernels import STATISTICS
from .softmax import NO_PEAK, fold_block, load_queries, store_result


@triton.jit
def _edge(
    bias: tl.tensor,
    keys: tl.tensor,
    end: tl.tensor,
    limits: tl.tensor,  # the last key that each row sees
    MASK: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tl.tensor:
    """The bias of a block that the end of the keys or the diagonal runs through."""
    edge = tl.where(keys < end, 0.0, float("-inf"))
    if MASK:
        edge += tl.load(bias + keys, keys < end, other=0.0)
    if CAUSAL:
        edge = tl.where(keys <= limits, edge, float("-inf"))
    return edge


@jit
def dense_kernel(
    out: tl.tensor,
    bias: tl.tensor,
    q_offsets: tl.tensor,
    k_offsets: tl.tensor,
    statistics: tl.tensor,
    q_rows: tl.tensor,
    q_steps: tl.tensor,
    k_blocks: tl.tensor,
    k_steps: tl.tensor,
    v_blocks: tl.tensor,
    out_batch: tl.int64,
    out_head: tl.int64,
    out_token: tl.int64,
    first_unit: tl.int32,
    kv_heads: tl.int32,
    group: tl.int32,
    q_tokens: tl.int32,
    k_tokens: tl.int32,
    blocks: tl.int32,
    row_blocks: tl.int32,  # of the longest segment
    UNIT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    MASK: tl.constexpr,
    VARLEN: tl.constexpr,
    CAUSAL: tl.constexpr,
    FROM_END: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    HALF_SUMS: tl.constexpr,
) -> None:
    unit = (tl.program_id(1) // group).to(tl.int64)
    batch = (first_unit + unit) // kv_heads
    head = (first_unit + unit) % kv_heads * group + tl.program_id(1) % group
    row_block = tl.program_id(0) % row_blocks
    if CAUSAL:
        row_block = row_blocks - 1 - row_block  # the longest rows start first
    place, q_first, q_len, kv_len = tl.program_id(1) // group * blocks, 0, q_tokens, k_tokens
    out += (batch * out_batch + head * out_head) * UNIT
    part = unit
    if VARLEN:
        segment = tl.program_id(0) // row_blocks
        part = unit * (tl.num_programs(0) // row_blocks) + segment
        q_first, q_len = segment_span(q_offsets, segment, q_tokens)
        k_first, kv_len = segment_span(k_offsets, segment, k_tokens)
        q_len, kv_len = q_len.to(tl.int32), kv_len.to(tl.int32)
        place += k_first.to(tl.int32) // KEYS + segment
        clear_tail(out, out_token * UNIT, q_first + q_len, q_tokens, HEAD_DIM, WIDTH, ROWS)
    if row_block * ROWS < q_len:
        rows = row_block * ROWS + tl.arange(0, ROWS)
        at = tl.program_id(1).to(tl.int64) * q_tokens + q_first + rows
        queries, steps = load_queries(q_rows, q_steps, at, rows < q_len, WIDTH)
        bias += unit * k_tokens
        acc = tl.zeros([ROWS, WIDTH], tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        level = tl.full([ROWS], NO_PEAK, tl.float32)
        last, whole, diagonal = kv_len, kv_len // KEYS, row_block * ROWS
        if FROM_END:
            diagonal += kv_len - q_len
        if CAUSAL:
            last = tl.maximum(tl.minimum(last, diagonal + ROWS), 0)
            whole = tl.minimum(whole, tl.maximum(diagonal, 0) // KEYS)
        lanes, limits = tl.arange(0, KEYS)[None, :], diagonal + tl.arange(0, ROWS)[:, None]
        # fmt: off
        if CAUSAL or VARLEN:
            for block in tl.range(whole, tl.cdiv(last, KEYS), num_stages=1):
                edge = _edge(bias, block * KEYS + lanes, last, limits, MASK, CAUSAL)
                acc, total, level = fold_block(
                    acc, total, level, queries, steps, k_blocks, k_steps, v_blocks, place + block,
                    edge, KEYS, HALF_SUMS)
        else:  # as a loop, the last block would make the long one spill registers
            whole = (kv_len - 1) // KEYS
            acc, total, level = fold_block(
                acc, total, level, queries, steps, k_blocks, k_steps, v_blocks, place + whole,
                _edge(bias, whole * KEYS + lanes, last, limits, MASK, CAUSAL), KEYS, HALF_SUMS)
        for block in range(whole):
            acc, total, level = fold_block(
                acc, total, level, queries, steps, k_blocks, k_steps, v_blocks, place + block,
                tl.load(bias + block * KEYS + lanes) if MASK else None, KEYS, HALF_SUMS)
        # fmt: on
        out_rows = out + (q_first + rows) * out_token * UNIT
        statistics += part * STATISTICS * WIDTH
        store_result(out_rows, rows < q_len, acc, total, statistics, HEAD_DIM)
