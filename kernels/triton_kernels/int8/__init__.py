"""Attention with 8-bit Q and K, over every key."""

import torch
from torch import Tensor

from ...bounded import Bounded
from ...call import NO_MASK, Call
from ...layout import additive_mask, unbroadcast
from ...segments import Segments, segments_of
from ...slicing import output_for
from ...tile_picks import picks
from .. import tiles
from ..launch import Launch, bind, ceil_div
from ..operands import Operands, causal_code, of_any_width, prepare, readable_offsets
from . import packing
from .packing import QUERY_TYPES, KeyBias, Packer, Source

MOST_BOUND = 256
SCRATCH_SHARE = 0.39  # of Q's size, so that the peak with the inputs is within a tenth of SDPA's
SMALLEST_SCRATCH = 48 * 2**20  # under this, slices cost more time than the memory is worth


class _Dense:
    """The launches for calls of one shape."""

    def __init__(self, call: Call, operands: Operands, values: str, pick: int) -> None:
        variant, arch = packing.VARIANTS[values], tiles.chip_of(call.q.device).arch
        purpose = "plain" if call.mask is NO_MASK else "masked"
        chosen = packing.tiles_for(variant, arch, call.q.shape[3], purpose, pick)
        segments = segments_of(call)
        packer = Packer(operands, variant, chosen, segments)
        source = packer.source(is_masked=call.mask.tensor is not None)
        scratch = max(SMALLEST_SCRATCH, call.q.nbytes * SCRATCH_SHARE)
        slices = packer.slices(source, scratch, packer.group * packer.q_len * (packer.width + 4))
        self.packer, self.source = packer, source
        self.half_sums, self.most_units = packing.sums_in_half(variant, arch), len(slices[0])
        self.launches = [
            (
                packer.bind_key_bias(units, call.scale) if source.is_masked else None,
                packer.bind_survey(units, source),
                packer.bind_queries(units, call.scale),
                packer.bind_pack(units, source),
                self._bind(units, source, call, segments),
            )
            for units in slices
        ]

    def _bind(self, units: range, source: Source, call: Call, segments: Segments | None) -> Launch:
        packer, (rows, keys, *_) = self.packer, self.packer.tiles
        row_blocks = ceil_div(packer.q_longest, rows)
        optional = torch.float32, torch.int32, torch.int32
        sizes = packer.kv_heads, packer.group, packer.q_len, packer.kv_len, source.blocks
        masks = source.is_masked, bool(segments), bool(segments) or call.mask.causal
        return bind(
            "dense_kernel",
            (row_blocks * packer.parts, len(units) * packer.group, 1),
            packer.tiles,
            packer.out_types(*optional, torch.float32, *QUERY_TYPES, *packer.packed_types),
            (*packer.strides[9:12], units.start, *sizes, row_blocks)
            + (causal_code(call.mask), packer.is_bfloat, packer.head_dim),
            (packer.width, *masks, rows, keys, self.half_sums),
        )

    def __call__(self, call: Call, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
        survey = self.packer.new_survey(self.most_units)
        queries = self.packer.new_queries(self.most_units)
        packed = self.packer.new_packed(self.most_units, self.source)
        unused, segments = survey.statistics, segments_of(call)
        mask, key_bias = unused, KeyBias(unused, unused, unused)
        if call.mask.tensor is not None:
            mask = _key_mask(call.mask.tensor, k)
            key_bias = self.packer.new_key_bias(self.most_units)
        _, bias, gains = key_bias
        offsets = readable_offsets(segments, q.device) if segments else (unused, unused)
        for weigh, look, round_queries, pack, attend in self.launches:
            if weigh:
                weigh(q, k, mask, key_bias)
            look(q, k, v, bias, *offsets, *survey)
            round_queries(q, offsets[0], survey.statistics, survey.signs, *queries)
            pack(k, v, bias, gains, offsets[1], unused, *survey, *packed)
            attend(out, bias, *offsets, survey.statistics, *queries, *packed)


def _key_mask(mask: Tensor, k: Tensor) -> Tensor:
    """Returns the mask as (batch, keys) in fp32."""
    mask = additive_mask(unbroadcast(mask)[:, 0, 0], torch.float32)
    mask = mask.expand(len(k), k.shape[2]).contiguous()
    return mask.clone() if mask.data_ptr() % 16 else mask


_bound: Bounded[tuple[object, ...], _Dense] = Bounded(MOST_BOUND)


@of_any_width
def attend(call: Call, values: str) -> Tensor:
    """Runs the variant that `values` names. A mask must be the same for every query and head."""
    operands = prepare(*call.qkv, output_for(call), None)
    q, k, v, out, _ = operands.tensors
    layout = q.shape, k.shape, *operands.strides, q.dtype, q.get_device()
    pick = picks.get((f"int8 {values}", q.get_device()), 0)
    key = *layout, call.mask.key(), call.scale, values, pick
    if (dense := _bound.get(key)) is None:
        dense = _bound[key] = _Dense(call, operands, values, pick)
    dense(call, q, k, v, out.view(torch.int16))
    return out
