"""The backends. To add one, write its file in backends/ and add a line at the end of this table."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .contract import Kernel

# Text, not classes, so that the settings and the doctor can read the names without torch.
ADAPTERS = {
    "sage": "sage.Sage",
    "triton": "own.Triton",
    "kitchen": "kitchen.Kitchen",
    "flash": "flash.Flash",
    "xformers": "xformers.Xformers",
    "cudnn": "cudnn.Cudnn",
    "cudnn_fp16": "cudnn.CudnnFp16",
    "sage3": "sage.Sage3",
    "sage_fp16_cuda": "sage.SageFp16Cuda",
    "sage_fp16_triton": "sage.SageFp16Triton",
    "sage_fp8": "sage.SageFp8",
    "int8": "own.Int8",
    "sparse": "own.Sparse",
    "int8_pv_fp16": "own.Int8PvFp16",
    "int8_pv_int8": "own.Int8PvInt8",
    "int8_pv_fp8": "own.Int8PvFp8",
    "sparse_kitchen": "kitchen.SparseKitchen",
}
UNNAMED = ("sparse_kitchen",)  # users choose `sparse`, which runs on it where that is best


def all_kernels() -> list[Kernel]:
    """Makes one of each backend. No attention library is imported until a kernel's load()."""
    places = (place.split(".") for place in ADAPTERS.values())
    return [
        getattr(importlib.import_module(f".backends.{module}", __package__), adapter)()
        for module, adapter in places
    ]
