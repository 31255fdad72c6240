"""cuDNN, entered through its own operator so that no process-wide flag has to change."""

from __future__ import annotations

import torch
from torch import Tensor

from ..base import Kernel, Support
from ..layout import aligned, aligned_bias, expand_kv
from ..signature import Device, Signature

NATIVE_GQA = torch.__version__ >= "2.8"


class Cudnn(Kernel):
    name = "cudnn"
    packages = ("torch",)
    support = Support(
        head_dims=range(8, 129, 8),
        masks=True,
        causal=True,
        gqa=True,
        custom_scale=True,
        min_q_len=16,  # shorter is decoding, where every call has a new length
    )
    plans_per_shape = True
    run_on = "H100"

    def load(self) -> str:
        return f"cuDNN {torch.backends.cudnn.version()}"

    def device_refusals(self, device: Device) -> list[str]:
        reasons = super().device_refusals(device)
        if torch.__version__ < "2.5":
            reasons.append(f"torch {torch.__version__} is older than 2.5")
        return reasons

    def _shape_refusals(self, call: Signature) -> list[str]:
        return super()._shape_refusals(call) + (["kv_len 1 is under 2"] if call.kv_len == 1 else [])

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float | None,
    ) -> Tensor:
        if not NATIVE_GQA:
            k, v = expand_kv(k, v, q.shape[1])
        if mask is not None:
            mask = aligned_bias(mask, q, k.shape[2])
            mask = mask.expand(q.shape[0], mask.shape[1], q.shape[2], k.shape[2])
        out: Tensor = torch._scaled_dot_product_cudnn_attention(
            aligned(q), aligned(k), aligned(v), mask, False, 0.0, causal, scale=scale
        )[0]
        return out
