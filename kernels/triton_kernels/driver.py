"""Loads and launches cubins through the CUDA driver, which every NVIDIA install has."""

import ctypes
import struct
import sys
import threading
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache
from operator import methodcaller
from typing import Any, NamedTuple

MOST_SHARED_OF_DEVICE, MOST_SHARED_OF_FUNCTION, PREFER_SHARED = 97, 8, 1  # from cuda.h
USUAL_SHARED_BYTES = 48 * 1024
SLOTS = {"P": "Q", "i": "i4x", "q": "q", "f": "f4x"}  # each argument lies in eight bytes
# Triton adds up to two scratch pointers, which stay null. The driver reads those that it needs.
SCRATCH_POINTERS = 2


class Cubin(NamedTuple):
    """A compiled kernel, and what its launch needs."""

    code: bytes
    parameters: str  # in the letters of `struct`
    warps: int
    shared: int


class TooLarge(RuntimeError):
    """A kernel needs more shared memory than the GPU has."""


@cache
def library() -> Any:
    """Loads the driver. ctypes passes a bare int as 32 bits, so each handle is a c_void_p."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _check(status: int) -> None:
    """Raises in CUDA's own words, by which the guards know a crash or an OOM."""
    if status:
        text = c_char_p(b"")
        library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA driver error {status}: {(text.value or b'unknown').decode()}")


class Function:
    """A kernel that is loaded on one GPU, in the primary context, which torch uses too."""

    def __init__(self, name: str, cubin: Cubin, index: int) -> None:
        cuda, device, most, module = library(), c_int(), c_int(), c_void_p()
        self._cubin, self._context, self._handle = cubin, c_void_p(), c_void_p()
        _check(cuda.cuDeviceGet(byref(device), index))
        _check(cuda.cuDeviceGetAttribute(byref(most), MOST_SHARED_OF_DEVICE, device))
        if cubin.shared > most.value:
            raise TooLarge(f"{name} needs {cubin.shared} bytes of shared memory, of {most.value}")
        _check(cuda.cuDevicePrimaryCtxRetain(byref(self._context), device))
        _check(cuda.cuCtxPushCurrent_v2(self._context))
        try:
            _check(cuda.cuModuleLoadData(byref(module), cubin.code))
            _check(cuda.cuModuleGetFunction(byref(self._handle), module, name.encode()))
            if cubin.shared > USUAL_SHARED_BYTES:
                _check(cuda.cuFuncSetCacheConfig(self._handle, PREFER_SHARED))
                _check(cuda.cuFuncSetAttribute(self._handle, MOST_SHARED_OF_FUNCTION, cubin.shared))
        finally:
            cuda.cuCtxPopCurrent_v2(None)

    def launcher(
        self, grid: tuple[int, int, int], numbers: tuple[float, ...], stream_now: Callable[[], int]
    ) -> Callable[..., None]:
        """Returns a function that launches it on the stream of the moment, from any thread."""
        if 0 in grid:
            return lambda *tensors, changing=(): None
        cubin, context, cuda = self._cubin, self._context, library()
        slots = [SLOTS[code] for code in cubin.parameters]
        given = struct.Struct("<" + "".join(slots[: len(slots) - len(numbers)]))
        values = (ctypes.c_uint64 * (len(slots) + SCRATCH_POINTERS))()
        struct.pack_into("<" + "".join(slots[given.size // 8 :]), values, given.size, *numbers)
        first = ctypes.addressof(values)
        pointers = (c_void_p * len(values))(*range(first, first + ctypes.sizeof(values), 8))
        fixed = self._handle, *grid, 32 * cubin.warps, 1, 1, cubin.shared
        push, run, pop = cuda.cuCtxPushCurrent_v2, cuda.cuLaunchKernel, cuda.cuCtxPopCurrent_v2
        lock, address = threading.Lock(), methodcaller("data_ptr")

        def launch(*tensors: Any, changing: tuple[float, ...] = ()) -> None:
            stream = c_void_p(stream_now())
            with lock:  # the driver copies the values before it returns
                given.pack_into(values, 0, *map(address, tensors), *changing)
                # This thread's current context may be another GPU's, or none.
                if not (status := push(context)):
                    status = run(*fixed, stream, pointers, None)
                    pop(None)
            if status:
                _check(status)

        return launch
