"""Checks a result before it is used: on the GPU with no wait where Triton works, else with one."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ...kernels.backends.triton_exact import triton_kernels
from ...kernels.call import Call
from ...kernels.signature import Signature
from ..calls.errors import is_out_of_memory, is_sticky
from ..calls.reference import all_finite
from ..calls.scope import Scope
from ..system.findings import brief, log
from .outcomes import NOT_FINITE, Verbatim, too_wrong
from .sampled_check import SampledCheck, relative_errors
from .tallies import Tallies


def is_spoilt(out: Any) -> bool:
    """It waits for the GPU."""
    out = out.value if type(out) is Verbatim else out
    return type(out) is Tensor and not out.is_meta and not all_finite(out.detach())


def read_together(*figures: Tensor) -> list[float]:
    """With one wait for the GPU."""
    return torch.stack(figures).tolist()


def _in_layout_of(call: Call, out: Any) -> Tensor | None:
    """A view of someone else's result that can be repaired in place, if there is one."""
    if type(out) is not Tensor or out.requires_grad:
        return None
    if out.ndim == 3 and out.shape[2] == call.q.shape[1] * call.q.shape[3]:
        out = out.unflatten(2, (call.q.shape[1], -1)).transpose(1, 2)
    if (out.shape, out.dtype, out.device) != (call.q.shape, call.q.dtype, call.q.device):
        return None
    return None if out.stride(3) != 1 or 0 in out.stride() or out.data_ptr() % 16 else out


class Inspection:
    def __init__(
        self, tallies: Tallies, signature: Signature, scope: Scope, on_gpu: bool, is_exact: bool
    ) -> None:
        self._tallies, self._signature, self._scope = tallies, signature, scope
        self.on_gpu = on_gpu and (tallies.is_allocated or not signature.capturing)
        self._is_exact = is_exact
        self._sampled: dict[int, SampledCheck] = {}  # by the number of queries

    def measure(self, out: Tensor, call: Call, turn: int | None = None) -> Tensor:
        """The norms that sampled_check.py describes. Nothing waits."""
        turn = self._scope.next_turn() if turn is None else turn
        if self.on_gpu:
            norms: Tensor = triton_kernels().measure(out, call, turn)
            return norms
        if (length := call.q.shape[2]) not in self._sampled:
            self._sampled[length] = SampledCheck(self._signature, self._is_exact)
        return self._sampled[length].measure(out, call, turn)

    def __call__(self, out: Any, call: Call, record: object, tolerance: float | None) -> Any:
        """The result, repaired where the GPU can do that, or a Failure.

        With no tolerance it looks only for NaN and infinity.
        """
        is_ours = type(out) is not Verbatim
        if self.on_gpu and (own := out if is_ours else _in_layout_of(call, out.value)) is not None:
            if (repaired := self._repaired(own, call, record, tolerance)) is not None:
                return repaired if is_ours else out
        if self._signature.capturing:  # which forbids waiting
            return out
        if tolerance is None:
            return NOT_FINITE if is_spoilt(out) else out
        worst = relative_errors(self.measure(out, call)).max()
        error, total = read_together(worst, out.sum(dtype=torch.float32))
        if not math.isfinite(error) or not (math.isfinite(total) or all_finite(out)):
            return NOT_FINITE
        return out if error <= tolerance else too_wrong(error, tolerance)

    def _repaired(
        self, out: Tensor, call: Call, record: object, tolerance: float | None
    ) -> Tensor | None:
        try:
            tally, turn = (
                self._tallies.slot_of(record, self._signature.device.index),
                self._scope.next_turn(),
            )
            repaired: Tensor = triton_kernels().repair(out, call, tally, turn, tolerance)
            return repaired
        except Exception as error:  # Triton's trouble is no fault of the kernel that is checked
            if is_out_of_memory(error) or is_sticky(error) or self._signature.capturing:
                raise
            log.debug("Attention Router: checking on the host, after %s", brief(error))
            self.on_gpu = False
            return None
