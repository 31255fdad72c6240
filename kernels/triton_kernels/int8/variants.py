"""How the weights are multiplied by V, and the tiles for each way on each chip."""

from typing import NamedTuple

import torch

from ... import tile_picks
from ..launch import Tiles

# GeForce cards multiply twice as fast when they sum in fp16.
HALF_SUM_ARCHS = (86, 89, 120)


class Variant(NamedTuple):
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
    """With 32 rows each, four warps read K and V from shared memory half as often as eight. And
    with fewer rows than channels, Triton would pass the weights through there too."""
    two, three = Tiles(128, 64, warps=4, stages=2), Tiles(128, 64, warps=4, stages=3)
    if variant.dtype == torch.float16:  # a third stage leaves GeForce room for one program
        return two, three, three._replace(warps=8)
    return three, two, three._replace(warps=8, registers=128)


def tiles_for(variant: Variant, arch: int, head_dim: int, purpose: str, pick: int = 0) -> Tiles:
    """For "plain", "masked" or "sparse" calls."""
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
