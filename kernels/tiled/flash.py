"""Sizes and launches the flash-style kernel, for heads of up to 256 channels."""

import torch
from torch import Tensor

from .flash_kernel import flash_kernel, merge_kernel
from .launch import Tiles, ceil_div, launch
from .mask_survey import survey_mask
from .operands import KEY_MASK, Operands
from .tuning import Chip, flash_tiles, with_tiles_that_fit

DECODE_ROWS = 64  # up to this many rows for each key head are packed into shared tiles
MOST_SPLITS = 32
FEWEST_KEYS_PER_SPLIT = 256
SURVEY_FROM = 512  # with fewer queries or keys, the survey's launch costs more than it saves


def flash_attention(
    operands: Operands, causal: bool, scale: float, chip: Chip, fault_flags: Tensor | None = None
) -> None:
    """With fault_flags, only tiles of the output that hold a NaN or an infinity are computed."""
    q, k, _, out, mask = operands.tensors
    batch, heads, q_len, head_dim = q.shape
    _, kv_heads, kv_len, _ = k.shape
    group = heads // kv_heads
    width = max(16, 1 << (head_dim - 1).bit_length())
    decoding = q_len * group <= DECODE_ROWS and fault_flags is None
    pack = group if decoding else 1
    mask_kind = operands.mask_kind
    if pack > 1 and mask_kind == KEY_MASK and mask.shape[1] > 1:
        mask_kind += 1  # packed heads each need their own row of the mask

    def run(tiles: Tiles) -> None:
        row_blocks = ceil_div(q_len * pack, tiles.rows)
        mode, side, survey_strides, keys_per_split, splits = "plain", q, (0, 0, 0), kv_len, 1
        if fault_flags is not None:
            mode, side = "repair", fault_flags
        elif decoding and not causal:
            wanted = min(MOST_SPLITS, 2 * chip.processors // (row_blocks * heads // pack * batch))
            if wanted > 1 and kv_len > FEWEST_KEYS_PER_SPLIT:
                keys_per_split = (
                    ceil_div(kv_len, wanted * FEWEST_KEYS_PER_SPLIT) * FEWEST_KEYS_PER_SPLIT
                )
                splits = ceil_div(kv_len, keys_per_split)
                size = batch * heads * q_len * splits * (width + 4)
                mode, side = "split", q.new_empty(size, dtype=torch.float32)
        elif mask_kind and min(q_len, kv_len) >= SURVEY_FROM:
            mode = "skip"
            side, survey_strides = survey_mask(operands, tiles)
        launch(
            flash_kernel,
            (row_blocks * splits, heads // pack, batch),
            tiles,
            (*operands.tensors, side),
            (*operands.strides, *survey_strides, group, q_len, kv_len, keys_per_split, scale),
            (operands.unit, operands.mask_unit, mask_kind, causal, head_dim, width)
            + (tiles.rows, tiles.keys, pack, mode),
        )
        if mode == "split":
            launch(
                merge_kernel,
                (q_len, heads, batch),
                Tiles(0, 0, warps=4, stages=1),
                (side, out),
                (*out.stride()[:3], splits),
                (head_dim, width, MOST_SPLITS),
            )

    purpose = "repair" if fault_flags is not None else "decode" if decoding else "bulk"
    mask_bytes = mask.element_size() if mask_kind > KEY_MASK else 0
    with_tiles_that_fit(run, flash_tiles(chip, purpose, width, q.element_size(), mask_bytes))
