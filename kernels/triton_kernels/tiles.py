"""Tile sizes by chip and class of shape: measured on sm90, with its own instructions or others'."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

import torch

from .driver import TooLarge
from .launch import Tiles

Choice = TypeVar("Choice")
Bound = TypeVar("Bound")
ON_MMA_SYNC = Tiles(128, 32, 4, 2), Tiles(128, 32, 4, 3), Tiles(128, 32, 8, 3)
SMALLEST = Tiles(16, 16, warps=2, stages=1)


class Chip(NamedTuple):
    """What of a GPU the tile sizes depend on."""

    arch: int
    processors: int


@cache
def chip_of(device: torch.device) -> Chip:
    """Describes a device."""
    if device.type != "cuda":  # Triton's interpreter
        return Chip(86, 28)
    properties = torch.cuda.get_device_properties(device)
    return Chip(properties.major * 10 + properties.minor, properties.multi_processor_count)


def width_for(head_dim: int) -> int:
    """Rounds a head's channels up to a tile's, which are a power of two."""
    return max(64, 1 << (head_dim - 1).bit_length())


@cache
def exact_tiles(
    chip: Chip, purpose: str, width: int, size: int, mask_bytes: int, pick: int = 0
) -> list[Tiles]:
    """Lists tiles, best first. `size` is bytes per element; `mask_bytes`, a dense mask's."""
    row_bytes = width * size
    if purpose == "decode":
        best = Tiles(16, 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16, 4, 2)
    elif purpose == "repair":
        # Nearly every program only reads its tile and leaves, so many must fit on a processor.
        best = Tiles(64 if row_bytes <= 512 else 32, 32 if row_bytes <= 256 else 16, 4, 1)
    elif purpose == "long check" and chip.arch == 90 and row_bytes == 256 and not mask_bytes:
        best = Tiles(128, 64, 8, 3)
    elif purpose in ("check", "long check"):
        is_light = row_bytes <= 256 and not mask_bytes
        best = Tiles(64 if row_bytes <= 512 else 32, 64 if is_light else 16, 4, 2)
    elif chip.arch == 90 and purpose == "halved" and width <= 128:
        best = Tiles(128, 64, 8, 2, registers=128 if width <= 64 else 0)
    elif chip.arch == 90 and size == 4:
        best = (
            Tiles(128, 64, 8, 2 if mask_bytes else 3)
            if width <= 64
            else Tiles(64, 32, 4, 2 if width <= 128 else 1)
        )
    elif chip.arch == 90 and width < 128:
        best = Tiles(128, 64, 8, 3, registers=0 if purpose == "masked" else 128)
    elif chip.arch == 90 and width == 128:
        best = (
            Tiles(64, 64, 4, 2 if mask_bytes else 3)
            if purpose in ("masked", "short")
            else Tiles(128, 128, 8, 3)
        )
    elif chip.arch == 90:
        best = Tiles(128, 32, 8, 2)
    elif width == 128 and size == 2 and not mask_bytes:
        best = ON_MMA_SYNC[pick]
    elif row_bytes <= 256 and size == 2:
        best = Tiles(128, 32 if mask_bytes else 64, 4 if width <= 64 else 8, 2)
    else:
        best = (
            Tiles(64, 32, 4, 2)
            if row_bytes <= 256 or (size == 2 and not mask_bytes)
            else Tiles(32, 16, 4, 2)
        )
    return [best, best._replace(stages=max(1, best.stages - 1)), Tiles(32, 32, 4, 1), SMALLEST]


@cache
def wide_tiles(chip: Chip, size: int, head_dim: int) -> list[tuple[Tiles, Tiles]]:
    """Lists pairs of tiles for the weights kernel and the values kernel, best first."""
    modest = Tiles(64, 64, 4, 2, depth=32), Tiles(64, 32, 4, 2, depth=128)
    if size == 4:
        return [modest]
    if chip.arch == 90:
        depth = 128 if 256 < head_dim <= 384 else 256
        return [(Tiles(128, 128, 8, 3, depth=64), Tiles(128, 64, 8, 4, depth=depth)), modest]
    return [(Tiles(128, 128, 8, 3, depth=32), Tiles(128, 32, 4, 3, depth=128)), modest]


def with_tiles_that_fit(bound_with: Callable[[Choice], Bound], choices: Sequence[Choice]) -> Bound:
    """Binds the first choice that fits, as Triton's releases differ in their shared memory."""
    for choice in choices[:-1]:
        try:
            return bound_with(choice)
        except TooLarge:
            continue
    return bound_with(choices[-1])
