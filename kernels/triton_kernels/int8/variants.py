"""How the weights are multiplied by V, and the tiles for each way on each chip."""

from typing import NamedTuple

import torch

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


def tiles_for(variant: Variant, arch: int, head_dim: int, purpose: str) -> Tiles:
    """For "plain", "masked" or "sparse" calls. Measured for sm90, and sized to fit for the rest."""
    if arch != 90:
        return Tiles(128, 64, warps=4 if head_dim <= 64 else 8, stages=3)
    if head_dim <= 64 and purpose == "plain":
        return Tiles(128, 128, warps=8, stages=3, registers=128)
    if variant.dtype == torch.float16:
        is_plain = purpose == "plain"
        return Tiles(128, 64, warps=8 if is_plain else 4, stages=3, registers=128 * is_plain)
    if purpose == "masked":  # a cap would make it spill
        return Tiles(64, 128, warps=4, stages=3)
    return Tiles(64, 128, warps=4, stages=3 if purpose == "sparse" else 2, registers=168)
