"""xformers' memory-efficient attention."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

from torch import Tensor

from .. import installed
from ..base import HALF, Kernel, Support
from ..layout import aligned, aligned_bias, expand_kv


@cache
def _ops() -> Any:
    ops = importlib.import_module("xformers.ops")
    if not hasattr(ops, "memory_efficient_attention"):
        raise ImportError("xformers.ops has no memory_efficient_attention")
    return ops


class Xformers(Kernel):
    name = "xformers"
    packages = ("xformers",)
    support = Support(
        dtypes=(*HALF, "float32"),
        head_dims=range(8, 513, 8),
        min_arch=60,
        masks=True,
        causal=True,
        causal_unequal=True,
        gqa=True,
        custom_scale=True,
    )
    run_on = "H100"

    def load(self) -> str:
        _ops()
        return installed.version("xformers")

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float | None,
    ) -> Tensor:
        k, v = expand_kv(k, v, q.shape[1])
        bias = _ops().LowerTriangularMask() if causal else None
        if mask is not None:
            bias = aligned_bias(mask, q, k.shape[2]).expand(*q.shape[:3], k.shape[2])
        q, k, v = (aligned(tensor).transpose(1, 2) for tensor in (q, k, v))
        out: Tensor = _ops().memory_efficient_attention(q, k, v, attn_bias=bias, scale=scale)
        return out.transpose(1, 2)
