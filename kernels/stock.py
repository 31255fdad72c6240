"""Which of torch's own kernels would run a call without the router, and the layout it gives."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .contract import HALF
from .layout import Layout
from .signature import Device, Signature

HAS_GQA = torch.__version__ >= "2.5"
EFFICIENT_HAS_GQA = torch.__version__ >= "2.14"
LAYOUTS: dict[str, Layout] = {
    "flash": "like the query",
    "cudnn": "like the query",
    "efficient": "tokens first",
    "math": "heads first",
}
WITHOUT_CUDNN = ("flash", "efficient", "math")


def torchs_order(device: Device) -> tuple[str, ...]:
    """Lists torch's kernels in its own order. cuDNN behind the math kernel is never reached."""
    return ("cudnn", *WITHOUT_CUDNN) if device.prefers_cudnn else WITHOUT_CUDNN


def _widths(signature: Signature) -> tuple[int, int]:
    return signature.head_dim, signature.value_dim or signature.head_dim


def flash_takes(signature: Signature) -> bool:
    """Says whether torch's flash kernel takes the call."""
    return (
        signature.device.has_flash
        and signature.dtype in HALF
        and signature.mask is None
        and signature.head_dim <= 256
        and signature.value_dim is None
        and (HAS_GQA or not signature.grouped)
        and (not signature.causal or signature.q_len == signature.kv_len)
    )


def _cudnn_takes(signature: Signature) -> bool:
    widest = 256 if signature.device.arch == 90 else 128
    return (
        signature.device.arch >= 80
        and signature.dtype in HALF
        and signature.kv_len > 1
        and all(width <= widest and not width % 8 for width in _widths(signature))
    )


def efficient_takes(signature: Signature) -> bool:
    """Says whether torch's memory-efficient kernel takes the call."""
    unit = 4 if signature.dtype == "float32" else 8
    return (
        signature.dtype in (*HALF, "float32")
        and (signature.dtype != "bfloat16" or signature.device.arch >= 80)
        and not any(width % unit for width in _widths(signature))
        and (EFFICIENT_HAS_GQA or not signature.grouped)
    )


_TAKES = {"flash": flash_takes, "cudnn": _cudnn_takes, "efficient": efficient_takes}


def first_to_take(signature: Signature, order: Sequence[str]) -> str:
    """Names the first of these kernels that takes the call on an NVIDIA GPU, as LAYOUTS does."""
    for name in () if signature.malformed else order:
        if name not in _TAKES or _TAKES[name](signature):
            return name
    return "math"
