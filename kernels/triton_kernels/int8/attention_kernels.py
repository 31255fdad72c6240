"""The dense 8-bit kernel, and its running softmax, which the sparse kernel shares."""

import triton
import triton.language as tl

from .. import aligned
from ..primitives import clear_tail, diagonal_of, segment_span
from .packing_kernels import STATISTICS, V_MEAN, V_STEP, grid_of, in_operand_order, to_int8

NO_PEAK = tl.constexpr(-1e30)  # finite, so that a row with no key yet gives no NaN


@triton.jit
def products(
    queries: tl.tensor, k_blocks: tl.tensor, block: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    WIDTH: tl.constexpr = queries.shape[1]
    keys = tl.load(k_blocks + tl.cast(block, tl.int64) * (KEYS * WIDTH) + grid_of(KEYS, WIDTH))
    return tl.dot(queries, tl.trans(keys))


@triton.jit
def rough_log2(x: tl.tensor, plus: tl.tensor) -> tl.tensor:
    """Reads the logarithm off a float's bits, up to 0.09 too low, and adds to it."""
    return x.to(tl.int32, bitcast=True).to(tl.float32) * (1 / 8388608) + (plus - 127.0)


@triton.jit
def fold_scores(
    acc: tl.tensor,
    total: tl.tensor,
    level: tl.tensor,  # the score whose weight is the unit of both sums
    scores: tl.tensor,
    factor: tl.tensor,  # of each row, to powers of two
    top: tl.tensor,  # each row's highest score, times its factor
    v_blocks: tl.tensor,
    block: tl.tensor,
    HALF_SUMS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Adds a block's scores to the running softmax. Returns its new state, and the weights."""
    KEYS: tl.constexpr = scores.shape[1]
    WIDTH: tl.constexpr = acc.shape[1]
    least = level
    if v_blocks.dtype.element_ty == tl.int8:
        # Seven bits are too few to share with a higher peak. So the sums take each block's own
        # peak as their unit, unless that is too small to count.
        least += rough_log2(total, 0.0) - 50.0
    new_level = tl.maximum(least, top)
    decay = tl.exp2(level - new_level)
    acc_decay = tl.broadcast_to(decay[:, None], acc.shape)
    at = v_blocks + tl.cast(block, tl.int64) * (KEYS * WIDTH) + grid_of(WIDTH, KEYS)
    values = tl.trans(tl.load(at))
    if values.dtype == tl.int8:
        weights = tl.exp2(scores * factor[:, None] - (new_level - 6.98)[:, None])  # up to 127
        total = total * decay + tl.sum(weights, 1)
        part = tl.dot(to_int8(in_operand_order(weights)), values)
        acc = tl.fma(acc, acc_decay, part.to(tl.float32))
    elif values.dtype == tl.float16:
        weights = tl.exp2(scores * factor[:, None] - new_level[:, None])
        total = total * decay + tl.sum(weights, 1)
        if HALF_SUMS:
            part = tl.dot(weights.to(tl.float16), values, out_dtype=tl.float16)
            acc = tl.fma(acc, acc_decay, part.to(tl.float32))
        else:
            acc = tl.dot(weights.to(tl.float16), values, acc * acc_decay)
    else:
        weights = tl.exp2(scores * factor[:, None] - (new_level - 8.8)[:, None])  # up to 448
        total = total * decay + tl.sum(weights, 1)
        # FP8 tensor cores sum in about 14 bits, and would drop small terms from a long sum.
        # The compiler folds a + into them, but not an fma.
        acc = tl.fma(acc, acc_decay, tl.dot(in_operand_order(weights).to(values.dtype), values))
    return acc, total, new_level, weights


@triton.jit
def fold_block(
    acc: tl.tensor,
    total: tl.tensor,
    level: tl.tensor,
    queries: tl.tensor,
    q_steps: tl.tensor,
    k_blocks: tl.tensor,
    k_steps: tl.tensor,
    v_blocks: tl.tensor,
    block: tl.tensor,
    bias: tl.tensor,  # in powers of two, or None
    KEYS: tl.constexpr,
    HALF_SUMS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Scores one packed block of keys, and adds it to the running softmax."""
    factor = q_steps * tl.load(k_steps + block)
    whole = products(queries, k_blocks, block, KEYS)
    if bias is None:
        scores, top = whole.to(tl.float32), tl.max(whole, 1).to(tl.float32) * factor
    else:
        scores = whole.to(tl.float32) * factor[:, None] + bias
        top = tl.maximum(tl.max(scores, 1), NO_PEAK)
        factor = tl.full(factor.shape, 1.0, tl.float32)
    acc, total, level, _ = fold_scores(
        acc, total, level, scores, factor, top, v_blocks, block, HALF_SUMS
    )
    return acc, total, level


@triton.jit
def store_result(
    rows: tl.tensor,
    wanted: tl.tensor,
    acc: tl.tensor,
    total: tl.tensor,
    statistics: tl.tensor,
    is_bfloat: tl.tensor,  # not a constant, which would double the largest kernels
    head_dim: tl.tensor,
) -> None:
    """Stores the rows in V's own scale. Fully masked rows give zeros, as in SDPA."""
    WIDTH: tl.constexpr = acc.shape[1]
    channels = tl.arange(0, WIDTH)[None, :]
    result = acc * (1.0 / tl.where(total == 0.0, 1.0, total))[:, None]
    result *= tl.load(statistics + V_STEP * WIDTH + channels)
    result += tl.load(statistics + V_MEAN * WIDTH + channels)
    result = tl.where(total[:, None] == 0.0, 0.0, result)
    # Rounding may carry fp16's largest value over the edge.
    half = tl.clamp(result, -65504.0, 65504.0, tl.PropagateNan.ALL).to(tl.float16)
    brain = result.to(tl.bfloat16).to(tl.int16, bitcast=True)
    bits = tl.where(is_bfloat != 0, brain, half.to(tl.int16, bitcast=True))
    tl.store(rows[:, None] + channels, bits, wanted[:, None] & (channels < head_dim))


@triton.jit
def _edge(
    bias: tl.tensor,
    keys: tl.tensor,
    end: tl.tensor,
    limits: tl.tensor,  # the last key that each row sees
    MASK: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tl.tensor:
    """Returns the bias of a block that the end of the keys or the diagonal runs through."""
    edge = tl.where(keys < end, 0.0, float("-inf"))
    if MASK:
        edge += tl.load(bias + keys, keys < end, other=0.0)
    if CAUSAL:
        edge = tl.where(keys <= limits, edge, float("-inf"))
    return edge


@triton.jit
def dense_kernel(
    out: tl.tensor,  # as int16
    bias: tl.tensor,
    q_offsets: tl.tensor,
    k_offsets: tl.tensor,
    statistics: tl.tensor,
    q_rows: tl.tensor,
    q_steps: tl.tensor,
    k_blocks: tl.tensor,
    k_steps: tl.tensor,
    v_blocks: tl.tensor,
    out_batch: aligned.int64,
    out_head: aligned.int64,
    out_token: aligned.int64,
    first_unit: tl.int32,
    kv_heads: tl.int32,
    group: tl.int32,
    q_tokens: tl.int32,
    k_tokens: tl.int32,
    blocks: tl.int32,
    row_blocks: tl.int32,  # of the longest segment
    causal: tl.int32,
    is_bfloat: tl.int32,
    head_dim: aligned.int32,
    WIDTH: tl.constexpr,
    MASK: tl.constexpr,
    VARLEN: tl.constexpr,
    EDGES: tl.constexpr,  # it is causal or in segments, so any number of blocks may be cut
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    HALF_SUMS: tl.constexpr,
) -> None:
    """Attends from one tile of queries over every block of keys that it sees."""
    unit = (tl.program_id(1) // group).to(tl.int64)
    batch = (first_unit + unit) // kv_heads
    head = (first_unit + unit) % kv_heads * group + tl.program_id(1) % group
    row_block = tl.program_id(0) % row_blocks
    if EDGES:
        row_block = row_blocks - 1 - row_block  # the longest rows start first
    place, q_first, q_len, kv_len = tl.program_id(1) // group * blocks, 0, q_tokens, k_tokens
    out += batch * out_batch + head * out_head
    part = unit
    if VARLEN:
        segment = tl.program_id(0) // row_blocks
        part = unit * (tl.num_programs(0) // row_blocks) + segment
        q_first, q_len = segment_span(q_offsets, segment, q_tokens)
        k_first, kv_len = segment_span(k_offsets, segment, k_tokens)
        q_len, kv_len = q_len.to(tl.int32), kv_len.to(tl.int32)
        place += k_first.to(tl.int32) // KEYS + segment
        clear_tail(out, out_token, q_first + q_len, q_tokens, head_dim, WIDTH, ROWS)
    if row_block * ROWS < q_len:
        rows = row_block * ROWS + tl.arange(0, ROWS)
        at = tl.program_id(1).to(tl.int64) * q_tokens + q_first + rows
        channels, inside = tl.arange(0, WIDTH)[None, :], rows < q_len
        queries = tl.load(q_rows + at[:, None] * WIDTH + channels, inside[:, None], other=0)
        steps = tl.load(q_steps + at, inside, other=0.0)
        bias += unit * k_tokens
        acc = tl.zeros([ROWS, WIDTH], tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        level = tl.full([ROWS], NO_PEAK, tl.float32)
        diagonal = diagonal_of(causal, q_len, kv_len) + row_block * ROWS
        last = tl.maximum(tl.minimum(kv_len, diagonal + ROWS), 0)
        whole = tl.maximum(tl.minimum(kv_len, diagonal), 0) // KEYS
        lanes, limits = tl.arange(0, KEYS)[None, :], diagonal + tl.arange(0, ROWS)[:, None]
        # fmt: off
        if EDGES:
            for block in tl.range(whole, tl.cdiv(last, KEYS), num_stages=1):
                edge = _edge(bias, block * KEYS + lanes, last, limits, MASK, EDGES)
                acc, total, level = fold_block(
                    acc, total, level, queries, steps, k_blocks, k_steps, v_blocks, place + block,
                    edge, KEYS, HALF_SUMS)
        else:  # as a loop, the last block would make the long one spill registers
            whole = (kv_len - 1) // KEYS
            acc, total, level = fold_block(
                acc, total, level, queries, steps, k_blocks, k_steps, v_blocks, place + whole,
                _edge(bias, whole * KEYS + lanes, last, limits, MASK, EDGES), KEYS, HALF_SUMS)
        for block in range(whole):
            acc, total, level = fold_block(
                acc, total, level, queries, steps, k_blocks, k_steps, v_blocks, place + block,
                tl.load(bias + block * KEYS + lanes) if MASK else None, KEYS, HALF_SUMS)
        # fmt: on
        out_rows = out + (q_first + rows) * out_token
        statistics += part * STATISTICS * WIDTH
        store_result(out_rows, inside, acc, total, statistics, is_bfloat, head_dim)
