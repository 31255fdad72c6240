"""Packs a call's Q, K and V a few units at a time, into scratch that each slice uses again."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..launch import Launch, Tiles, bind, ceil_div
from ..operands import Operands
from .packing_kernels import CHUNKS, STATISTICS, pack_kernel, round_queries_kernel, survey_kernel
from .variants import Variant

SCRATCH_SHARE = 0.45  # of Q's size, so that the peak stays under 1.5 times SDPA's
SMALLEST_BUDGET = 48 * 2**20  # under this, slices cost more time than the memory is worth
GRID_LIMIT = 65535
QUERY_ROWS = 128
QUERY_TYPES = torch.int8, torch.float32
WIDE = Tiles(0, 0, warps=8, stages=1)


class Packed(NamedTuple):
    k_blocks: Tensor
    k_steps: Tensor
    v_blocks: Tensor


class Queries(NamedTuple):
    rows: Tensor
    steps: Tensor


class Survey(NamedTuple):
    statistics: Tensor
    rotations: Tensor


class Source(NamedTuple):
    """Keys and values to pack, as the kernel addresses them."""

    strides: tuple[int, ...]  # K's and V's, in multiples of `unit`
    unit: int
    kv_heads: int
    tokens: int
    longest: int
    keys: int  # in a block
    segments: int = 0
    is_masked: bool = False
    is_grouped: bool = False

    @property
    def blocks(self) -> int:
        """Each segment starts a new block."""
        return ceil_div(self.tokens, self.keys) + self.segments


class Packer:
    """Holds no tensor, so it can be kept for calls of the same shapes and strides."""

    def __init__(self, operands: Operands, variant: Variant, tiles: Tiles) -> None:
        q, k, *_ = operands.tensors
        self.variant, self.tiles, self.dtype, self.device = variant, tiles, q.dtype, q.device
        self.strides, self.unit = operands.strides, operands.unit
        _, heads, self.q_len, self.head_dim = q.shape
        batch, self.kv_heads, self.kv_len, _ = k.shape
        self.units, self.group = batch * self.kv_heads, heads // self.kv_heads
        self.width = 64 if self.head_dim <= 64 else 128
        self._budget = max(SMALLEST_BUDGET, q.numel() * q.element_size() * SCRATCH_SHARE)

    def source(self, **changes: int) -> Source:
        strides = tuple(self.strides[3:9])
        plain = Source(strides, self.unit, self.kv_heads, self.kv_len, self.kv_len, self.tiles.keys)
        return plain._replace(**changes)  # type: ignore[arg-type]

    def slices(self, source: Source, more_bytes: int = 0) -> list[range]:
        """Of about equal size. `more_bytes` is other scratch that each unit needs."""
        tokens = source.blocks * source.keys
        each = self.width * (tokens * (1 + self.variant.dtype.itemsize) + 4 * self.width + 256)
        each += self.group * self.q_len * (self.width + 4)
        most = max(1, min(int(self._budget // (each + more_bytes)), GRID_LIMIT // self.group))
        size = ceil_div(self.units, ceil_div(self.units, most))
        return [range(self.units)[first : first + size] for first in range(0, self.units, size)]

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def new_survey(self, units: int) -> Survey:
        rotations = self.empty(units, 2, self.width, self.width, dtype=self.dtype)
        return Survey(self.empty(units, STATISTICS.value, self.width), rotations)

    def new_queries(self, units: int) -> Queries:
        rows = units * self.group * self.q_len
        return Queries(self.empty(rows, self.width, dtype=torch.int8), self.empty(rows))

    def new_packed(self, units: int, source: Source) -> Packed:
        blocks, size = units * source.blocks, source.keys * self.width
        return Packed(
            self.empty(blocks, size, dtype=torch.int8),
            self.empty(blocks),
            self.empty(blocks, size, dtype=self.variant.dtype),
        )

    def types(self, *dtypes: torch.dtype) -> tuple[Tensor | torch.dtype, ...]:
        """For bind(), whose first must be a tensor on the device. It has the inputs' dtype."""
        return self.empty(0, dtype=self.dtype), *dtypes

    @property
    def survey_types(self) -> tuple[torch.dtype, ...]:
        return torch.float32, self.dtype

    @property
    def packed_types(self) -> tuple[torch.dtype, ...]:
        return torch.int8, torch.float32, self.variant.dtype

    def bind_survey(self, units: range, source: Source) -> Launch:
        """Takes Q, K, V, the bias, both offsets, and a Survey."""
        optional = torch.float32, torch.int32, torch.int32
        sizes = self.kv_heads, self.group, self.q_len, self.kv_len, source.segments
        return bind(
            survey_kernel,
            (1 + CHUNKS.value, len(units), 1),
            WIDE,
            self.types(self.dtype, self.dtype, *optional, *self.survey_types),
            (*self.strides[:9], units.start, *sizes),
            (self.unit, self.head_dim, self.width, source.is_masked, bool(source.segments)),
        )

    def bind_queries(self, units: range, scale: float | None, grouped: bool = False) -> Launch:
        """Takes Q, the order, the rotations, and Queries."""
        sizes = units.start * self.group, self.kv_heads * self.group, self.group, self.q_len
        return bind(
            round_queries_kernel,
            (ceil_div(self.q_len, QUERY_ROWS), len(units) * self.group, 1),
            WIDE,
            self.types(torch.int32, self.dtype, *QUERY_TYPES),
            (*self.strides[:3], *sizes, float(self.head_dim**-0.5 if scale is None else scale)),
            (self.unit, self.head_dim, self.width, grouped, QUERY_ROWS),
        )

    def bind_pack(self, units: range, source: Source) -> Launch:
        """Takes K, V, the bias, K's offsets, the order, a Survey, a Packed, means and spreads."""
        keys, optional = source.keys, (torch.float32, torch.int32, torch.int32)
        blocks_each = ceil_div(source.longest, keys)
        sizes = source.kv_heads, source.tokens, source.blocks, blocks_each
        results = *self.packed_types, self.dtype, torch.float32
        modes = source.is_masked, bool(source.segments), source.is_grouped
        return bind(
            pack_kernel,
            (blocks_each * max(1, source.segments), len(units), 1),
            WIDE._replace(warps=4) if source.is_grouped else WIDE,
            self.types(self.dtype, *optional, *self.survey_types, *results),
            (*source.strides, units.start, *sizes),
            (source.unit, self.head_dim, self.width, *modes, keys, self.variant.v_range),
        )
