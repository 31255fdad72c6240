"""fp32 inputs rounded to fp16 for cuDNN: quicker than the 8-bit kernels, and far closer."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from .cudnn import Cudnn


class CudnnFp16(Cudnn):
    name = "cudnn_fp16"
    support = replace(Cudnn.support, dtypes=("float32",))
    bits = 11  # fp16's mantissa; values over 65504 overflow, so it is guarded as lossy

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float | None,
    ) -> Tensor:
        return super().run(q.half(), k.half(), v.half(), mask, causal, scale).float()
