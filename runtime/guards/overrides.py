"""Checks the result of a model's own attention function, which may differ from exact on purpose."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from ...kernels.backends.triton_exact import tiled
from ...kernels.call import Call
from ...kernels.contract import Kernel
from ...kernels.signature import Signature
from ..calls.reference import all_finite
from .safety import Safety

MOST_SIGNATURES = 1024


class OverrideCheck:
    def __init__(self, safety: Safety, triton: Kernel | None) -> None:
        self._safety, self._triton = safety, triton
        self._repairable: dict[Signature, bool] = {}

    def _can_repair(self, signature: Signature) -> bool:
        """It never waits for a self-test."""
        if signature not in self._repairable:
            triton, verdicts = self._triton, self._safety.verdicts
            if triton is None or not verdicts.is_testable(triton, signature.device):
                return False
            if (verdict := verdicts.known(triton, signature.device)) is None:
                return False
            if len(self._repairable) >= MOST_SIGNATURES:
                self._repairable.clear()
            fits = signature.head_dim <= 256 and not triton.refusals(signature)
            self._repairable[signature] = fits and verdict.state == "working"
        return self._repairable[signature]

    def started_repair(
        self,
        out: Tensor,
        call: Call,
        signature: Signature,
        owner: object,
        on_raised: Callable[[bool], None],
    ) -> bool:
        """Mends `out` in place on the GPU, with no wait. False where it cannot."""
        if not self._can_repair(signature) or out.requires_grad:
            return False
        if out.ndim == 3 and out.shape[2] == call.q.shape[1] * call.q.shape[3]:
            out = out.unflatten(2, (call.q.shape[1], -1)).transpose(1, 2)
        if (out.shape, out.dtype, out.device) != (call.q.shape, call.q.dtype, call.q.device):
            return False
        is_current = not out.is_cuda or out.get_device() == torch.cuda.current_device()
        if out.stride(3) != 1 or 0 in out.stride() or out.data_ptr() % 16 or not is_current:
            return False
        table, in_graph = self._safety.fault_flags, _is_capturing(out)
        with suppress(Exception):  # the caller then checks on the host
            if (flags := table.find((owner, in_graph))) is None:
                flags = table.lease((owner, in_graph), signature.device.index, on_raised, in_graph)
            tiled().repair(out, call, flags)
            return True
        self._repairable[signature] = False
        return False


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def is_spoilt(out: object) -> bool:
    """It waits for the GPU, which graph capture forbids."""
    if type(out) is not Tensor or out.is_meta or _is_capturing(out):
        return False
    return not all_finite(out.detach())
