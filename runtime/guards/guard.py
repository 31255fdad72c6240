"""Runs a kernel so that its faults never reach the caller."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...kernels.backends.sdpa import flash_takes, native_for
from ...kernels.backends.triton_exact import tiled
from ...kernels.base import Kernel, Traits
from ...kernels.layout import is_tokens_first, laid_out
from ...kernels.signature import Signature
from ..calls import reference
from ..calls.describe import Arguments
from ..calls.errors import RestartNeeded, is_out_of_memory, is_sticky
from ..calls.scope import Scope
from ..system import settings
from ..system.findings import brief
from ..system.host import is_cancellation
from . import demotions, fault_flags
from . import failure_dump as capture

CHECK_EVERY = 128  # calls, once the first few have been checked at 1, 4, 16 and 64
MOST_WATCHES = 256


@dataclass
class Watch:
    """Counts one node's calls of one pairing, so that each run of a model is checked afresh."""

    calls: int = 0
    next_check: int = 1


class Suspect(Exception):
    """The kernel ran, and its result cannot be used."""


def sampled_error(out: Tensor, call: Signature, given: Arguments) -> float:
    """Compares a few query rows with native SDPA."""
    if out.shape != given.q.shape or out.dtype != given.q.dtype:
        raise TypeError(f"it returned {out.dtype} of shape {tuple(out.shape)}")
    rows = reference.spread_rows(given.q)
    mask = reference.mask_of_rows(given, rows)
    if call.causal:
        call = replace(call, causal=False, mask="bool", mask_per_query=True)
    exact = native_for(call)(given.q[:, :, rows], given.k, given.v, mask, 0.0, False, *given[6:])
    return reference.worst_error(out[:, :, rows], exact)


def _all_finite(tensor: Tensor) -> bool:
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


class Guard:
    def __init__(
        self,
        kernel: Kernel,
        traits: Traits,
        call: Signature,
        scope: Scope,
        on_fallback: Callable[[str], None],
    ) -> None:
        chosen = settings.current()
        self.kernel, self.traits, self.call, self.scope = kernel, traits, call, scope
        self.on_fallback = on_fallback
        self.always_tokens_first = not flash_takes(call)  # as the memory-efficient kernel's is
        self.checks = chosen.guards and not call.capturing
        self.scans = chosen.guards and kernel.lossy
        # To save a failing call, the fault must be seen while its inputs still exist.
        on_device = traits.repairable and (call.capturing or not chosen.capture_failures)
        self.flags = fault_flags.slot_for(kernel, call) if self.scans and on_device else None
        if len(scope.watches) >= MOST_WATCHES:
            scope.watches.clear()
        self.watch: Watch = scope.watches.setdefault((kernel.name, call.shape_class), Watch())

    def compute(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float | None,
    ) -> Tensor:
        """The kernel, and the part of the guard that every call pays for."""
        if self.traits.keeps_inputs:
            out = self.kernel.run(q, k, v, mask, causal, scale)
        else:
            out = self.kernel.run(q.clone(), k.clone(), v.clone(), mask, causal, scale)
        # Callers may .view() the result, so it gets the layout that torch would have given it.
        out = laid_out(out, self.always_tokens_first or is_tokens_first(q))
        if self.flags is not None:
            out = tiled().repair(out, q, k, v, mask, causal, scale, self.flags)
        elif self.scans and not _all_finite(out):
            raise Suspect(fault_flags.NON_FINITE)
        return out

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        dropout_p: float,
        causal: bool,
        scale: float | None,
        gqa: bool,
    ) -> Tensor:
        index = q.get_device()
        if index >= 0 and index != torch._C._cuda_getDevice():
            with torch.cuda.device(index):  # kernels launch on the current device, and some set it
                return self(q, k, v, mask, dropout_p, causal, scale, gqa)
        watch = self.watch
        watch.calls += 1
        self.scope.last_guarded = self
        try:
            out = self.compute(q, k, v, mask, causal, scale)
            if self.checks and watch.calls >= watch.next_check:
                self._check(out, Arguments(q, k, v, mask, dropout_p, causal, scale, gqa))
            return out
        except Exception as error:
            if is_cancellation(error):
                raise
            if is_sticky(error):
                raise RestartNeeded(
                    demotions.remember_crash(self.kernel, self.call, error)
                ) from error
            by_data, starved = isinstance(error, Suspect), is_out_of_memory(error)
            reason = str(error) if by_data else f"it raised {brief(error)}"
        # Out here the traceback no longer holds the kernel's scratch memory.
        with suppress(NameError):
            del out
        given = Arguments(q, k, v, mask, dropout_p, causal, scale, gqa)
        return self._recover(given, reason, by_data, starved)

    def _check(self, out: Tensor, given: Arguments) -> None:
        calls = self.watch.calls
        self.watch.next_check = min(calls * 4, calls + CHECK_EVERY)
        error = sampled_error(out, self.call, given)
        if self.flags is not None:
            fault_flags.collect(self.call.device.index)
        if math.isnan(error):
            raise Suspect(fault_flags.NON_FINITE)
        if error > self.kernel.tolerance:
            raise Suspect(f"its error on real data was {error:.2f}, over {self.kernel.tolerance}")

    def _recover(self, given: Arguments, reason: str, by_data: bool, starved: bool) -> Tensor:
        self.on_fallback("it ran out of memory" if starved else reason)
        # If torch fails too, the fault is the caller's or the GPU is full: its error stands.
        exact = native_for(self.call)(*given)
        if by_data and not _all_finite(exact):
            fault_flags.blame_upstream(self.call)
        elif not starved:
            demotions.demote(self.kernel, self.call, reason, by_data)
            if settings.current().capture_failures and not self.call.capturing:
                capture.save(self.kernel, given, reason, exact)
        return exact


def after_node(scope: Scope, error: BaseException | None) -> None:
    """GPU errors surface late, often in the next layer and outside any guard."""
    guard: Guard | None = scope.last_guarded
    if guard is None or isinstance(error, RestartNeeded):
        return
    if error is None or not is_sticky(error):
        try:
            return fault_flags.collect()
        except RuntimeError as late:
            error = late
    if is_sticky(error):
        demotions.remember_crash(guard.kernel, guard.call, error)
