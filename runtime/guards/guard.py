"""Runs one candidate, and gives a checked result or a Failure. It never plans, and never counts."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from ...kernels.backends.sdpa_pieces import MOST_SCORES
from ...kernels.call import Call, Context
from ...kernels.contract import Kernel, Traits
from ...kernels.layout import Layout, laid_out
from ...kernels.segments import BadOffsets, segments_of
from ...kernels.signature import Signature
from ...messages.message import Message, say
from ..calls.errors import RestartNeeded, UnsupportedAttention, is_out_of_memory, is_sticky
from ..calls.scope import Scope
from ..calls.timing import wait_for
from ..system.findings import Finding
from ..system.host import is_cancellation
from ..system.settings import Settings
from . import failure_dump
from .inspection import Inspection, is_spoilt
from .outcomes import OUT_OF_MEMORY, Failure, Fault, misshapen, raised
from .safety import Ran, Safety
from .watch import Subject, Watch

LONGEST_REST = 64  # calls that skip a kernel after it ran out of memory
CALLS_TO_ACQUIT = 4096  # outside ComfyUI, where no node ends
NO_LIMIT = 1e30
STARVED = Failure(Fault.PASSED, OUT_OF_MEMORY)
Run = Callable[[Call], Any]


@dataclass(frozen=True)
class Job:
    """What a guard is for: one candidate on one signature, in one run of a node."""

    subject: Subject
    runner_for: Callable[[Call], Run | Failure]  # a Failure where the call's mask bars it
    signature: Signature
    scope: Scope
    settings: Settings
    traits: Traits = field(default_factory=Traits)
    layout: Layout | None = None


class Guard:
    def __init__(self, safety: Safety, job: Job) -> None:
        self.safety, self.job = safety, job
        kernel, signature, settings = job.subject.kernel, job.signature, job.settings
        self._is_lossy = bool(kernel and kernel.lossy)
        # Every call of a lossy kernel is checked, and of a model's own function, which may be one.
        self.checks_all = settings.guards and (self._is_lossy or job.subject.owner == "model")
        # A model's own function may differ on purpose, and sparse has a budget of its own.
        self._tolerance = kernel.tolerance if kernel and kernel.quality != "sparse" else None
        self._checks_some = settings.guards and bool(kernel) and not signature.capturing
        # To save a failing call, the fault must be seen while its inputs still exist.
        saves = settings.capture_failures and kernel and not signature.capturing
        on_gpu = job.traits.repairable and not saves
        self.inspection = Inspection(
            safety.tallies, signature, job.scope, on_gpu, not self._is_lossy
        )
        self._may_switch_device = signature.device.kind in ("nvidia", "rocm")
        self._key = job.subject.name, signature.shape_class
        self._is_large = signature.scores > MOST_SCORES
        self._ran: Ran | None = None  # until a kernel's first call
        self._calls = self._calls_to_skip = self._next_rest = 0

    def _watch(self, call: Call) -> Watch:
        job, layer = self.job, None
        if job.subject.kernel:
            if call.context is None:
                layer = self.safety.layers.current() if self._is_lossy else None
                call.context = Context(job.scope.node_id, layer, job.scope.step)
            if job.layout and call.context.layout is not job.layout and self._is_large:
                call.context = call.context._replace(layout=job.layout)
            layer = call.context.layer if self._is_lossy else None
        return self.safety.watch(self._key, job.subject, job.signature, layer)

    def __call__(self, call: Call) -> Any:
        index = call.q.get_device() if self._may_switch_device else -1
        if index >= 0 and index != torch._C._cuda_getDevice():
            with torch.cuda.device(index):  # kernels launch on the current device, and some set it
                return self(call)
        watch = self._watch(call)
        self.safety.tallies.read(watch)
        if watch.demotion:
            return watch.refusal()
        if self._calls_to_skip:
            self._calls_to_skip -= 1
            return STARVED
        if isinstance(run := self.job.runner_for(call), Failure):
            return run
        watch.note_call(self.job.scope)
        self._calls += 1
        if (kernel := self.job.subject.kernel) is None:
            return self._attempt(run, call, watch, isolated=False)
        if self._ran is None:
            return self._first_call(kernel, run, call, watch)
        if self._ran.is_suspect and self._calls > CALLS_TO_ACQUIT:
            self.safety.acquit(self._ran)
        return self._attempt(run, call, watch, isolated=self._ran.is_suspect)

    def _first_call(self, kernel: Kernel, run: Run, call: Call, watch: Watch) -> Any:
        """A crash or a lack of memory that the shape causes shows here."""
        safety, signature = self.safety, self.job.signature
        is_new = not safety.has_run(kernel, signature)
        self._ran = self.job.scope.ran[self._key] = safety.note_run(kernel, signature)
        if signature.capturing:
            return self._attempt(run, call, watch, isolated=False)
        may_compile = is_new and (kernel.compiles or self.inspection.on_gpu)
        text = say("progress.compiling", backend=kernel.name, call=signature.as_message())
        explained = safety.host.explaining_delay(text) if may_compile else nullcontext()
        with safety.host.unrecorded(), explained:
            return self._attempt(run, call, watch, isolated=is_new or self._ran.is_suspect)

    def _computed(self, run: Run, call: Call) -> Any:
        out = run(call if self.job.traits.keeps_inputs else call.with_copied_inputs())
        if self.job.subject.kernel and (out.shape != call.q.shape or out.dtype != call.q.dtype):
            raise TypeError(misshapen(out))
        return out

    def _laid_out(self, out: Any, call: Call) -> Any:
        layout = self.job.layout
        return out if layout is None or type(out) is Failure else laid_out(out, call.q, layout)

    def for_timing(self, call: Call) -> Any:
        """The work that every call pays for, on a sample whose errors condemn nobody."""
        run = self.job.runner_for(call)
        assert not isinstance(run, Failure)
        out = self._computed(run, call)
        if self.checks_all:
            out = self.inspection(out, call, self.safety.timing_watch(self.job.signature), NO_LIMIT)
        return self._laid_out(out, call)

    def _checked(self, run: Run, call: Call, watch: Watch, isolated: bool) -> Any:
        try:
            out = self._computed(run, call)
        finally:  # after an error too: cuBLAS and cuDNN report a crash without naming it
            if isolated:
                wait_for(call.q.device)
        if self.checks_all:
            out = self.inspection(out, call, watch, self._tolerance)
        elif self._checks_some and watch.is_exact_check_due:
            with self.safety.host.unrecorded():
                out = self.inspection(out, call, watch, self._tolerance)
        return self._laid_out(out, call)

    def _attempt(self, run: Run, call: Call, watch: Watch, isolated: bool) -> Any:
        """An isolated call waits for the GPU before and after, so a crash is surely its own."""
        if isolated:
            wait_for(call.q.device)
        try:
            return self._checked(run, call, watch, isolated)
        except Exception as error:
            stops = isinstance(error, BadOffsets | RestartNeeded | UnsupportedAttention)
            if stops or is_cancellation(error):
                raise
            if is_sticky(error):
                raise RestartNeeded(self._note_crash(error, isolated)) from error
            if is_out_of_memory(error):
                # A spoilt recording would only end the prompt later, with a stranger error.
                if self.safety.host.is_recording():
                    raise
                if self.job.subject.owner != "model":
                    return self._rest()
            # No Failure holds the traceback, and with it the kernel's scratch memory.
            return Failure(Fault.RAISED, raised(error))

    def _note_crash(self, error: Exception, isolated: bool) -> Message:
        if isolated and (kernel := self.job.subject.kernel):
            return self.safety.crashes.blame(kernel, self.job.signature, error)
        return self.safety.note_crash_in(self.job.scope, error)

    def _rest(self) -> Failure:
        """Each failed allocation empties torch's cache, so the kernel sits out some calls."""
        self._calls_to_skip = self._next_rest
        self._next_rest = min(self._next_rest * 2 + 1, LONGEST_REST)
        name = self.job.subject.name
        summary = say("guard.out_of_memory", backend=name, call=self.job.signature.as_message())
        fix = say("guard.out_of_memory_fix")
        self.safety.home.findings.note(Finding(f"out-of-memory:{name}", "warning", summary, fix))
        return STARVED

    def judge(self, failure: Failure, call: Call, sound: Any) -> None:
        """Once another candidate has run the call. Had all failed, the caller would be at fault."""
        job, kernel = self.job, self.job.subject.kernel
        if failure.fault in (Fault.PASSED, Fault.REFUSED):
            return
        if (segments := segments_of(call)) and not job.signature.capturing:
            segments.bounds()  # a function that is not ours gets them as they are, even if bad
        if failure.fault is Fault.NOT_FINITE and is_spoilt(sound):
            return self.safety.blame_upstream(job.signature)
        self.safety.note_failures(self._watch(call), failure)
        if kernel and job.settings.capture_failures and not job.signature.capturing:
            dump = failure_dump.Failure(kernel, job.signature, call, failure.reason, sound)
            with self.safety.host.unrecorded():
                failure_dump.save(dump, self.safety.home, job.settings.capture_max_mb)
