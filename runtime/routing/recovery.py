"""Other ways to run a call on torch, once torch has refused it or run out of memory."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...kernels.backends import sdpa
from ...kernels.call import Bias, Call
from ...kernels.layout import Layout, additive_mask
from ...kernels.signature import Signature
from ...kernels.torch_compat import without_autocast
from ...messages.message import Text, say
from ..calls.describe import dtype_name
from ..calls.errors import RestartNeeded, UnsupportedAttention, is_out_of_memory, is_sticky
from ..guards.outcomes import OOM, Failure, Fault
from ..system.findings import brief
from ..system.host import Host

# With more slices than the last, the wait would be worse than the error.
SLICE_COUNTS = (8, 64, 512, 4096, 32768)
_NO_KERNEL = ("No available kernel", "No viable backend")
_NO_DTYPE = re.compile(
    r"BLAS_STATUS_(NOT_SUPPORTED|ARCH_MISMATCH)|no kernel image|not implemented for '(BF|Half)"
    r"|(bfloat16|bf16|float16|fp16|half)\b.*(not|only) supported|not support (bfloat16|bf16|half)",
    re.I,
)
_KERNELS_AFTER = {
    Fault.NO_KERNEL: [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
    Fault.FUSED_KERNEL: [SDPBackend.MATH],
}


def normalized_mask(mask: Tensor, q: Tensor) -> tuple[Tensor, list[Text]]:
    """Returns the mask as torch takes it, and what was wrong with it.

    An integer mask stays as it is: it may mark the keys to keep, to drop, or be a bias.
    """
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


def causes_of(error: Exception, call: Call) -> Iterator[Failure]:
    """Yields each fault that could explain an error of torch's, the likeliest first."""
    if isinstance(error, RestartNeeded | UnsupportedAttention) or is_sticky(error):
        return
    if is_out_of_memory(error):
        yield OOM
        return
    if type(call.mask) is Bias and type(call.mask.tensor) is Tensor:
        if faults := normalized_mask(call.mask.tensor, call.q)[1]:
            yield Failure(Fault.BAD_MASK, say("route.clauses", reasons=faults))
    if not torch.backends.cuda.math_sdp_enabled() and any(x in str(error) for x in _NO_KERNEL):
        yield Failure(Fault.NO_KERNEL, say("fixup.kernel_list"))
    if _NO_DTYPE.search(str(error)):
        yield Failure(Fault.BAD_DTYPE, say("fixup.dtype", dtype=dtype_name(call.q.dtype)))
    yield Failure(Fault.FUSED_KERNEL, say("fixup.fused_kernel", error=brief(error)))


@dataclass
class Retry:
    """Runs calls on torch in the way that answers one fault."""

    fault: Fault
    signature_of: Callable[[Call], Signature]
    layout: Layout | None
    host: Host
    _failed_slicings: int = 0  # the next call starts where the last one ended

    def __call__(self, call: Call) -> Tensor:
        if type(call.mask) is Bias:  # a call may have that fault too
            call = call.replace(mask=Bias(normalized_mask(call.mask.tensor, call.q)[0]))
        if self.fault is Fault.OUT_OF_MEMORY:
            return self._in_slices(call, self.signature_of(call))
        if self.fault is Fault.BAD_DTYPE:
            return self._in_float32(call)
        kernels = _KERNELS_AFTER.get(self.fault)
        with sdpa_kernel(kernels) if kernels else nullcontext():
            return sdpa.prepare(self.signature_of(call), self.layout)(call)

    def _in_float32(self, call: Call) -> Tensor:
        wide = call.replace(q=call.q.float(), k=call.k.float(), v=call.v.float())
        if type(call.mask) is Bias and call.mask.tensor.is_floating_point():
            wide = wide.replace(mask=Bias(call.mask.tensor.float()))
        with without_autocast():
            return sdpa.prepare(self.signature_of(wide), self.layout)(wide).to(call.q.dtype)

    def _in_slices(self, call: Call, signature: Signature) -> Tensor:
        while True:
            self.host.raise_if_cancelled()
            count = SLICE_COUNTS[self._failed_slicings]
            try:
                return sdpa.prepare_in_slices(signature, self.layout, count)(call)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if count == SLICE_COUNTS[-1]:
                    self._failed_slicings = 0
                    raise
            # Outside the handler, whose traceback holds the failed try's memory.
            self._failed_slicings += 1
