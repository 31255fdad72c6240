"""Launches the kernels with little work on the host, which bounds short calls.

A shipped cubin comes first, and Triton compiles only the others. The CUDA driver launches both.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_compat
from . import cubins, driver
from .cubins import Variant

Launch = Callable[..., None]  # takes the kernel's tensors, and any numbers that are `changing`


class Tiles(NamedTuple):
    """A kernel's block sizes and launch options."""

    rows: int
    keys: int
    warps: int
    stages: int
    depth: int = 0  # channels per step or per program, in the kernels for wide heads
    registers: int = 0  # a cap for each thread, so that one more program fits on a processor


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def _compiler() -> Any:
    return import_module(".compiler", __package__)


@cache
def _function(variant: Variant, index: int) -> driver.Function:
    major, minor = torch.cuda.get_device_capability(index)
    arch = major * 10 + minor
    cubin = cubins.shipped(arch).cubins.get(variant.name) or _compiler().compiled(variant, arch)
    return driver.Function(variant.kernel, cubin, index)


def launcher(
    variant: Variant, device: torch.device, grid: tuple[int, int, int], numbers: tuple[float, ...]
) -> Launch:
    """Loads a variant, and fixes its grid and its last arguments."""
    if device.type == "cuda":
        stream = partial(torch_compat.raw_stream, device.index)
        return _function(variant, device.index).launcher(grid, numbers, stream)
    interpreted, rest = _compiler().source_of(variant.kernel)[grid], (*numbers, *variant.constants)
    return lambda *tensors, changing=(): interpreted(*tensors, *changing, *rest)


def bind(
    kernel: str,
    grid: tuple[int, int, int],
    tiles: Tiles,
    like: tuple[Tensor | torch.dtype, ...],
    numbers: tuple[float, ...],
    constants: tuple[object, ...],
) -> Launch:
    """Fixes all of a kernel's arguments but its tensors, and any numbers before `numbers`.

    `like` gives the tensors' dtypes, and starts with a tensor on their device. Each must be aligned
    to 16 bytes. No length may be among the constants, since each set of those is another cubin.
    """
    assert isinstance(like[0], Tensor)
    dtypes = (item.dtype if isinstance(item, Tensor) else item for item in like)
    pointers = tuple(cubins.TYPES[dtype] for dtype in dtypes)
    variant = Variant(kernel, pointers, constants, tiles.warps, tiles.stages, tiles.registers)
    return launcher(variant, like[0].device, grid, numbers)
