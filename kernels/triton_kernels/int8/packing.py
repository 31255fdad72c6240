"""Packs a call's Q, K and V a few units at a time, into scratch that each slice uses again."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import tile_picks
from ...segments import Segments
from ..constants import CHUNKS, STATISTICS
from ..launch import Launch, Tiles, bind, ceil_div
from ..operands import Operands

GRID_LIMIT = 65535
QUERY_ROWS = 128
SAMPLE, SEGMENT_SAMPLE = 256, 64  # a segment may have a hundred tokens, and be one of thousands
TOKENS_PER_CHUNK = 512  # of an average segment
QUERY_TYPES = torch.int8, torch.float32
WIDE, ROUNDING = Tiles(0, 0, warps=8, stages=1), Tiles(0, 0, warps=4, stages=1)
# GeForce cards multiply twice as fast when they sum in fp16.
HALF_SUM_ARCHS = (86, 89, 120)


class Variant(NamedTuple):
    """The form in which the weights meet V."""

    dtype: torch.dtype
    v_range: float  # what each channel's furthest value is scaled to


VARIANTS = {
    "fp16": Variant(torch.float16, 256.0),  # so that a block's sum fits in fp16
    "int8": Variant(torch.int8, 127.0),
    "fp8": Variant(torch.float8_e4m3fn, 448.0),
}


def sums_in_half(variant: Variant, arch: int) -> bool:
    return variant.dtype == torch.float16 and arch in HALF_SUM_ARCHS


def _on_mma_sync(variant: Variant) -> tuple[Tiles, ...]:
    """Returns the candidate tiles for GeForce's instructions, best first.

    With 32 rows each, four warps read K and V from shared memory half as often as eight. With fewer
    rows than channels, Triton would pass the weights through there too.
    """
    two, three = Tiles(128, 64, warps=4, stages=2), Tiles(128, 64, warps=4, stages=3)
    if variant.dtype == torch.float16:  # a third stage leaves GeForce room for one program
        return two, three, three._replace(warps=8)
    return three, two, three._replace(warps=8, registers=128)


def tiles_for(variant: Variant, arch: int, head_dim: int, purpose: str, pick: int = 0) -> Tiles:
    """Returns the tiles for "plain", "masked" or "sparse" calls."""
    if arch != 90:
        is_timed = head_dim == tile_picks.HEAD_DIM and purpose != "masked"
        if head_dim <= 64:
            return Tiles(128, 64, warps=4, stages=3)
        return _on_mma_sync(variant)[pick if is_timed else 0]
    if head_dim <= 64 and purpose == "plain":
        return Tiles(128, 128, warps=8, stages=3, registers=128)
    if variant.dtype == torch.float16:
        is_plain = purpose == "plain"
        return Tiles(128, 64, warps=8 if is_plain else 4, stages=3, registers=128 * is_plain)
    if purpose == "masked":  # a cap would make it spill
        return Tiles(64, 128, warps=4, stages=3)
    return Tiles(64, 128, warps=4, stages=3 if purpose == "sparse" else 2, registers=168)


class Packed(NamedTuple):
    k_blocks: Tensor
    k_steps: Tensor
    v_blocks: Tensor


class Queries(NamedTuple):
    rows: Tensor
    steps: Tensor


class Survey(NamedTuple):
    statistics: Tensor
    ranges: Tensor
    signs: Tensor

    def from_unit(self, first: int) -> "Survey":
        return Survey(self.statistics[first:], self.ranges[first:], self.signs)


class KeyBias(NamedTuple):
    reaches: Tensor
    bias: Tensor
    gains: Tensor


class Source(NamedTuple):
    """Keys and values to pack, as the kernel addresses them."""

    strides: tuple[int, ...]  # K's and V's
    kv_heads: int
    tokens: int
    longest: int
    keys: int  # in a block
    segments: int = 0
    is_masked: bool = False
    is_ordered: bool = False

    @property
    def blocks(self) -> int:
        """Counts the blocks. Each segment starts a new one."""
        return ceil_div(self.tokens, self.keys) + self.segments


class Packer:
    """Binds the packing kernels and allocates their results. It holds no tensor of a call."""

    def __init__(
        self, operands: Operands, variant: Variant, tiles: Tiles, segments: Segments | None = None
    ) -> None:
        q, k, *_ = operands.tensors
        self.variant, self.tiles, self.dtype, self.device = variant, tiles, q.dtype, q.device
        self.strides, self.is_bfloat = operands.strides, q.dtype == torch.bfloat16
        _, heads, self.q_len, self.head_dim = q.shape
        batch, self.kv_heads, self.kv_len, _ = k.shape
        self.units, self.group = batch * self.kv_heads, heads // self.kv_heads
        self.width = 64 if self.head_dim <= 64 else 128
        self.segments, self.chunks = 0, CHUNKS
        self.q_longest, self.k_longest = self.q_len, self.kv_len
        if segments:
            self.segments = segments.count
            self.q_longest, self.k_longest = segments.q.longest, segments.k.longest
            self.chunks = min(self.chunks, 1 + self.kv_len // (segments.count * TOKENS_PER_CHUNK))
        self.parts = max(1, self.segments)  # of a unit, each with its own statistics

    def source(self, **changes: int) -> Source:
        sizes = self.kv_heads, self.kv_len, self.k_longest, self.tiles.keys, self.segments
        plain = Source(tuple(self.strides[3:9]), *sizes)
        return plain._replace(**changes)  # type: ignore[arg-type]

    def slices(self, source: Source, budget: float, more_bytes: int) -> list[range]:
        """Splits the units evenly. Each needs `more_bytes` of scratch beside its packed keys."""
        tokens = source.blocks * source.keys
        each = self.width * tokens * (1 + self.variant.dtype.itemsize)
        each += self.parts * (STATISTICS + 2 * self.chunks) * self.width * 4
        each += 4 * tokens * source.is_masked
        most = max(1, min(int(budget // (each + more_bytes)), GRID_LIMIT // self.group))
        size = ceil_div(self.units, ceil_div(self.units, most))
        return [range(self.units)[first : first + size] for first in range(0, self.units, size)]

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def new_survey(self, units: int) -> Survey:
        return Survey(
            self.empty(units, self.parts, STATISTICS, self.width),
            self.empty(units, self.parts, self.chunks, 2, self.width),
            self.empty(self.width, self.width, dtype=self.dtype),
        )

    def new_key_bias(self, units: int) -> KeyBias:
        reaches = self.empty(units, CHUNKS)
        return KeyBias(reaches, self.empty(units, self.kv_len), self.empty(units))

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
        """Lists a kernel's types for bind(), after a first tensor of the inputs' own."""
        return self.empty(0, dtype=self.dtype), *dtypes

    def out_types(self, *dtypes: torch.dtype) -> tuple[Tensor | torch.dtype, ...]:
        """Lists them after the output, which the attention kernels take as its bits."""
        return self.empty(0, dtype=torch.int16), *dtypes

    @property
    def survey_types(self) -> tuple[torch.dtype, ...]:
        return torch.float32, torch.float32, self.dtype

    @property
    def packed_types(self) -> tuple[torch.dtype, ...]:
        return torch.int8, torch.float32, self.variant.dtype

    def factor(self, scale: float | None) -> float:
        return float(self.head_dim**-0.5 if scale is None else scale)

    def bind_key_bias(self, units: range, scale: float | None) -> Launch:
        """Binds the mask's kernels to take Q, K, an fp32 (batch, keys) mask and a KeyBias."""
        grid, constants = (CHUNKS, len(units), 1), (self.width,)
        numbers = *self.strides[:3], units.start, self.kv_heads, self.group, self.q_len
        measure = bind(
            "reach_kernel",
            grid,
            WIDE,
            self.types(torch.float32),
            (*numbers, self.head_dim),
            constants,
        )
        others = *self.strides[3:6], units.start, self.kv_heads, self.kv_len, self.factor(scale)
        weigh = bind(
            "bias_kernel",
            grid,
            WIDE,
            self.types(*[torch.float32] * 4),
            (*others, self.head_dim),
            constants,
        )

        def run(q: Tensor, k: Tensor, mask: Tensor, key_bias: KeyBias) -> None:
            measure(q, key_bias.reaches)
            weigh(k, mask, *key_bias)

        return run

    def bind_survey(self, units: range, source: Source) -> Launch:
        """Binds the survey to take Q, K, V, the bias, both offsets and a Survey."""
        optional = torch.float32, torch.int32, torch.int32
        sizes = self.kv_heads, self.group, self.q_len, self.kv_len, self.chunks
        modes = source.is_masked, bool(self.segments)
        sample = SEGMENT_SAMPLE if self.segments else SAMPLE
        return bind(
            "survey_kernel",
            ((1 + self.chunks) * self.parts, len(units), 1),
            WIDE,
            self.types(self.dtype, self.dtype, *optional, *self.survey_types),
            (*self.strides[:9], units.start, *sizes, self.head_dim),
            (self.width, *modes, sample, min(sample, 128)),
        )

    def bind_queries(self, units: range, scale: float | None) -> Launch:
        """Binds Q's rounding to take Q, its offsets, the statistics, the signs and Queries."""
        sizes = units.start * self.group, self.kv_heads * self.group, self.group, self.q_len
        row_blocks = ceil_div(self.q_longest, QUERY_ROWS)
        return bind(
            "round_queries_kernel",
            (row_blocks * self.parts, len(units) * self.group, 1),
            ROUNDING,
            self.types(torch.int32, torch.float32, self.dtype, *QUERY_TYPES),
            (*self.strides[:3], *sizes, row_blocks, self.factor(scale), self.head_dim),
            (self.width, bool(self.segments), QUERY_ROWS),
        )

    def bind_pack(self, units: range, source: Source) -> Launch:
        """Binds the packing to take K, V, bias, gains, offsets, order, a Survey and a Packed."""
        keys, optional = source.keys, (torch.float32, torch.float32, torch.int32, torch.int32)
        blocks_each = ceil_div(source.longest, keys)
        sizes = source.kv_heads, source.tokens, source.blocks, blocks_each, self.chunks
        modes = source.is_masked, bool(source.segments), source.is_ordered
        return bind(
            "pack_kernel",
            (blocks_each * self.parts, len(units), 1),
            ROUNDING,
            self.types(self.dtype, *optional, *self.survey_types, *self.packed_types),
            (*source.strides, units.start, *sizes, self.head_dim),
            (self.width, *modes, keys, self.variant.v_range),
        )
