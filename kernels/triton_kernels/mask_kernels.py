"""Summarises a mask block by block, so that attention can skip hidden blocks and unmasked loads."""

import triton
import triton.language as tl

from . import aligned
from .primitives import as_bias

HIDDEN = tl.constexpr(0)
CLEAR = tl.constexpr(1)
MIXED = tl.constexpr(2)
WINDOW = tl.constexpr(128)  # blocks examined at a time
# No score makes up for a bias this far below one that every row can see. One may for -1e4.
HIDING_GAP = tl.constexpr(1e30)


@triton.jit
def mask_survey_kernel(
    mask: tl.tensor,
    survey: tl.tensor,
    by_batch: aligned.int64,
    by_head: aligned.int64,
    by_row: aligned.int64,
    heads: tl.int32,
    rows: tl.int32,
    row_blocks: tl.int32,
    key_blocks: tl.int32,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Writes a block's highest bias, its worst row's highest, and whether any is not zero."""
    entry = tl.program_id(0)
    row_block = entry // key_blocks % row_blocks
    plane = entry // key_blocks // row_blocks
    positions = tl.minimum(row_block * ROWS + tl.arange(0, ROWS), rows - 1)
    starts = plane // heads * by_batch + plane % heads * by_head + positions * by_row
    keys = entry % key_blocks * KEYS + tl.arange(0, KEYS)
    bias = as_bias(tl.load(mask + starts[:, None] + keys[None, :]))
    best_of_row = tl.max(bias, 1)
    survey += entry.to(tl.int64) * 3
    tl.store(survey, tl.max(best_of_row, 0))
    tl.store(survey + 1, tl.min(best_of_row, 0))
    tl.store(survey + 2, tl.max(tl.where(bias == 0.0, 0.0, 1.0)))


@triton.jit
def hiding_level(survey: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """Returns the bias up to which a block carries no weight for any row of the tile."""
    seen_by_all = tl.full([WINDOW], float("-inf"), tl.float32)
    for start in range(0, blocks, WINDOW):
        index = start + tl.arange(0, WINDOW)
        worst_row = tl.load(survey + index * 3 + 1, mask=index < blocks, other=float("-inf"))
        seen_by_all = tl.maximum(seen_by_all, worst_row)
    level = tl.max(seen_by_all, 0)
    # Near the dtype's minimum the gap would round away, so it also grows with the level.
    return level - tl.maximum(HIDING_GAP, tl.abs(level))


@triton.jit
def next_run(
    survey: tl.tensor, first: tl.tensor, blocks: tl.tensor, level: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the kind of block `first`, and where the run of blocks of that kind ends.

    Blocks past those that were surveyed are MIXED.
    """
    index = first + tl.arange(0, WINDOW)
    best = tl.load(survey + index * 3, mask=index < blocks, other=float("inf"))
    biased = tl.load(survey + index * 3 + 2, mask=index < blocks, other=1.0)
    kinds = tl.where(best <= level, HIDDEN, tl.where(biased == 0.0, CLEAR, MIXED))
    kind = tl.sum(tl.where(index == first, kinds, 0), 0)
    return kind, tl.min(tl.where(kinds == kind, first + WINDOW, index), 0)


@triton.jit
def longest_clear_run(
    survey: tl.tensor, blocks: tl.tensor, level: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the bounds of the longest run of blocks that need no mask."""
    first, start, best_from, best_to = blocks * 0, blocks * 0, blocks * 0, blocks * 0
    while first < blocks:
        kind, end = next_run(survey, first, blocks, level)
        start = tl.where(kind == CLEAR, start, end)
        longer = end - start > best_to - best_from
        best_from, best_to = tl.where(longer, start, best_from), tl.where(longer, end, best_to)
        first = end
    return best_from, best_to
