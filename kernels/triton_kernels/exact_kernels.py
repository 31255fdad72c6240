"""The flash-style kernels: online softmax in fp32 over blocks of keys, whole or in segments."""

import triton
import triton.language as tl

from . import aligned
from .mask_kernels import HIDDEN, hiding_level, longest_clear_run, next_run
from .primitives import (
    LOG2_E,
    NOT_CAUSAL,
    VERDICTS,
    as_bias,
    clear_tail,
    diagonal_of,
    finite_or_zero,
    halves_of,
    has_non_finite,
    load_tile,
    normalised,
    note_repair,
    product,
    product_with_halves,
    segment_span,
)


@triton.jit
def _product_with_tile(
    a: tl.tensor,
    pointers: tl.tensor,
    acc: tl.tensor,
    in_range: tl.tensor,
    head_dim: tl.tensor,
    EDGE: tl.constexpr,
    TURNED: tl.constexpr,
) -> tl.tensor:
    """acc + a @ the tile of keys or values. Beside an fp32 `a`, a bf16 tile is stored in halves."""
    WIDTH: tl.constexpr = pointers.shape[1]
    in_head = tl.arange(0, WIDTH) < head_dim
    tile = load_tile(pointers, in_range, in_head, EDGE, True)
    if TURNED:
        tile = tl.trans(tile)
    if a.dtype == tile.dtype:
        acc = product(a, tile, acc)
    else:
        low = load_tile(pointers + WIDTH, in_range, in_head, EDGE, True)
        if TURNED:
            low = tl.trans(low)
        acc = product_with_halves(a, tile, low, acc)
    return acc


@triton.jit
def attend_keys(
    acc: tl.tensor,
    total: tl.tensor,
    peak: tl.tensor,
    queries: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    k_token: tl.tensor,
    v_token: tl.tensor,
    limits: tl.tensor,  # the last key that each row sees
    first: tl.tensor,
    last: tl.tensor,
    scale: tl.tensor,
    head_dim: tl.tensor,
    KEYS: tl.constexpr,
    MASK: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Folds keys first to last into the running softmax. Only EDGE blocks check their bounds."""
    ROWS: tl.constexpr = acc.shape[0]
    WIDTH: tl.constexpr = acc.shape[1]
    lanes = tl.arange(0, KEYS)
    channels = tl.arange(0, WIDTH)
    k_offsets = lanes[:, None] * k_token + channels[None, :]
    v_offsets = lanes[:, None] * v_token + channels[None, :]
    for block in range(first // KEYS, tl.cdiv(last, KEYS)):
        start = block * KEYS
        keys = start + lanes
        in_range = keys < last
        far = tl.cast(start, tl.int64)
        k_at, scores = k + far * k_token + k_offsets, tl.zeros([ROWS, KEYS], tl.float32)
        scores = _product_with_tile(queries, k_at, scores, in_range, head_dim, EDGE, True)
        if MASK != 0 or EDGE:
            scores *= scale
            if MASK == 1:
                scores += as_bias(load_tile(mask + keys[None, :], in_range, in_range, False, EDGE))
            if MASK == 2:
                rows = mask[:, None] + keys[None, :]
                scores += as_bias(load_tile(rows, in_range, in_range, False, EDGE))
            if EDGE:
                is_seen = keys[None, :] <= tl.minimum(limits, last - 1)[:, None]
                scores = tl.where(is_seen, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shift = finite_or_zero(new_peak)
            # Subtracting first keeps a bias at the dtype's minimum from overflowing.
            weights = tl.exp2((scores - shift[:, None]) * LOG2_E)
        else:
            new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
            shift = new_peak
            weights = tl.exp2(scores * (scale * LOG2_E) - (shift * LOG2_E)[:, None])
        decay = tl.exp2((peak - shift) * LOG2_E)
        total = total * decay + tl.sum(weights, 1)
        v_at, weights = v + far * v_token + v_offsets, weights.to(queries.dtype)
        acc *= decay[:, None]
        acc = _product_with_tile(weights, v_at, acc, in_range, head_dim, EDGE, False)
        peak = new_peak
    return acc, total, peak


@triton.jit
def _last_rows_first(heads_together: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's block of rows and its head. Late rows see most keys, and one that started
    late would leave the GPU waiting for it, so a run of heads starts with all of theirs."""
    row_blocks, first_head = tl.num_programs(0), tl.program_id(1) // heads_together * heads_together
    heads = tl.minimum(heads_together, tl.num_programs(1) - first_head)
    place = (tl.program_id(1) - first_head) * row_blocks + tl.program_id(0)
    return row_blocks - 1 - place // heads, first_head + place % heads


@triton.jit
def exact_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    mask: tl.tensor,
    side: tl.tensor,  # the mask's survey, the partial results or a check's faults, by mode
    q_batch: aligned.int64,
    q_head: aligned.int64,
    q_token: aligned.int32,
    k_batch: aligned.int64,
    k_head: aligned.int64,
    k_token: aligned.int32,
    v_batch: aligned.int64,
    v_head: aligned.int64,
    v_token: aligned.int32,
    out_batch: aligned.int64,
    out_head: aligned.int64,
    out_token: aligned.int32,
    mask_batch: aligned.int64,
    mask_head: aligned.int64,
    mask_token: aligned.int32,
    survey_batch: tl.int64,
    survey_head: tl.int64,
    survey_row: tl.int64,
    group: tl.int32,
    q_len: tl.int32,
    kv_len: tl.int32,
    keys_per_split: tl.int32,
    heads_together: tl.int32,
    surveyed: tl.int32,  # blocks of keys
    causal: tl.int32,
    scale: tl.float32,
    head_dim: aligned.int32,
    MASK: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    MODE: tl.constexpr,  # "bulk", "decode" or "repair"
) -> None:
    """Computes attention for one block of rows."""
    pack = group if MODE == "decode" else 1  # query heads that share a tile, and a read of keys
    row_blocks = tl.cdiv(q_len * pack, ROWS)
    slot, head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if MODE == "bulk":
        if (causal != NOT_CAUSAL) | (MASK == 2):  # most masks with blocks to skip are causal
            slot, head = _last_rows_first(heads_together)
    split, row_block = slot // row_blocks, slot % row_blocks
    kv_head = head * pack // group
    rows = row_block * ROWS + tl.arange(0, ROWS)
    heads = head * pack + rows % pack
    positions = tl.minimum(rows // pack, q_len - 1).to(tl.int64)
    channels = tl.arange(0, WIDTH)
    inside = (rows < q_len * pack)[:, None] & (channels < head_dim)[None, :]
    out_rows = out + (batch * out_batch + heads * out_head + positions * out_token)

    needed = True
    if MODE == "repair":
        spoilt = has_non_finite(tl.load(out_rows[:, None] + channels[None, :], inside, other=0.0))
        needed = spoilt | (tl.load(side + VERDICTS + batch * tl.num_programs(1) + head) != 0)
    if needed:
        q_rows = q + (batch * q_batch + heads * q_head + positions * q_token)
        queries = tl.load(q_rows[:, None] + channels[None, :], inside, other=0.0)
        k_start = k + (batch * k_batch + kv_head * k_head)
        v_start = v + (batch * v_batch + kv_head * v_head)
        if MASK == 2:
            bias = mask + (batch * mask_batch + heads * mask_head + positions * mask_token)
        else:
            bias = mask + (batch * mask_batch + head * mask_head)
        acc = tl.zeros([ROWS, WIDTH], tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        peak = tl.full([ROWS], float("-inf"), tl.float32)

        first, diagonal = split * keys_per_split, diagonal_of(causal, q_len, kv_len)
        last = tl.minimum(first + keys_per_split, kv_len)
        last = tl.minimum(last, diagonal + (row_block * ROWS + ROWS - 1) // pack + 1)
        whole = tl.minimum(last, diagonal + row_block * ROWS // pack) // KEYS * KEYS
        limits = diagonal + rows // pack

        # fmt: off
        if MODE == "bulk" and MASK != 0:
            survey = side + batch * survey_batch + head * survey_head
            survey += row_block * survey_row
            level = hiding_level(survey, surveyed)
            # Two attention loops inside one while would make ptxas serialise the matrix units.
            clear_from, clear_to = longest_clear_run(survey, surveyed, level)
            acc, total, peak = attend_keys(
                acc, total, peak, queries, k_start, v_start, bias, k_token, v_token, limits,
                clear_from * KEYS, clear_to * KEYS, scale, head_dim, KEYS, 0, False)
            while first < whole:
                kind, end = next_run(survey, first // KEYS, surveyed, level)
                end = tl.minimum(end * KEYS, whole)
                done = (kind == HIDDEN) | (first >= clear_from * KEYS) & (first < clear_to * KEYS)
                acc, total, peak = attend_keys(
                    acc, total, peak, queries, k_start, v_start, bias, k_token, v_token, limits,
                    first, tl.where(done, first, end), scale, head_dim, KEYS, MASK, False)
                first = end
        else:
            acc, total, peak = attend_keys(
                acc, total, peak, queries, k_start, v_start, bias, k_token, v_token, limits,
                first, whole, scale, head_dim, KEYS, MASK, False)
        acc, total, peak = attend_keys(
            acc, total, peak, queries, k_start, v_start, bias, k_token, v_token, limits,
            whole, last, scale, head_dim, KEYS, MASK, True)
        # fmt: on

        is_split = False
        if MODE == "decode":
            splits = tl.num_programs(0) // row_blocks
            is_split = splits > 1
            if is_split:
                row_index = (batch * tl.num_programs(1) * pack + heads) * q_len + positions
                partial = side + (row_index * splits + split) * (WIDTH + 4)
                tl.store(partial[:, None] + channels[None, :], acc, inside)
                tl.store(partial + WIDTH, total, rows < q_len * pack)
                tl.store(partial + WIDTH + 1, peak, rows < q_len * pack)
        if not is_split:
            result = normalised(acc, total).to(out.dtype.element_ty)
            tl.store(out_rows[:, None] + channels[None, :], result, inside)
            if MODE == "repair":
                note_repair(side, spoilt, result)


@triton.jit
def merge_kernel(
    out: tl.tensor,
    partials: tl.tensor,
    out_batch: aligned.int64,
    out_head: aligned.int64,
    out_token: aligned.int64,
    splits: tl.int32,
    head_dim: aligned.int32,
    WIDTH: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    """Merges one row's results from the splits of the keys."""
    position, head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row_index = (batch * tl.num_programs(1) + head) * tl.num_programs(0) + position
    index = tl.arange(0, MOST_SPLITS)
    channels = tl.arange(0, WIDTH)
    partial = partials + (row_index * splits + index) * (WIDTH + 4)
    peaks = tl.load(partial + WIDTH + 1, index < splits, other=float("-inf"))
    shares = tl.exp2((peaks - finite_or_zero(tl.max(peaks, 0))) * LOG2_E)
    total = tl.sum(tl.load(partial + WIDTH, index < splits, other=0.0) * shares, 0)
    parts = load_tile(
        partial[:, None] + channels[None, :], index < splits, channels < head_dim, True, True
    )
    result = tl.sum(parts * shares[:, None], 0) / tl.where(total == 0.0, 1.0, total)
    out += batch * out_batch + head * out_head + position * out_token
    tl.store(out + channels, result.to(out.dtype.element_ty), channels < head_dim)


@triton.jit
def varlen_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    q_offsets: tl.tensor,
    k_offsets: tl.tensor,
    faults: tl.tensor,
    q_head: aligned.int64,
    q_token: aligned.int32,
    k_head: aligned.int64,
    k_token: aligned.int32,
    v_head: aligned.int64,
    v_token: aligned.int32,
    out_head: aligned.int64,
    out_token: aligned.int32,
    group: tl.int32,
    q_tokens: tl.int32,
    k_tokens: tl.int32,
    row_blocks: tl.int32,  # of the longest segment
    causal: tl.int32,
    scale: tl.float32,
    head_dim: aligned.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    REPAIR: tl.constexpr,
) -> None:
    """Computes attention for one block of rows of one segment."""
    segment, row_block = tl.program_id(0) // row_blocks, tl.program_id(0) % row_blocks
    head = tl.program_id(1)
    q_first, q_len = segment_span(q_offsets, segment, q_tokens)
    k_first, kv_len = segment_span(k_offsets, segment, k_tokens)
    rows = row_block * ROWS + tl.arange(0, ROWS)
    channels = tl.arange(0, WIDTH)
    in_head = (channels < head_dim)[None, :]
    inside = (rows < q_len)[:, None] & in_head
    out += head * out_head
    out_tile = out + ((q_first + rows) * out_token)[:, None] + channels[None, :]

    needed = row_block * ROWS < q_len
    if REPAIR:
        spoilt = has_non_finite(tl.load(out_tile, inside, other=0.0))
        unit = head * (tl.num_programs(0) // row_blocks) + segment
        needed &= spoilt | (tl.load(faults + VERDICTS + unit) != 0)
    if needed:
        q_rows = q + (head * q_head + (q_first + rows) * q_token)
        queries = tl.load(q_rows[:, None] + channels[None, :], inside, other=0.0)
        k_start = k + (head // group * k_head + k_first * k_token)
        v_start = v + (head // group * v_head + k_first * v_token)
        acc = tl.zeros([ROWS, WIDTH], tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        peak = tl.full([ROWS], float("-inf"), tl.float32)
        diagonal = diagonal_of(causal, q_len, kv_len) + row_block * ROWS
        last = tl.maximum(tl.minimum(kv_len, diagonal + ROWS), 0)
        whole = tl.maximum(tl.minimum(kv_len, diagonal), 0) // KEYS * KEYS
        limits = diagonal + tl.arange(0, ROWS)
        # fmt: off
        acc, total, peak = attend_keys(
            acc, total, peak, queries, k_start, v_start, q, k_token, v_token, limits, 0, whole,
            scale, head_dim, KEYS, 0, False)
        acc, total, peak = attend_keys(
            acc, total, peak, queries, k_start, v_start, q, k_token, v_token, limits, whole, last,
            scale, head_dim, KEYS, 0, True)
        # fmt: on
        result = normalised(acc, total).to(out.dtype.element_ty)
        tl.store(out_tile, result, inside)
        if REPAIR:
            note_repair(faults, spoilt, result)

    clear_tail(out, out_token, q_first + q_len, q_tokens, head_dim, WIDTH, ROWS)


@triton.jit
def _halve(rows: tl.tensor, target: tl.tensor, wanted: tl.tensor, head_dim: tl.tensor) -> None:
    WIDTH: tl.constexpr = target.shape[1]
    channels = tl.arange(0, WIDTH)
    tile = load_tile(rows[:, None] + channels[None, :], wanted, channels < head_dim, True, True)
    high, low = halves_of(tile)
    tl.store(target, high, wanted[:, None])
    tl.store(target + WIDTH, low, wanted[:, None])


@triton.jit
def halve_kernel(
    k: tl.tensor,
    v: tl.tensor,
    k_halves: tl.tensor,  # (batch, heads, keys, high and low, WIDTH)
    v_halves: tl.tensor,
    k_batch: aligned.int64,
    k_head: aligned.int64,
    k_token: aligned.int64,
    v_batch: aligned.int64,
    v_head: aligned.int64,
    v_token: aligned.int64,
    kv_len: tl.int32,
    head_dim: aligned.int32,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Splits a block of fp32 keys and values into their bf16 halves."""
    head, batch = tl.program_id(1), tl.program_id(2)
    keys = tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    slots = (batch * tl.num_programs(1) + head) * kv_len + keys
    at = slots[:, None] * (2 * WIDTH) + tl.arange(0, WIDTH)[None, :]
    wanted = keys < kv_len
    k_rows = k + (batch * k_batch + head * k_head + keys * k_token)
    v_rows = v + (batch * v_batch + head * v_head + keys * v_token)
    _halve(k_rows, k_halves + at, wanted, head_dim)
    _halve(v_rows, v_halves + at, wanted, head_dim)
