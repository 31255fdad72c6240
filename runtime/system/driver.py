"""Asks the NVIDIA driver directly, so that the answers do not depend on torch."""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from typing import Any, NamedTuple

_NAME_BYTES = 96


class Gpu(NamedTuple):
    """An NVIDIA card."""

    name: str
    arch: int  # compute capability without the dot: 86, 120


def _library(windows_name: str, other_name: str) -> Any:
    try:
        return ctypes.CDLL(windows_name if sys.platform == "win32" else other_name)
    except OSError:
        return None


@cache
def newest_cuda() -> tuple[int, int] | None:
    """Returns the newest CUDA that the driver supports, which is what nvidia-smi shows."""
    cuda, number = _library("nvcuda.dll", "libcuda.so.1"), ctypes.c_int()
    if cuda is None or cuda.cuDriverGetVersion(ctypes.byref(number)) or not number.value:
        return None
    return number.value // 1000, number.value % 1000 // 10


@cache
def _survey() -> tuple[str | None, tuple[Gpu, ...]]:
    nvml = _library("nvml.dll", "libnvidia-ml.so.1")
    if nvml is None or nvml.nvmlInit_v2():
        return None, ()
    text, count, found = ctypes.create_string_buffer(_NAME_BYTES), ctypes.c_uint(), []
    handle, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    nvml.nvmlSystemGetDriverVersion(text, _NAME_BYTES)
    number = text.value.decode(errors="replace")
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    for index in range(count.value):
        if not nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)):
            nvml.nvmlDeviceGetName(handle, text, _NAME_BYTES)
            nvml.nvmlDeviceGetCudaComputeCapability(
                handle, ctypes.byref(major), ctypes.byref(minor)
            )
            found.append(Gpu(text.value.decode(errors="replace"), major.value * 10 + minor.value))
    nvml.nvmlShutdown()
    return number or None, tuple(found)


def version() -> str | None:
    """Returns the driver's version, if there is a driver."""
    return _survey()[0]


def gpus() -> tuple[Gpu, ...]:
    """Lists the cards that the driver sees."""
    return _survey()[1]
