"""Calls that torch refuses although they can mean only one thing."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...kernels.call import Bias, Call
from ...kernels.layout import additive_mask
from ...messages.message import Text, say
from ..calls.describe import dtype_name, has_plain_tensors
from ..calls.errors import RestartNeeded, UnsupportedAttention, is_out_of_memory, is_sticky
from ..calls.origin import Origin
from ..system.findings import brief
from .plan import Plan

_NO_KERNEL = ("No available kernel", "No viable backend")
_USUAL_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
KERNEL_LIST = say("fixup.kernel_list")


class Mended(NamedTuple):
    call: Call
    faults: tuple[Text, ...]  # what torch objected to
    allowed: list[SDPBackend] | None = None  # torch's kernels, where the fault lay in those

    def kernels(self) -> AbstractContextManager[object]:
        return sdpa_kernel(self.allowed) if self.allowed else nullcontext()

    def origin_from(self, origin: Origin) -> Origin:
        """Only the router has the mended call, so no function of the caller's can run it."""
        no_lossy = say("exact.caller") if self.allowed else ""
        return origin.without_models_function().but(
            mended=self.faults, no_lossy=no_lossy or origin.no_lossy, wrapper="", routed_only=True
        )


def mended_mask(mask: Tensor, q: Tensor) -> tuple[Tensor, list[Text]]:
    """An integer mask stays as it is: it may mark the keys to keep, to drop, or be a bias."""
    faults: list[Text] = []
    are_floats = mask.is_floating_point() and q.is_floating_point()
    if are_floats and mask.dtype not in (q.dtype, torch.float32):
        faults.append(say("fixup.mask_dtype", mask=dtype_name(mask.dtype), q=dtype_name(q.dtype)))
        mask = additive_mask(mask, q.dtype)
    if mask.device != q.device and not mask.is_meta:
        faults.append(say("fixup.mask_device", mask=mask.device, q=q.device))
        mask = mask.to(q.device)
    surplus = mask.ndim - q.ndim
    if mask.ndim < 2 or (surplus > 0 and mask.shape[:surplus].numel() == 1):
        faults.append(say("fixup.mask_rank", rank=mask.ndim))
        mask = mask.reshape(mask.shape[surplus:] if surplus > 0 else (1, -1))
    return mask, faults


def _is_fused_kernels_fault(plan: Plan, error: Exception) -> bool:
    """On AMD and Intel, torch picks kernels that then fail on some cards, drivers and shapes."""
    signature, device = plan.signature, plan.signature.device
    if device.is_nvidia or not device.is_gpu or signature.malformed or plan.slices is None:
        return False
    return not (isinstance(error, RestartNeeded) or is_sticky(error) or is_out_of_memory(error))


def mend(call: Call, plan: Plan, error: Exception) -> Mended | None:
    """None where torch's error stands."""
    if not has_plain_tensors(call) or isinstance(error, UnsupportedAttention):
        return None
    if type(call.mask) is Bias:
        mask, faults = mended_mask(call.mask.tensor, call.q)
        if faults:
            return Mended(call.replace(mask=Bias(mask)), tuple(faults))
    if not torch.backends.cuda.math_sdp_enabled() and any(x in str(error) for x in _NO_KERNEL):
        return Mended(call, (KERNEL_LIST,), _USUAL_KERNELS)
    if _is_fused_kernels_fault(plan, error):
        return Mended(call, (say("fixup.fused_kernel", error=brief(error)),), [SDPBackend.MATH])
    return None
