"""comfy-kitchen's INT8 attention, which ships with ComfyUI and needs no Triton."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import installed
from ..base import EIGHT_BIT_TOLERANCE, HALF, Kernel, Support
from ..layout import aligned, unbroadcast
from ..signature import Device


@cache
def _library() -> Any:
    return importlib.import_module("comfy_kitchen")


class Kitchen(Kernel):
    name = "kitchen"
    packages = ("comfy_kitchen",)
    support = Support(
        dtypes=(*HALF, "float32"),
        head_dims=range(1, 257),
        min_arch=75,
        masks=True,
        gqa=True,
        custom_scale=True,
    )
    bits = 8
    tolerance = EIGHT_BIT_TOLERANCE
    run_on = "H100"

    def load(self) -> str:
        _library()
        return installed.version("comfy_kitchen")

    def device_refusals(self, device: Device) -> list[str]:
        reasons = super().device_refusals(device)
        if reasons:
            return reasons
        if not hasattr(_library(), "int8_attention"):
            return [f"comfy-kitchen {self.load()} has no attention kernel, which came with 0.2.29"]
        if not _library().int8_attention_is_available(torch.device("cuda", device.index)):
            return [f"comfy-kitchen {self.load()} is installed without a working CUDA extension"]
        return []

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float | None,
    ) -> Tensor:
        mask = None if mask is None else unbroadcast(mask)
        q, k, v = aligned(q), aligned(k), aligned(v)
        out: Tensor = _library().int8_attention(q, k, v, scale=scale, attn_mask=mask)
        return out
