"""What can differ between calls whose Q, K and mask have the same shapes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.autograd import forward_ad

from ...kernels.call import Call
from ...kernels.signature import Signature
from ...messages.message import Message, say
from .caller import Caller

_C: Any = torch._C
_pre_dispatch_modes = torch._ops._len_torch_dispatch_stack_pre_dispatch

SIDE_STREAM, CAPTURING = "side stream", "capturing"
NEEDS_GRADIENTS = say("irregular.gradients")
_ON_DIFFERENT_DEVICES = say("irregular.devices")
_TRACED = say("irregular.traced")
_KERNELS_CHOSEN = say("irregular.kernels_chosen")
# Any of the above; and an unusual V or dtype.
ExecutionMode = tuple[object, ...]


def is_transformed() -> bool:
    return bool(_C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def execution_mode_of(call: Call, caller: Caller) -> ExecutionMode:
    """Returns what is unusual about this call. That is most often nothing, and then quick."""
    q, k, v, mask = call.q, call.k, call.v, call.mask.tensor
    found: ExecutionMode = ()
    index = q.get_device()
    if v.shape != k.shape or not q.dtype is k.dtype is v.dtype or type(call.gqa) is not bool:
        found += ((v.shape, k.dtype, v.dtype, type(call.gqa)),)
    if _C.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors):
        found += (NEEDS_GRADIENTS,)
    if not index == k.get_device() == v.get_device() or (
        mask is not None and mask.get_device() != index
    ):
        found += (_ON_DIFFERENT_DEVICES,)
    if (
        _C._is_tracing()
        or _C._len_torch_dispatch_stack()
        or _pre_dispatch_modes()
        or is_transformed()
    ):
        found += (_TRACED,)
    if caller.kind == "direct" and not (
        _C._get_mem_efficient_sdp_enabled()
        and _C._get_math_sdp_enabled()
        and _C._get_flash_sdp_enabled()
    ):
        found += (_KERNELS_CHOSEN,)
    if index >= 0 and q.is_cuda and _C._cuda_getCurrentRawStream(index):
        found += (CAPTURING if torch.cuda.is_current_stream_capturing() else SIDE_STREAM,)
    return found


def under(signature: Signature, found: ExecutionMode) -> Signature:
    if not found:
        return signature
    reasons = (each for each in found if isinstance(each, Message))
    return replace(
        signature,
        side_stream=SIDE_STREAM in found,
        capturing=CAPTURING in found,
        irregular=(*signature.irregular, *reasons),
    )
