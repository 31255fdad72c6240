"""Launches Triton kernels with little work on the host, which bounds short calls."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    depth: int = 0  # channels per step or per program, in the kernels for wide heads


def jit(function: Callable[..., None]) -> Any:
    """triton.jit with no specialisation on integers, so that a new length never recompiles."""
    parameters = inspect.signature(function).parameters
    integers = [name for name, p in parameters.items() if p.annotation in (tl.int32, tl.int64)]
    return triton.jit(function, do_not_specialize=integers)


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


_compiled: dict[tuple[object, ...], tuple[Any, bool]] = {}


def launch(
    kernel: Any,
    grid: tuple[int, int, int],
    tiles: Tiles,
    tensors: tuple[Tensor, ...],
    numbers: tuple[float, ...],
    constants: tuple[object, ...],
) -> None:
    """Arguments are in the kernel's order, and every tensor is aligned to 16 bytes."""
    key = (id(kernel), tensors[0].get_device(), tiles, constants, *[t.dtype for t in tensors])
    known = _compiled.get(key)
    if known is not None:
        compiled, takes_constants = known
        compiled[grid](*tensors, *numbers, *(constants if takes_constants else ()))
        return
    arguments = (*tensors, *numbers, *constants)
    compiled = kernel[grid](*arguments, num_warps=tiles.warps, num_stages=tiles.stages)
    if compiled is not None:  # the interpreter compiles nothing
        _compiled[key] = compiled, len(compiled.src.signature) == len(arguments)
