"""Tells the kinds of exception apart."""

from __future__ import annotations

import torch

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
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "_status_alloc_failed")


class RestartNeeded(RuntimeError):
    """CUDA cannot recover in this process."""


class UnsupportedAttention(RuntimeError):
    """The chosen backend cannot run a call, and on_unsupported is "error"."""


def is_out_of_memory(error: BaseException) -> bool:
    typed = isinstance(error, torch.cuda.OutOfMemoryError | MemoryError)
    return typed or any(text in str(error).lower() for text in _OUT_OF_MEMORY)


def crash_in(error: BaseException) -> str:
    """CUDA's words for it, without the rest of a message that any node may have wrapped."""
    return next((text for text in _STICKY if text in str(error)), "")


def is_sticky(error: BaseException) -> bool:
    """After such an error every CUDA call in the process fails."""
    return bool(crash_in(error))
