"""Sizes and launches the exact kernels: dense, variable-length, fp32 and wide-headed."""

import torch
from torch import Tensor

from ..segments import Segments
from .launch import Launch, Tiles, bind, ceil_div
from .operands import DENSE_MASK, KEY_MASK, Operands, causal_code
from .tiles import Chip, exact_tiles, wide_tiles, width_for, with_tiles_that_fit

DECODE_ROWS = 64  # up to this many rows for each key head are packed into shared tiles
MOST_SPLITS = 32
FEWEST_KEYS_PER_SPLIT = 256
SURVEY_FROM = 512  # with fewer queries or keys, the survey's launch costs more than it saves
CACHED_BYTES = 4 * 2**20  # of keys and values in use at once: an RTX 3070's L2 cache
SHORT_SEGMENT = 2048  # up to here, a program spends much of its time starting and ending
FEWEST_HALVED_ROWS = 1024  # for each key head; fewer do not repay the extra pass
MOST_HALVED_BYTES = 128 * 2**20  # larger calls save the memory
WEIGHT_BYTES = 288 * 2**20
SPAN_BYTES = 32 * 2**10  # of one row's weights; longer rows are summed span by span
HALVING = Tiles(0, keys=32, warps=4, stages=1)
SMALL = Tiles(0, 0, warps=4, stages=1)


def _launches(
    kernel: Launch, side_size: int, survey: Launch | None, merge: Launch | None
) -> Launch:
    """Made here so that the cached launch holds no tensor."""

    def run(
        q: Tensor, k: Tensor, v: Tensor, out: Tensor, mask: Tensor, faults: Tensor | None
    ) -> None:
        side = q.new_empty(side_size, dtype=torch.float32) if side_size else faults
        if survey:
            survey(mask, side)
        kernel(q, k, v, out, mask, q if side is None else side)
        if merge:
            merge(out, side)

    return run


def _bind_survey(operands: Operands, tiles: Tiles) -> tuple[Launch, int, tuple[int, ...]]:
    """Binds the survey, which writes three figures a block, and gives their count and strides."""
    mask = operands.tensors[4]
    batch, heads, rows, keys = mask.shape
    row_blocks, key_blocks = ceil_div(rows, tiles.rows), keys // tiles.keys
    entries = batch * heads * row_blocks * key_blocks
    launch = bind(
        "mask_survey_kernel",
        (entries, 1, 1),
        SMALL,
        (mask, torch.float32),
        (*operands.strides[12:], heads, rows, row_blocks, key_blocks),
        (tiles.rows if operands.mask_kind == DENSE_MASK else 1, tiles.keys),
    )
    by_row = key_blocks * 3
    by_head = by_row * row_blocks
    sizes = zip((batch, heads, row_blocks), (by_head * heads, by_head, by_row), strict=True)
    return launch, entries * 3, tuple(stride if size > 1 else 0 for size, stride in sizes)


def bind_exact(
    operands: Operands, causal: int, scale: float, chip: Chip, repairing: bool, pick: int = 0
) -> Launch:
    """Binds the dense kernel. A repair computes only failed heads and tiles that are not finite."""
    q, k, _, out, mask = operands.tensors
    batch, heads, q_len, head_dim = q.shape
    _, kv_heads, kv_len, _ = k.shape
    group = heads // kv_heads
    width = width_for(head_dim)
    decoding = q_len * group <= DECODE_ROWS and not repairing
    pack = group if decoding else 1
    mode = "repair" if repairing else "decode" if decoding else "bulk"
    # A mask of keys alone is worth its own cubins only in bulk. Elsewhere its rows have no stride.
    mask_kind = operands.mask_kind if mode == "bulk" else operands.mask_kind and DENSE_MASK

    head_bytes = 2 * kv_len * k.shape[3] * k.element_size()
    heads_together = max(1, CACHED_BYTES // head_bytes) * group // pack

    def bound_with(tiles: Tiles) -> Launch:
        row_blocks = ceil_div(q_len * pack, tiles.rows)
        side_size, survey, merge = 0, None, None
        survey_strides: tuple[int, ...] = (0, 0, 0)
        keys_per_split, splits = kv_len, 1
        wanted = min(MOST_SPLITS, 2 * chip.processors // (row_blocks * heads // pack * batch))
        if decoding and not causal and wanted > 1 and kv_len > FEWEST_KEYS_PER_SPLIT:
            keys_per_split = (
                ceil_div(kv_len, wanted * FEWEST_KEYS_PER_SPLIT) * FEWEST_KEYS_PER_SPLIT
            )
            splits = ceil_div(kv_len, keys_per_split)
            side_size = batch * heads * q_len * splits * (width + 4)
            numbers, constants = (*operands.strides[9:12], splits, head_dim), (width, MOST_SPLITS)
            merge = bind(
                "merge_kernel",
                (q_len, heads, batch),
                SMALL,
                (out, torch.float32),
                numbers,
                constants,
            )
        elif mask_kind and mode == "bulk" and min(q_len, kv_len) >= SURVEY_FROM:
            survey, side_size, survey_strides = _bind_survey(operands, tiles)
        kernel = bind(
            "exact_kernel",
            (row_blocks * splits, heads // pack, batch),
            tiles,
            (*operands.tensors, torch.int32 if repairing else torch.float32),
            (*operands.strides, *survey_strides, group, q_len, kv_len, keys_per_split)
            + (heads_together, kv_len // tiles.keys if survey else 0, causal, scale, head_dim),
            (mask_kind, width, tiles.rows, tiles.keys, mode),
        )
        return _launches(kernel, side_size, survey, merge)

    purpose = "masked" if mask_kind and mode == "bulk" else mode
    if purpose == "bulk" and k.dtype != q.dtype:
        purpose = "halved"
    mask_bytes = mask.element_size() if mask_kind > KEY_MASK else 0
    return with_tiles_that_fit(
        bound_with, exact_tiles(chip, purpose, width, q.element_size(), mask_bytes, pick)
    )


def bind_varlen(
    operands: Operands, segments: Segments, scale: float, chip: Chip, repairing: bool
) -> Launch:
    """Binds the kernel for segments. It takes Q, K, V, the output, both offsets and the faults."""
    q, k, v, out, _ = operands.tensors
    _, heads, q_tokens, head_dim = q.shape
    width = width_for(head_dim)
    strides = [stride for axis, stride in enumerate(operands.strides[:12]) if axis % 3]

    def bound_with(tiles: Tiles) -> Launch:
        row_blocks = ceil_div(segments.q.longest, tiles.rows)
        return bind(
            "varlen_kernel",
            (row_blocks * segments.count, heads, 1),
            tiles,
            (q, k, v, out, torch.int32, torch.int32, torch.int32),
            (*strides, heads // k.shape[1], q_tokens, k.shape[2], row_blocks)
            + (causal_code(segments), scale, head_dim),
            (width, tiles.rows, tiles.keys, repairing),
        )

    is_short = segments.k.longest <= SHORT_SEGMENT
    purpose = "repair" if repairing else "short" if is_short else "bulk"
    return with_tiles_that_fit(bound_with, exact_tiles(chip, purpose, width, q.element_size(), 0))


def halving_pays(q: Tensor, k: Tensor) -> bool:
    """Says whether to split fp32 keys and values into bf16 halves once, ahead of the kernel."""
    if q.dtype != torch.float32 or q.shape[1] // k.shape[1] * q.shape[2] < FEWEST_HALVED_ROWS:
        return False
    return 2 * k.shape[:3].numel() * width_for(k.shape[3]) * k.element_size() <= MOST_HALVED_BYTES


def bind_halved(operands: Operands, causal: int, scale: float, chip: Chip) -> Launch:
    """Binds that split, and the dense kernel on its halves."""
    q, k, v, out, mask = operands.tensors
    batch, kv_heads, kv_len, head_dim = k.shape
    width, strides = width_for(head_dim), operands.strides
    like = torch.empty(batch, kv_heads, kv_len, 2 * width, dtype=torch.bfloat16, device="meta")
    halve = bind(
        "halve_kernel",
        (ceil_div(kv_len, HALVING.keys), kv_heads, batch),
        HALVING,
        (k, v, like.dtype, like.dtype),
        (*strides[3:9], kv_len, head_dim),
        (width, HALVING.keys),
    )
    own_strides = list(like.stride()[:3])
    halved = operands._replace(
        tensors=(q, like, like, out, mask), strides=strides[:3] + own_strides * 2 + strides[9:]
    )
    attend = bind_exact(halved, causal, scale, chip, repairing=False)

    def run(q: Tensor, k: Tensor, v: Tensor, *rest: Tensor | None) -> None:
        halves = q.new_empty((2, *like.shape), dtype=like.dtype).unbind()
        halve(k, v, *halves)
        attend(q, *halves, *rest)

    return run


def _in_chunks(chunks: list[tuple[Launch, Launch]], sizes: tuple[int, int, int]) -> Launch:
    def run(q: Tensor, k: Tensor, v: Tensor, out: Tensor, mask: Tensor, _flags: None) -> None:
        weights = q.new_empty(sizes[0])
        summaries, carry = (q.new_empty(size, dtype=torch.float32) for size in sizes[1:])
        for weigh, add_values in chunks:
            weigh(q, k, mask, weights, summaries)
            add_values(v, out, weights, summaries, carry)

    return run


def bind_wide(operands: Operands, causal: bool, scale: float, chip: Chip) -> Launch:
    """Binds the two kernels for wide heads, over chunks that bound the scratch memory."""
    q, k, v, out, mask = operands.tensors
    batch, heads, q_len, head_dim = q.shape
    kv_len, strides, size = k.shape[2], operands.strides, q.element_size()
    shape = (heads, heads // k.shape[1], q_len, kv_len)

    def bound_with(pair: tuple[Tiles, Tiles]) -> Launch:
        scoring, summing = pair
        rows, columns = scoring.rows, ceil_div(head_dim, summing.depth)
        tile_count = batch * heads * ceil_div(q_len, rows)
        span_blocks = ceil_div(min(kv_len, SPAN_BYTES // size), scoring.keys)
        span = span_blocks * scoring.keys
        # A chunk is a whole number of waves of the second kernel, or processors would idle.
        at_once = min(65535, WEIGHT_BYTES // (rows * span * size))
        wave = max(1, chip.processors // columns)
        at_once = min(tile_count, at_once // wave * wave or at_once)
        chunks = []
        for first_tile in range(0, tile_count, at_once):
            count = min(at_once, tile_count - first_tile)
            for first_key in range(0, kv_len, span):
                blocks = ceil_div(min(span, kv_len - first_key), scoring.keys)
                weigh = bind(
                    "weights_kernel",
                    (blocks, count, 1),
                    scoring,
                    (q, k, mask, q.dtype, torch.float32),
                    (*strides[:6], *strides[12:], first_tile, first_key, *shape, scale),
                    (operands.mask_kind, causal, head_dim, rows, scoring.keys, scoring.depth),
                )
                add_values = bind(
                    "values_kernel",
                    (columns, count, 1),
                    summing,
                    (v, out, q.dtype, torch.float32, torch.float32),
                    (*strides[6:12], first_tile, first_key, *shape, blocks),
                    (head_dim, rows, scoring.keys, summing.keys, summing.depth),
                )
                chunks.append((weigh, add_values))
        carry_size = at_once * columns * rows * (summing.depth + 4) if span < kv_len else 1
        return _in_chunks(
            chunks, (at_once * rows * span, at_once * span_blocks * 2 * rows, carry_size)
        )

    return with_tiles_that_fit(bound_with, wide_tiles(chip, size, head_dim))
