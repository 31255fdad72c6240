"""8-bit attention over the blocks of keys that matter most.

The blocks of all heads are ranked first, so that one threshold can serve the layer. Then the heads
run in slices, which bounds the memory for their packed keys.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...bounded import Bounded
from ...call import Call, Sparsity
from ...layout import empty_output
from ...sparse.budget import LEVELS, found_once, thresholds_for
from ...sparse.orders import SMALLEST_SCRATCH, Marked, count_of, marked_in, pinned_count
from ...tile_picks import picks
from .. import tiles
from ..constants import COVARIANCE_PARTS, POOL
from ..int8 import packing
from ..int8.packing import Packed, Packer, Source, Survey
from ..launch import Launch, Tiles, bind, ceil_div
from ..operands import Operands, of_any_width, prepare
from .kmeans import KMeans

MOST_BOUND = 32
SCRATCH_SHARE = 0.45  # of Q. More than a dense call takes, since each slice has a slow tail
HISTOGRAM_PARTS = 32  # of each head
HEAD_START = 3  # a tile begins this many times its own length before the end, on each processor
ONE_WARP, FOUR_WARPS, EIGHT_WARPS = (Tiles(0, 0, warps, stages=1) for warps in (1, 4, 8))
BF16, FP32, INT8, INT32, BYTE = torch.bfloat16, torch.float32, torch.int8, torch.int32, torch.uint8


class _Blocks(NamedTuple):
    """What stands for the blocks of keys when they are pooled."""

    means: Packed
    spreads: Tensor
    distances: Tensor
    sizes: Tensor  # of each key head's result, roughly
    covariances: Tensor
    shifts: tuple[Tensor, Tensor]


class _Slice(NamedTuple):
    units: range
    pack: Launch
    choose: Launch
    attend: Launch


class _Sparse:
    """The launches for calls of one shape."""

    def __init__(
        self, call: Call, operands: Operands, values: str, marked: Marked, pick: int
    ) -> None:
        variant, chip = packing.VARIANTS[values], tiles.chip_of(call.q.device)
        chosen = packing.tiles_for(variant, chip.arch, call.q.shape[3], "sparse", pick)
        packer = self.packer = Packer(operands, variant, chosen)
        self.marked, self.processors, self.kmeans = marked, chip.processors, KMeans(packer)
        self.source = packer.source(is_ordered=True)
        blocks, self.row_tiles = self.source.blocks, ceil_div(packer.q_len, chosen.rows)
        self.columns = ceil_div(blocks, POOL) * POOL
        pair = 2 * packer.width  # a block's two means
        self.means = Source((self.columns * pair, 0, pair) * 2, 1, blocks, blocks, POOL)
        self.heads, self.all_heads = call.q.shape[1], packer.units * packer.group
        pinned_rows = ceil_div(pinned_count(packer.q_len, marked.queries), chosen.rows)
        pinned_blocks = ceil_div(pinned_count(packer.kv_len, marked.keys), chosen.keys)
        unmarked = blocks - 1 - count_of(marked.keys) // chosen.keys
        self.item_blocks = max(1, self.heads * (self.row_tiles - pinned_rows) * unmarked)
        self._bind_pooling(pinned_blocks)
        self._bind_ranking(pinned_rows, pinned_blocks, packer.factor(call.scale))
        # In bytes for each unit: its levels, what each token has, and its pooled blocks.
        table = packer.group * self.row_tiles * self.columns
        held = table + 12 * packer.group * packer.q_len + 4 * packer.kv_len
        held += 3 * packer.width * (self.columns + packer.width)
        scratch = max(SMALLEST_SCRATCH, call.q.nbytes * SCRATCH_SHARE) - packer.units * held
        half_sums = packing.sums_in_half(variant, chip.arch)
        slices = packer.slices(self.source, scratch, more_bytes=6 * table)
        self.slices = [self._bind_slice(units, half_sums) for units in slices]

    def _bind_pooling(self, pinned_blocks: int) -> None:
        packer, dtype = self.packer, self.packer.dtype
        numbers = *packer.strides[3:9], packer.kv_heads, packer.kv_len
        constants = packer.width, packer.tiles.keys
        self.survey = packer.bind_survey(range(packer.units), self.source)
        self.pool = bind(
            "pool_kernel",
            (self.columns, packer.units, 1),
            FOUR_WARPS,
            packer.types(dtype, INT32, FP32, BF16, dtype, FP32, FP32),
            (*numbers, packer.head_dim),
            constants,
        )
        self.pack_means = packer.bind_pack(range(packer.units), self.means)
        self.covariance = bind(
            "covariance_kernel",
            (COVARIANCE_PARTS, packer.units, 1),
            EIGHT_WARPS,
            packer.types(dtype, INT32, dtype, FP32, FP32),
            (*numbers, pinned_blocks, packer.head_dim),
            constants,
        )
        self.pack_covariances = bind(
            "pack_covariances_kernel",
            (packer.width // 16, packer.units, 1),
            FOUR_WARPS,
            (packer.empty(0), FP32, dtype, BF16, INT8, FP32),
            (),
            (packer.width,),
        )

    def _bind_ranking(self, pinned_rows: int, pinned_blocks: int, scale: float) -> None:
        packer, (rows, keys, *_) = self.packer, self.packer.tiles
        numbers = *packer.strides[9:12], self.heads, packer.group, packer.q_len
        self.pack_queries = bind(
            "pack_queries_kernel",
            (ceil_div(packer.q_len, packing.QUERY_ROWS), self.all_heads, 1),
            FOUR_WARPS,
            packer.types(torch.int16, FP32, packer.dtype, BF16, FP32),
            (*packer.strides[:3], *numbers, scale, packer.head_dim),
            (packer.width, packing.QUERY_ROWS),
        )
        self.rank = bind(
            "rank_kernel",
            (self.row_tiles, self.all_heads, 1),
            FOUR_WARPS._replace(stages=2, registers=128),
            packer.out_types(INT32, FP32, INT8, FP32, FP32, FP32, BYTE),
            (*numbers, packer.kv_len, pinned_rows, pinned_blocks),
            (packer.width, rows, keys),
        )
        self.histogram = bind(
            "histogram_kernel",
            (HISTOGRAM_PARTS, self.all_heads, 1),
            FOUR_WARPS,
            (packer.empty(0, dtype=BYTE), INT32),
            (self.row_tiles * self.columns // POOL,),
            (),
        )

    def _bind_slice(self, units: range, half_sums: bool) -> _Slice:
        packer, packed, lists = self.packer, self.packer.packed_types, (BF16, INT32, INT32)
        first_head, heads = units.start * packer.group, len(units) * packer.group
        choose = bind(
            "choose_kernel",
            (self.row_tiles, heads, 1),
            ONE_WARP,
            (packer.empty(0, dtype=BYTE), FP32, FP32, *lists),
            (first_head, packer.group, self.source.blocks - 1),
            (),
        )
        sizes = first_head, self.heads, packer.group, packer.q_len, packer.kv_len
        attend = bind(
            "sparse_kernel",
            (self.row_tiles * heads, 1, 1),
            packer.tiles,
            packer.out_types(INT32, FP32, INT8, FP32, FP32, *packed, torch.int64, *lists, *packed),
            (*packer.strides[9:12], *sizes, packer.is_bfloat, packer.head_dim),
            (packer.width, *packer.tiles[:2], half_sums),
        )
        return _Slice(units, packer.bind_pack(units, self.source), choose, attend)

    def _pooled(
        self, k: Tensor, v: Tensor, order: Tensor, moments: Tensor, survey: Survey
    ) -> _Blocks:
        empty, units, width = self.packer.empty, self.packer.units, self.packer.width
        means = empty(units, self.columns, 2, width, dtype=k.dtype)
        spreads, distances = empty(2, units, self.columns)
        self.pool(k, v, order, survey.statistics, moments, means, spreads, distances)
        packed, unused = self.packer.new_packed(units, self.means), spreads
        # Means span less than the values do, so they get finer steps. The last block has none.
        values = means[:, : max(1, self.source.blocks - 1), 1]
        ends = torch.stack(values.aminmax(dim=1), 1)[:, None, None]
        of_means = survey._replace(ranges=torch.empty_like(survey.ranges).copy_(ends))
        self.pack_means(*means.unbind(2), *[unused] * 4, *of_means, *packed)
        parts = empty(units, COVARIANCE_PARTS, 2, width, width)
        self.covariance(k, v, order, means, spreads, parts)
        covariances = empty(units, width, width, dtype=BF16)
        shifts = empty(units, width, width, dtype=INT8), empty(units, 2, width)
        self.pack_covariances(parts, survey.statistics, survey.signs, covariances, *shifts)
        sizes = torch.linalg.vector_norm(values, dim=(1, 2), dtype=torch.float64)[:, None]
        sizes *= values.shape[1] ** -0.5
        return _Blocks(packed, spreads, distances.div_(sizes), sizes, covariances, shifts)

    def _thresholds(self, levels: Tensor, sizes: Tensor, sparsity: Sparsity) -> Tensor:
        counts = self.packer.empty(self.all_heads, HISTOGRAM_PARTS, LEVELS + 1, dtype=INT32)
        self.histogram(levels, counts)
        counts = counts.sum(1).view(-1, self.heads, LEVELS + 1)[..., :LEVELS]
        sizes = sizes.expand(-1, self.packer.group).reshape(-1, self.heads)
        return thresholds_for(counts, sizes, self.item_blocks, sparsity)

    def _schedule(self, counts: Tensor) -> Tensor:
        """Orders the tiles by head, for the cache, but starts long ones in time to end with all."""
        ends = counts.cumsum(0)
        latest = ends[-1:].sub(counts, alpha=HEAD_START * self.processors)
        return torch.minimum(ends, latest).argsort()

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, call: Call, sparsity: Sparsity) -> Tensor:
        packer, empty = self.packer, self.packer.empty
        survey = packer.new_survey(packer.units)
        statistics = unused = survey.statistics
        self.survey(q, k, v, unused, unused, unused, *survey)
        (q_order, k_order), moments = found_once(sparsity, partial(self.kmeans, q, k, self.marked))
        blocks = self._pooled(k, v, k_order, moments, survey)
        out, q_factors = (
            empty_output(call.q).view(torch.int16),
            empty(self.all_heads, packer.q_len, 2),
        )
        self.pack_queries(q, out, statistics, survey.signs, blocks.covariances, q_factors)
        levels = empty(self.all_heads, self.row_tiles, self.columns, dtype=BYTE)
        self.rank(
            out, q_order, q_factors, *blocks.means[:2], blocks.spreads, blocks.distances, levels
        )
        thresholds = self._thresholds(levels, blocks.sizes, sparsity)
        most, rows = len(self.slices[0].units), packer.group * self.row_tiles
        packed = packer.new_packed(most, self.source)
        lists = [empty(most * rows, self.columns, dtype=dtype) for dtype in (BF16, INT32)]
        of_layer = out, q_order, statistics, *blocks.shifts, q_factors, *blocks.means
        for units, pack, choose, attend in self.slices:
            pack(k, v, unused, unused, unused, k_order, *survey.from_unit(units.start), *packed)
            counts = empty(len(units) * rows, dtype=INT32)
            choose(levels, thresholds, blocks.spreads, *lists, counts)
            attend(*of_layer, self._schedule(counts), *lists, counts, *packed)
        return out.view(q.dtype)


_bound: Bounded[tuple[object, ...], _Sparse] = Bounded(MOST_BOUND)


@of_any_width
def attend(call: Call, sparsity: Sparsity) -> Tensor:
    """Computes the marked keys, and the share of the other blocks that `sparsity` asks for."""
    operands = prepare(*call.qkv, empty_output(call.q, "meta"), None)
    q, k, v, *_ = operands.tensors
    layout = q.shape, k.shape, *operands.strides, q.dtype, q.device
    pick = picks.get((f"sparse {sparsity.values}", q.get_device()), 0)
    chosen = sparsity.values, marked_in(call), pick
    if (sparse := _bound.get(key := (*layout, call.scale, *chosen))) is None:
        sparse = _bound[key] = _Sparse(call, operands, *chosen)
    with torch.autocast(q.device.type, enabled=False):
        return sparse(q, k, v, call, sparsity)
