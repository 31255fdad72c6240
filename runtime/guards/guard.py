"""Runs a kernel so that its faults never reach the caller."""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from ...kernels.backends import sdpa
from ...kernels.backends.triton_exact import tiled
from ...kernels.call import Call, Context
from ...kernels.contract import AsCalled, Kernel, Traits
from ...kernels.layout import Layout, laid_out
from ...kernels.segments import BadOffsets
from ...kernels.signature import Signature
from ..calls.errors import RestartNeeded, is_out_of_memory, is_sticky
from ..calls.reference import all_finite
from ..calls.scope import Scope
from ..calls.timing import wait_for
from ..system.findings import Finding, brief
from ..system.host import is_cancellation
from ..system.settings import Settings
from . import failure_dump
from .demotions import Demotion, pairing
from .safety import NON_FINITE, Safety
from .sampled_check import Reading, SampledCheck
from .watch import Watch

OUT_OF_MEMORY = "it ran out of memory"
LONGEST_REST = 64  # calls that skip a kernel after it ran out of memory
CALLS_TO_ACQUIT = 4096  # outside ComfyUI, where no node ends
MOST_GUARDS_PER_SCOPE = 256


class Detours(Protocol):
    """What the guard asks of the planner when its kernel does not run a call after all."""

    def note_recomputed(self, reason: str) -> None: ...
    def run_without(self, demotion: Demotion, call: Call) -> Tensor: ...


class BadResult(Exception):
    """The kernel ran, and its result cannot be used."""


@dataclass(frozen=True)
class Job:
    """What a guard is for: one kernel on one signature, in one run of a node."""

    kernel: Kernel
    traits: Traits
    signature: Signature
    layout: Layout | None
    scope: Scope
    settings: Settings
    as_called: AsCalled | None = None  # where a pack called this kernel's library itself


class Guard:
    def __init__(self, safety: Safety, job: Job, detours: Detours) -> None:
        self.safety, self.job, self.detours = safety, job, detours
        kernel, signature, settings = job.kernel, job.signature, job.settings
        self.kernel, self.signature, self.key = kernel, signature, pairing(kernel, signature)
        self.lossy, called = kernel.lossy, job.as_called
        self.run = (
            kernel.prepare_as_called(signature, called) if called else kernel.prepare(signature)
        )
        # A sparse kernel's error is the user's own choice, and is measured where it is chosen.
        is_checked = settings.guards and not signature.capturing and kernel.quality != "sparse"
        self.check = SampledCheck(signature) if is_checked else None
        self.scans = settings.guards and kernel.lossy
        # To save a failing call, the fault must be seen while its inputs still exist.
        self.repairs = job.traits.repairable and (
            signature.capturing or not settings.capture_failures
        )
        self.is_suspect = not signature.capturing and safety.crashes.is_suspect(kernel, signature)
        self.calls = self.calls_to_skip = self.next_rest = 0

    def compute(self, call: Call, watch: Watch) -> Tensor:
        """The kernel, and the part of the guard that every call pays for."""
        out = self.run(call if self.job.traits.keeps_inputs else call.with_copied_inputs())
        if out.shape != call.q.shape or out.dtype != call.q.dtype:
            raise TypeError(f"it returned {out.dtype} of shape {tuple(out.shape)}")
        if self.scans and self.repairs:
            out = tiled().repair(out, call, self._flags(watch))
        elif self.scans and not all_finite(out):
            raise BadResult(NON_FINITE)
        return out if self.job.layout is None else laid_out(out, call.q, self.job.layout)

    def _flags(self, watch: Watch) -> Tensor:
        table, signature = self.safety.fault_flags, self.signature
        owner = watch, signature.capturing
        if (flags := table.find(owner)) is not None:
            return flags
        on_raised = partial(self.safety.on_repair, self.kernel, signature, watch)
        return table.lease(owner, signature.device.index, on_raised, signature.capturing)

    def __call__(self, call: Call) -> Tensor:
        index = call.q.get_device()
        if index >= 0 and index != torch._C._cuda_getDevice():
            with torch.cuda.device(index):  # kernels launch on the current device, and some set it
                return self(call)
        if call.context is None:
            scope, layer = self.job.scope, self.safety.layers.current() if self.lossy else None
            call.context = Context(scope.node_id, layer, scope.step)
        watch = self.safety.watch(self.key, call.context.layer if self.lossy else None)
        if watch.demotion:
            return self.detours.run_without(watch.demotion, call)
        if self.calls_to_skip:
            self.calls_to_skip -= 1
            resting = Demotion(self.kernel.name, str(self.signature), OUT_OF_MEMORY)
            return self.detours.run_without(resting, call)
        self.calls += 1
        if self.calls == 1:
            return self._first_call(call, watch)
        if self.is_suspect and self.calls > CALLS_TO_ACQUIT:
            self.safety.crashes.acquit(self.kernel, self.signature)
            self.is_suspect = False
        return self._attempt(call, watch, isolated=self.is_suspect)

    def _first_call(self, call: Call, watch: Watch) -> Tensor:
        """A crash or a lack of memory that the shape causes shows here."""
        guards = self.job.scope.guards
        if len(guards) >= MOST_GUARDS_PER_SCOPE:
            guards.clear()
        guards[self.key] = self
        is_new = not self.safety.has_run(self.kernel, self.signature)
        self.safety.note_run(self.kernel, self.signature)
        if self.signature.capturing:
            return self._attempt(call, watch, isolated=False)
        host, may_compile = self.safety.host, is_new and (self.kernel.compiles or self.repairs)
        text = f"Compiling {self.kernel.name} for {self.signature} (once for this install)"
        with host.unrecorded(), host.explaining_delay(text) if may_compile else nullcontext():
            return self._attempt(call, watch, isolated=is_new or self.is_suspect)

    def _checked(self, call: Call, watch: Watch, isolated: bool) -> Tensor:
        if watch.unread and self.check:
            reading, watch.unread = watch.unread, None
            if self._fault_in(reading, watch):
                watch.failed()  # too late for that call, but from this one on each is checked
        is_due = watch.next_call(self.lossy)
        out = self.compute(call, watch)
        if isolated:
            wait_for(call.q.device)
        if is_due and self.check:
            with self.safety.host.unrecorded():
                reading = self.check.start(out, call, watch.checks)
            if self.lossy and watch.can_read_later:
                watch.unread = reading
            elif fault := self._fault_in(reading, watch):
                raise BadResult(fault)
        return out

    def _fault_in(self, reading: Reading, watch: Watch) -> str:
        error, limit = reading.error(), self.kernel.tolerance
        self.safety.fault_flags.collect_one((watch, False))  # its calls so far have ended
        if error <= limit:
            watch.passed()
            return ""
        if math.isnan(error):
            return NON_FINITE
        return f"its error on real data was {error:.2f}, over {limit}"

    def _attempt(self, call: Call, watch: Watch, isolated: bool) -> Tensor:
        """An isolated call waits for the GPU before and after, so a crash is surely its own."""
        if isolated:
            wait_for(call.q.device)
        try:
            return self._checked(call, watch, isolated)
        except Exception as error:
            if is_cancellation(error) or isinstance(error, BadOffsets):
                raise
            if is_sticky(error):
                raise RestartNeeded(self._note_crash(error, isolated)) from error
            by_data, starved = isinstance(error, BadResult), is_out_of_memory(error)
            if starved:
                self._rest()
                if self.safety.host.is_recording():
                    raise  # carrying on would only end the prompt later, with a stranger error
            reason = str(error) if by_data else OUT_OF_MEMORY if starved else _raised(error)
        # Out here the traceback no longer holds the kernel's scratch memory. If torch fails too,
        # the fault is the caller's or the GPU is full, and its error stands.
        exact = self._recompute(call, reason)
        if by_data and not all_finite(exact):
            self.safety.blame_upstream(self.signature)
        elif not starved:
            self._judge(call, watch, reason, by_data, exact)
        return exact

    def _note_crash(self, error: Exception, isolated: bool) -> str:
        if isolated:
            return self.safety.crashes.blame(self.kernel, self.signature, error)
        return self.safety.note_crash_in(self.job.scope, error)

    def _rest(self) -> None:
        """Each failed allocation empties torch's cache, so the kernel sits out some calls."""
        self.calls_to_skip = self.next_rest
        self.next_rest = min(self.next_rest * 2 + 1, LONGEST_REST)
        summary = f"{self.kernel.name} ran out of memory on {self.signature}."
        fix = "A backend that needs less runs meanwhile. It is tried again by itself."
        self.safety.home.findings.note(
            Finding(f"out-of-memory:{self.kernel.name}", "warning", summary, fix)
        )

    def _recompute(self, call: Call, reason: str) -> Tensor:
        self.detours.note_recomputed(reason)
        return sdpa.prepare(self.signature, self.job.layout)(call)

    def _judge(self, call: Call, watch: Watch, reason: str, by_data: bool, exact: Tensor) -> None:
        if not by_data:
            self.safety.demotions.add(self.kernel, self.signature, reason)
        elif reason == NON_FINITE or not self.lossy or watch.failed():
            self.safety.demote_by_data(self.kernel, self.signature, watch, reason)
        else:
            return
        if self.job.settings.capture_failures and not self.signature.capturing:
            failure = failure_dump.Failure(self.kernel, self.signature, call, reason, exact)
            with self.safety.host.unrecorded():
                failure_dump.save(failure, self.safety.home, self.job.settings.capture_max_mb)


def _raised(error: Exception) -> str:
    return f"it raised {brief(error)}"
