"""Runs the two kernels for wide heads over chunks that bound the scratch memory."""

import torch
from torch import Tensor

from .launch import Launch, Tiles, bind, ceil_div
from .operands import Operands
from .tiles import Chip, wide_tiles, with_tiles_that_fit
from .wide_kernels import values_kernel, weights_kernel

WEIGHT_BYTES = 288 * 2**20
SPAN_BYTES = 32 * 2**10  # of one row's weights; longer rows are summed span by span


def _launches(chunks: list[tuple[Launch, Launch]], sizes: tuple[int, int, int]) -> Launch:
    def run(q: Tensor, k: Tensor, v: Tensor, out: Tensor, mask: Tensor, _flags: None) -> None:
        weights = q.new_empty(sizes[0])
        summaries, carry = (q.new_empty(size, dtype=torch.float32) for size in sizes[1:])
        for weigh, add_values in chunks:
            weigh(q, k, mask, weights, summaries)
            add_values(v, out, weights, summaries, carry)

    return run


def bind_wide(operands: Operands, causal: bool, scale: float, chip: Chip) -> Launch:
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
                    weights_kernel,
                    (blocks, count, 1),
                    scoring,
                    (q, k, mask, q.dtype, torch.float32),
                    (*strides[:6], *strides[12:], first_tile, first_key, *shape, scale),
                    (operands.unit, operands.mask_unit, operands.mask_kind, causal)
                    + (head_dim, rows, scoring.keys, scoring.depth),
                )
                add_values = bind(
                    values_kernel,
                    (columns, count, 1),
                    summing,
                    (v, out, q.dtype, torch.float32, torch.float32),
                    (*strides[6:12], first_tile, first_key, *shape, blocks),
                    (operands.unit, head_dim, rows, scoring.keys, summing.keys, summing.depth),
                )
                chunks.append((weigh, add_values))
        carry_size = at_once * columns * rows * (summing.depth + 4) if span < kv_len else 1
        return _launches(
            chunks, (at_once * rows * span, at_once * span_blocks * 2 * rows, carry_size)
        )

    return with_tiles_that_fit(bound_with, wide_tiles(chip, size, head_dim))
