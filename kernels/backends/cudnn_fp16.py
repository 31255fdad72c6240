"""fp32 inputs rounded to fp16 for cuDNN: quicker than the 8-bit kernels, and far closer."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from ...messages.message import say
from ..call import Call, Runner
from ..signature import Signature
from .cudnn import Cudnn, attend


def _in_fp16(call: Call) -> Tensor:
    return attend(call.replace(q=call.q.half(), k=call.k.half(), v=call.v.half())).float()


class CudnnFp16(Cudnn):
    name = "cudnn_fp16"
    about = say("about.cudnn_fp16")
    support = replace(Cudnn.support, dtypes=("float32",))
    quality = "quantised"
    bits = 11  # fp16's mantissa; values over 65504 overflow, so it is guarded as lossy

    def prepare(self, signature: Signature) -> Runner:
        return _in_fp16
