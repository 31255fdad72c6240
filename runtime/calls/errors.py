"""Tells the kinds of exception apart."""

from __future__ import annotations

import re
from typing import NamedTuple

import torch

from ...kernels.signature import Signature

# CUDA's and HIP's whole descriptions, which torch, Triton and other libraries all pass on.
# A part is not enough: torch 2.11 ends every CUDA error with "enable device-side assertions".
_STICKY = re.compile(
    r"an illegal (memory access|instruction) was encountered|device-side assert triggered"
    r"|unspecified launch failure|the launch timed out and was terminated"
    r"|uncorrectable (ECC|NVLink) error|operation not supported on global/shared address space"
    r"|(^|(?<=: ))(misaligned address|invalid program counter|hardware stack error)"
)
_OUT_OF_RAM = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|_HOST_ALLOCATION_FAILED"
)
_OUT_OF_MEMORY = re.compile(
    rf"{_OUT_OF_RAM.pattern}|(^|: )out of memory|\b(cuda|hip|[gnx]pu|mlu|mps)\b.*out of memory"
    r"|allocation on device|_error_out_of_memory|_status_alloc_failed|_device_allocation_failed"
    # Intel, Apple and DirectML.
    r"|out_of_device_memory|invalid buffer size|not enough gpu video memory",
    re.IGNORECASE,
)
_DRIVER_LOG = "The CUDA driver logged these messages"  # which may be about earlier errors


class RestartNeeded(RuntimeError):
    """CUDA cannot recover in this process."""


class UnsupportedAttention(RuntimeError):
    """The chosen backend cannot run a call, and on_unsupported is "error"."""


def _found(pattern: re.Pattern[str], error: BaseException | str) -> str:
    found = pattern.search(str(error).partition(_DRIVER_LOG)[0])
    return found[0] if found else ""


def is_out_of_memory(error: BaseException) -> bool:
    typed = isinstance(error, torch.cuda.OutOfMemoryError | MemoryError)
    return typed or bool(_found(_OUT_OF_MEMORY, error))


def is_out_of_ram(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_found(_OUT_OF_RAM, error))


class Starved(NamedTuple):
    """An attention call whose lack of memory went on to its caller."""

    signature: Signature
    was_sliced: bool


def mark_starved(error: BaseException, call: Starved) -> None:
    """On the error itself, since ComfyUI survives some, as by tiling a VAE."""
    vars(error).setdefault("attention_router_call", call)


def starved_call(error: BaseException) -> Starved | None:
    return vars(error).get("attention_router_call")


def crash_in(error: BaseException | str) -> str:
    """CUDA's words for it, without the rest of a message that any node may have wrapped."""
    return _found(_STICKY, error)


def is_sticky(error: BaseException) -> bool:
    """After such an error every CUDA call in the process fails."""
    return bool(crash_in(error))
