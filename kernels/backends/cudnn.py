"""cuDNN, entered through its own operator so that no process-wide flag has to change."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...messages.message import Text, say
from ..call import Call, Runner
from ..contract import Kernel, Support
from ..layout import aligned, aligned_bias, expand_kv
from ..signature import Device, Signature
from ..torch_compat import cudnn_attention

NATIVE_GQA = torch.__version__ >= "2.8"


def attend(call: Call) -> Tensor:
    """Runs a call on cuDNN's operator."""
    q, k, v = call.qkv
    bias = call.mask.tensor
    if not NATIVE_GQA:
        k, v = expand_kv(k, v, q.shape[1])
    if bias is not None:
        bias = aligned_bias(bias, q, k.shape[2])
        bias = bias.expand(q.shape[0], bias.shape[1], q.shape[2], k.shape[2])
    inputs = map(aligned, (q, k, v))
    return cudnn_attention(*inputs, bias, False, 0.0, call.mask.causal, scale=call.scale)[0]


class Cudnn(Kernel):
    """cuDNN's exact attention."""

    name = "cudnn"
    about = say("about.cudnn")
    packages = ("torch",)
    support = Support(
        head_dims=range(8, 129, 8),
        masks=True,
        causal=True,
        gqa=True,
        custom_scale=True,
        min_q_len=16,  # shorter is decoding, where every call has a new length
    )
    slow_on_new_lengths = True  # it builds an execution plan for each, in about 0.1 s
    switch = "allow_cudnn"
    run_on = "H100"

    def load(self) -> str:
        return f"cuDNN {torch.backends.cudnn.version()}"

    def support_on(self, device: Device) -> Support:
        if device.arch == 90 and NATIVE_GQA:
            return replace(self.support, head_dims=range(8, 257, 8))
        return self.support

    def device_refusals(self, device: Device) -> list[Text]:
        reasons = super().device_refusals(device)
        if torch.__version__ < "2.5":
            reasons.append(say("refusal.torch_old", version=torch.__version__))
        return reasons

    def _shape_refusals(self, signature: Signature, support: Support) -> Iterator[Text]:
        yield from super()._shape_refusals(signature, support)
        if signature.kv_len == 1:
            yield say("refusal.one_key")

    def prepare(self, signature: Signature) -> Runner:
        return attend


def _in_fp16(call: Call) -> Tensor:
    return attend(call.replace(q=call.q.half(), k=call.k.half(), v=call.v.half())).float()


class CudnnFp16(Cudnn):
    """cuDNN on fp32 inputs rounded to fp16: quicker than the 8-bit kernels, and far closer."""

    name = "cudnn_fp16"
    about = say("about.cudnn_fp16")
    support = replace(Cudnn.support, dtypes=("float32",))
    quality = "quantised"
    bits = 11  # fp16's mantissa; values over 65504 overflow, so it is guarded as lossy

    def prepare(self, signature: Signature) -> Runner:
        return _in_fp16
