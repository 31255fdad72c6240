"""Runs the two kernels for wide heads over chunks that bound the scratch memory."""

import torch

from .launch import Tiles, ceil_div, launch
from .operands import Operands
from .tuning import Chip, wide_tiles, with_tiles_that_fit
from .wide_kernels import values_kernel, weights_kernel

WEIGHT_BYTES = 288 * 2**20
SPAN_BYTES = 32 * 2**10  # of one row's weights; longer rows are summed span by span


def wide_attention(operands: Operands, causal: bool, scale: float, chip: Chip) -> None:
    q, k, v, out, mask = operands.tensors
    batch, heads, q_len, head_dim = q.shape
    kv_len, strides, size = k.shape[2], operands.strides, q.element_size()
    shape = (heads, heads // k.shape[1], q_len, kv_len)

    def run(pair: tuple[Tiles, Tiles]) -> None:
        scoring, summing = pair
        rows, columns = scoring.rows, ceil_div(head_dim, summing.depth)
        tile_count = batch * heads * ceil_div(q_len, rows)
        span_blocks = ceil_div(min(kv_len, SPAN_BYTES // size), scoring.keys)
        span = span_blocks * scoring.keys
        # A chunk is a whole number of waves of the second kernel, or processors would idle.
        at_once, wave = (
            min(65535, WEIGHT_BYTES // (rows * span * size)),
            max(1, chip.processors // columns),
        )
        at_once = min(tile_count, at_once // wave * wave or at_once)
        weights = q.new_empty(at_once * rows * span)
        summaries = q.new_empty(at_once * span_blocks * 2 * rows, dtype=torch.float32)
        carry_size = at_once * columns * rows * (summing.depth + 4) if span < kv_len else 1
        carry = q.new_empty(carry_size, dtype=torch.float32)
        for first_tile in range(0, tile_count, at_once):
            count = min(at_once, tile_count - first_tile)
            for first_key in range(0, kv_len, span):
                blocks = ceil_div(min(span, kv_len - first_key), scoring.keys)
                launch(
                    weights_kernel,
                    (blocks, count, 1),
                    scoring,
                    (q, k, mask, weights, summaries),
                    (*strides[:6], *strides[12:], first_tile, first_key, *shape, scale),
                    (operands.unit, operands.mask_unit, operands.mask_kind, causal)
                    + (head_dim, rows, scoring.keys, scoring.depth),
                )
                launch(
                    values_kernel,
                    (columns, count, 1),
                    summing,
                    (v, out, weights, summaries, carry),
                    (*strides[6:12], first_tile, first_key, *shape, blocks),
                    (operands.unit, head_dim, rows, scoring.keys, summing.keys, summing.depth),
                )

    with_tiles_that_fit(run, wide_tiles(chip, size, head_dim))
