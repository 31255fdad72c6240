"""Sizes and launches the flash-style kernel, for heads of up to 256 channels."""

import torch
import triton
from torch import Tensor

from .exact_kernel import exact_kernel, merge_kernel
from .launch import Launch, Tiles, bind, ceil_div
from .mask_survey import bind_survey
from .operands import KEY_MASK, Operands
from .tiles import Chip, exact_tiles, width_for, with_tiles_that_fit

DECODE_ROWS = 64  # up to this many rows for each key head are packed into shared tiles
MOST_SPLITS = 32
FEWEST_KEYS_PER_SPLIT = 256
SURVEY_FROM = 512  # with fewer queries or keys, the survey's launch costs more than it saves
# Before 3.2, compiling the loop that skips blocks can abort the process.
CAN_SKIP = not triton.__version__.startswith(("2.", "3.0.", "3.1."))
CACHED_BYTES = 4 * 2**20  # of keys and values in use at once: an RTX 3070's L2 cache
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


def bind_exact(
    operands: Operands, causal: bool, scale: float, chip: Chip, repairing: bool, pick: int = 0
) -> Launch:
    """When repairing, it computes only heads that failed a check, and tiles that are not finite."""
    q, k, _, out, mask = operands.tensors
    batch, heads, q_len, head_dim = q.shape
    _, kv_heads, kv_len, _ = k.shape
    group = heads // kv_heads
    width = width_for(head_dim)
    decoding = q_len * group <= DECODE_ROWS and not repairing
    pack = group if decoding else 1
    mask_kind = operands.mask_kind
    if pack > 1 and mask_kind == KEY_MASK and mask.shape[1] > 1:
        mask_kind += 1  # packed heads each need their own row of the mask

    head_bytes = 2 * kv_len * k.shape[3] * k.element_size()
    heads_together = max(1, CACHED_BYTES // head_bytes) * group // pack

    def bound_with(tiles: Tiles) -> Launch:
        row_blocks = ceil_div(q_len * pack, tiles.rows)
        mode, side_size, survey, merge = "repair" if repairing else "plain", 0, None, None
        survey_strides, keys_per_split, splits = (0, 0, 0), kv_len, 1
        wanted = min(MOST_SPLITS, 2 * chip.processors // (row_blocks * heads // pack * batch))
        if decoding and not causal and wanted > 1 and kv_len > FEWEST_KEYS_PER_SPLIT:
            keys_per_split = (
                ceil_div(kv_len, wanted * FEWEST_KEYS_PER_SPLIT) * FEWEST_KEYS_PER_SPLIT
            )
            splits = ceil_div(kv_len, keys_per_split)
            mode, side_size = "split", batch * heads * q_len * splits * (width + 4)
            numbers, constants = (*out.stride()[:3], splits), (head_dim, width, MOST_SPLITS)
            merge = bind(
                merge_kernel, (q_len, heads, batch), SMALL, (out, torch.float32), numbers, constants
            )
        elif mask_kind and CAN_SKIP and not repairing and min(q_len, kv_len) >= SURVEY_FROM:
            mode = "skip"
            survey, side_size, survey_strides = bind_survey(operands, tiles)
        side_type = torch.float32 if side_size else torch.int32 if repairing else q.dtype
        kernel = bind(
            exact_kernel,
            (row_blocks * splits, heads // pack, batch),
            tiles,
            (*operands.tensors, side_type),
            (*operands.strides, *survey_strides, group, q_len, kv_len)
            + (keys_per_split, heads_together, scale),
            (operands.unit, operands.mask_unit, mask_kind, causal, head_dim, width)
            + (tiles.rows, tiles.keys, pack, mode),
        )
        return _launches(kernel, side_size, survey, merge)

    purpose = "repair" if repairing else "decode" if decoding else "masked" if mask_kind else "bulk"
    if purpose == "bulk" and k.dtype != q.dtype:
        purpose = "halved"
    mask_bytes = mask.element_size() if mask_kind > KEY_MASK else 0
    return with_tiles_that_fit(
        bound_with, exact_tiles(chip, purpose, width, q.element_size(), mask_bytes, pick)
    )
