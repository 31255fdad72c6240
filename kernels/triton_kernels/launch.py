"""Launches Triton kernels with little work on the host, which bounds short calls."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import torch_compat
from ..bounded import Bounded

Launch = Callable[..., None]  # takes the kernel's tensors, and any numbers that are `changing`
Bound = TypeVar("Bound")


class Tiles(NamedTuple):
    """A kernel's block sizes and launch options."""

    rows: int
    keys: int
    warps: int
    stages: int
    depth: int = 0  # channels per step or per program, in the kernels for wide heads
    registers: int = 0  # a cap for each thread, so that one more program fits on a processor


def jit(function: Callable[..., None]) -> Any:
    """triton.jit with no specialisation on integers, so that a new length never recompiles."""
    parameters = inspect.signature(function).parameters
    integers = [name for name, p in parameters.items() if p.annotation in (tl.int32, tl.int64)]
    return triton.jit(function, do_not_specialize=integers)


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


_compiled: dict[tuple[object, ...], Any] = {}
_is_compile_only = ContextVar("is_compile_only", default=False)


@contextmanager
def compile_only(threads: int) -> Iterator[None]:
    """Makes the calls in its block launch nothing, and compiles their kernels side by side.

    It needs Triton 3.5, whose caches are unfit for use after an error in here.
    """
    token = _is_compile_only.set(True)
    try:
        with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool):
            yield
    finally:
        _is_compile_only.reset(token)


def remember(known: Bounded[Any, Bound], key: object, bound: Bound) -> Bound:
    """Keeps launches for later calls of the same shapes, but not those of compile_only()."""
    if not _is_compile_only.get():
        known[key] = bound
    return bound


def bind(
    kernel: Any,
    grid: tuple[int, int, int],
    tiles: Tiles,
    like: tuple[Tensor | torch.dtype, ...],
    numbers: tuple[float, ...],
    constants: tuple[object, ...],
    changing: tuple[float, ...] = (),
) -> Launch:
    """Fixes all but the tensors, which must be aligned to 16 bytes, and the numbers that follow
    them, of which `changing` are examples. `like` starts with a tensor."""
    if not isinstance(kernel, triton.JITFunction):  # the interpreter
        return lambda *tensors, changing=(): kernel[grid](*tensors, *changing, *numbers, *constants)
    dtypes = [item.dtype if isinstance(item, Tensor) else item for item in like]
    device = like[0].get_device() if isinstance(like[0], Tensor) else -1
    key = (id(kernel), device, tiles, constants, *dtypes)
    if key not in _compiled:
        options = {"grid": grid, "num_warps": tiles.warps, "num_stages": tiles.stages}
        options["enable_fp_fusion"] = True  # the default up to Triton 3.9, which warns of a change
        options |= {"maxnreg": tiles.registers} if tiles.registers else {}
        compiled = kernel.warmup(*dtypes, *changing, *numbers, *constants, **options)
        if not _is_compile_only.get():
            _compiled[key] = compiled
    if _is_compile_only.get():
        return lambda *tensors, changing=(): None
    return _launcher(_compiled[key], grid, device, len(like) + len(changing), numbers, constants)


def _launcher(
    compiled: Any,
    grid: tuple[int, int, int],
    device: int,
    given_count: int,
    numbers: tuple[float, ...],
    constants: tuple[object, ...],
) -> Launch:
    takes_constants = len(compiled.src.signature) > given_count + len(numbers)  # from Triton 3.3
    rest = numbers + constants if takes_constants else numbers
    run, stream_of, address = compiled[grid], torch_compat.raw_stream, Tensor.data_ptr
    # Given a tensor in place of its address, Triton asks the driver about it on every launch.
    return lambda *tensors, changing=(): run(
        *map(address, tensors), *changing, *rest, stream=stream_of(device)
    )


@cache
def start_triton() -> None:
    """Does the slow part of a process's first launch: Triton hashes itself and loads a driver."""
    triton.runtime.driver.active.get_current_target()
    for module in ("triton.runtime.cache", "triton.compiler.compiler"):  # it moved in 3.5
        getattr(importlib.import_module(module), "triton_key", bool)()
