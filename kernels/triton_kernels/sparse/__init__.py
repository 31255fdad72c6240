"""8-bit attention over a share of the blocks of keys."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...bounded import Bounded
from ...call import Call
from ...layout import empty_output
from ...sparse.orders import SMALLEST_SCRATCH, Marked, count_of, marked_in, orders_for, pinned_count
from ...tile_picks import picks
from .. import tiles
from ..int8 import packing
from ..int8.packing import Packer, Source
from ..launch import Launch, Tiles, bind, ceil_div, remember
from ..operands import Operands, prepare
from .kmeans import Grouping
from .sparse_kernels import POOL, choose_kernel, rank_kernel, sparse_kernel

MOST_BOUND = 32
SCRATCH_SHARE = 0.45  # of Q. More than a dense call takes, since each slice has a slow tail
USUAL_COLUMNS = 1024  # the chooser is compiled again only for each doubling of this
FP32, INT32 = torch.float32, torch.int32


class _Slice(NamedTuple):
    units: range
    round_queries: Launch
    pack: Launch
    pack_means: Launch
    rank: Launch


class _Sparse:
    def __init__(
        self, call: Call, operands: Operands, values: str, marked: Marked, pick: int
    ) -> None:
        variant, arch = packing.VARIANTS[values], tiles.chip_of(call.q.device).arch
        chosen = packing.tiles_for(variant, arch, call.q.shape[3], "sparse", pick)
        packer = self.packer = Packer(operands, variant, chosen)
        self.half_sums, self.grouping = packing.sums_in_half(variant, arch), Grouping(packer)
        self.source = packer.source(is_grouped=True)
        self.blocks, self.whole = self.source.blocks, self.source.blocks - 1
        pair = packer.width // 4  # of a block's two means, in eights
        self.means = Source(
            (self.blocks * pair, 0, pair) * 2, 8, 1, self.blocks, self.blocks, POOL.value
        )
        self.row_blocks = ceil_div(packer.q_len, chosen.rows)
        self.columns = self.means.blocks * POOL.value
        self.pinned_rows = ceil_div(pinned_count(packer.q_len, marked.queries), chosen.rows)
        self.pinned_blocks = ceil_div(pinned_count(packer.kv_len, marked.keys), chosen.keys)
        self.marked_blocks = count_of(marked.keys) // chosen.keys
        more = 8 * packer.group * (self.row_blocks * self.columns + packer.q_len)
        more += 8 * packer.width * self.columns
        scratch = int(max(SMALLEST_SCRATCH, call.q.nbytes * SCRATCH_SHARE))
        # A slice has too few heads to fill the GPU with their survey, and all of it is small.
        self.look = packer.bind_survey(range(packer.units), self.source)
        self.slices = [
            _Slice(
                units,
                packer.bind_queries(units, call.scale, grouped=True),
                packer.bind_pack(units, self.source),
                packer.bind_pack(range(len(units)), self.means),
                self._bind_rank(units),
            )
            for units in packer.slices(self.source, more, scratch)
        ]

    def _bind_rank(self, units: range) -> Launch:
        packer = self.packer
        return bind(
            rank_kernel,
            (self.row_blocks, len(units) * packer.group, 1),
            packer.tiles._replace(warps=4, stages=2, registers=0),
            (packer.empty(0, dtype=torch.int8), FP32, torch.int8, FP32, FP32, FP32),
            (packer.group, packer.q_len, packer.kv_len),
            (packer.width, *packer.tiles[:2]),
        )

    def _choose(self, units: range, kept: int, table: Tensor, chosen: Tensor) -> None:
        most = max(USUAL_COLUMNS, 1 << (self.columns - 1).bit_length())
        bind(
            choose_kernel,
            (self.row_blocks, len(units) * self.packer.group, 1),
            Tiles(0, 0, warps=min(8, most // USUAL_COLUMNS), stages=1),
            (table, chosen),
            (self.columns, self.whole, kept, self.pinned_rows, self.pinned_blocks),
            (most, float(self.packer.tiles.keys.bit_length() - 1)),
        )(table, chosen)

    def _attend(self, units: range, kept: int, *tensors: Tensor) -> None:
        packer = self.packer
        sizes = units.start, packer.kv_heads, packer.group, packer.q_len, packer.kv_len
        bind(
            sparse_kernel,
            (self.row_blocks * len(units) * packer.group, 1, 1),
            packer.tiles,
            tensors,
            (*packer.strides[9:12], *sizes, kept, self.pinned_rows),
            (packer.unit, packer.head_dim, packer.width, *packer.tiles[:2], self.half_sums),
        )(*tensors)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, call: Call, keep: float) -> Tensor:
        packer, most = self.packer, len(self.slices[0].units)
        q_order, k_order = orders_for(call, partial(self.grouping, q, k))
        out, surveys = empty_output(call.q), packer.new_survey(packer.units)
        packed, pooled = packer.new_packed(most, self.source), packer.new_packed(most, self.means)
        queries = packer.new_queries(most)
        means = packer.empty(most, self.blocks, 2, packer.width, dtype=q.dtype)
        k_means, v_means = means.unbind(2)
        spreads = unused = packer.empty(most, self.blocks)
        table = packer.empty(most * packer.group, self.row_blocks, self.columns)
        chosen = torch.empty_like(table, dtype=INT32)
        kept = self.marked_blocks + round(keep * (self.whole - self.marked_blocks))
        kept = min(self.whole, max(self.pinned_blocks + 1, kept))
        self.look(q, k, v, unused, unused, unused, *surveys)
        for units, round_queries, pack, pack_means, rank in self.slices:
            survey = surveys.from_unit(units.start)
            round_queries(q, unused, q_order, survey.statistics, survey.signs, *queries)
            pack(k, v, *[unused] * 3, k_order, *survey, *packed, means, spreads)
            pack_means(k_means, v_means, *[unused] * 4, *survey, *pooled, unused, unused)
            rank(*queries, pooled.k_blocks, pooled.k_steps, spreads, table)
            self._choose(units, kept, table, chosen)
            self._attend(
                units,
                kept,
                out,
                q_order,
                table,
                chosen,
                survey.statistics,
                *queries,
                *packed,
                *pooled,
            )
        return out


_bound: Bounded[tuple[object, ...], _Sparse] = Bounded(MOST_BOUND)


def attend(call: Call, values: str, keep: float) -> Tensor:
    """Each block of queries computes the marked keys and that share of the rest."""
    operands = prepare(*call.qkv, empty_output(call.q, "meta"), None)
    q, k, v, *_ = operands.tensors
    layout = q.shape, k.shape, *operands.strides, operands.unit, q.dtype, q.device
    chosen = values, marked_in(call), picks.get((f"sparse {values}", q.get_device()), 0)
    if (sparse := _bound.get(key := (*layout, call.scale, *chosen))) is None:
        sparse = remember(_bound, key, _Sparse(call, operands, *chosen))
    return sparse(q, k, v, call, keep)
