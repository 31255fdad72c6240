"""Tells the kinds of exception apart."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ...kernels.signature import Signature

_STICKY = (
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "unspecified launch failure",
    "device-side assert",
    "launch timed out",
    "invalid program counter",
    "hardware stack error",
)
_OUT_OF_RAM = ("can't allocate memory", "defaultcpuallocator: not enough memory")
_OUT_OF_MEMORY = (
    *_OUT_OF_RAM,
    *("out of memory", "_status_alloc_failed"),
    *(
        "out_of_device_memory",
        "invalid buffer size",
        "not enough gpu video memory",
    ),  # Intel, Apple, DirectML
)


class RestartNeeded(RuntimeError):
    """CUDA cannot recover in this process."""


class UnsupportedAttention(RuntimeError):
    """The chosen backend cannot run a call, and on_unsupported is "error"."""


def is_out_of_memory(error: BaseException) -> bool:
    typed = isinstance(error, torch.cuda.OutOfMemoryError | MemoryError)
    return typed or any(text in str(error).lower() for text in _OUT_OF_MEMORY)


def is_out_of_ram(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(text in str(error).lower() for text in _OUT_OF_RAM)


class Starved(NamedTuple):
    """An attention call whose lack of memory went on to its caller."""

    signature: Signature
    was_sliced: bool


def mark_starved(error: BaseException, call: Starved) -> None:
    """On the error itself, since ComfyUI survives some, as by tiling a VAE."""
    vars(error).setdefault("attention_router_call", call)


def starved_call(error: BaseException) -> Starved | None:
    return vars(error).get("attention_router_call")


def crash_in(error: BaseException) -> str:
    """CUDA's words for it, without the rest of a message that any node may have wrapped."""
    return next((text for text in _STICKY if text in str(error)), "")


def is_sticky(error: BaseException) -> bool:
    """After such an error every CUDA call in the process fails."""
    return bool(crash_in(error))
