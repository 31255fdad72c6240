"""Runs one candidate, and gives a checked result or a Failure. It never plans, and never counts."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from ...kernels import torch_compat
from ...kernels.backends.own import is_shipped
from ...kernels.backends.sdpa_pieces import MOST_SCORES
from ...kernels.call import Call
from ...kernels.contract import Kernel, Traits
from ...kernels.layout import Layout, laid_out
from ...kernels.segments import BadOffsets, segments_of
from ...kernels.signature import Signature
from ...messages.message import Message, say
from ..calls.caller import Function
from ..calls.errors import RestartNeeded, UnsupportedAttention, is_out_of_memory, is_sticky
from ..calls.scope import Scope
from ..calls.timing import wait_for
from ..system.findings import Finding
from ..system.host import is_cancellation
from ..system.settings import Settings
from . import capture
from .health import AUTOTUNING, Health, Record
from .outcomes import OOM, Failure, Fault, misshapen, raised
from .result_check import ResultCheck, has_nonfinite

LONGEST_BACKOFF = 64  # calls that skip a kernel after it ran out of memory
CALLS_TO_CLEAR_SUSPECT = 4096  # outside ComfyUI, where no node ends
NO_LIMIT = 1e30

Run = Callable[[Call], Any]


@dataclass(eq=False)
class Guard:
    """Runs one kernel or function on one signature in one node, and checks its results."""

    health: Health
    scope: Scope
    signature: Signature
    settings: Settings
    subject: Kernel | Function
    runner_for: Callable[[Call], Run | Failure]  # a Failure where the call's mask bars it
    traits: Traits = field(default_factory=Traits)
    layout: Layout | None = None

    def __post_init__(self) -> None:
        subject, signature, settings = self.subject, self.signature, self.settings
        kernel = self._kernel = subject if isinstance(subject, Kernel) else None
        self._is_lossy = bool(kernel and kernel.lossy)
        self._is_models = isinstance(subject, Function) and subject.is_models
        self._is_foreign = isinstance(subject, Function) and subject.owner not in ("torch", "comfy")
        # Every call of a lossy kernel is checked, and of a model's own function, which may be one.
        self.checks_all = settings.guards and (self._is_lossy or self._is_models)
        self._checks_some = settings.guards and bool(kernel) and not signature.capturing
        # A model's own function may differ on purpose, and sparse has a budget of its own.
        self._tolerance = kernel.tolerance if kernel and kernel.quality != "sparse" else None
        # To save a failing call, the fault must be seen while its inputs still exist.
        self._saves = settings.capture_failures and bool(kernel) and not signature.capturing
        on_gpu = self.traits.repairable and not self._saves
        self.check = ResultCheck(
            self.health.counters, signature, self.scope, on_gpu, not self._is_lossy
        )
        self._may_switch_device = signature.device.kind in ("nvidia", "rocm")
        self._is_large = signature.scores > MOST_SCORES
        self._key = subject.name, signature.shape_class
        self._whole = self.health.record(subject, signature)
        self._calls = self._calls_to_skip = self._next_backoff = 0

    def __call__(self, call: Call) -> Any:
        """Returns the checked result, or a Failure if the next candidate is to run the call."""
        index = call.q.get_device() if self._may_switch_device else -1
        if index >= 0 and index != torch_compat.current_device():
            with torch.cuda.device(index):  # kernels launch on the current device, and some set it
                return self(call)
        record = self._record_for(call)
        self.health.counters.read(record)
        if record.demotion:
            return record.refusal()
        if self._calls_to_skip:
            self._calls_to_skip -= 1
            return OOM
        if isinstance(run := self.runner_for(call), Failure):
            return run
        record.scope, record.strikes = self.scope, max(0, record.strikes - 1)
        record.calls += 1
        self._calls += 1
        if self._kernel and self._calls == 1:
            return self._first_call(self._kernel, run, call, record)
        if self._calls == 1 and self._is_foreign:
            self.health.crashes.note("others", self.subject.name)
        if not self._whole.is_suspect or self.signature.capturing:
            return self._attempt(run, call, record, isolated=False)
        if self._calls > CALLS_TO_CLEAR_SUSPECT and not self.scope.node_id:
            self.health.clear_suspect(self._whole)
        return self._attempt(run, call, record, isolated=self._whole.is_suspect)

    def _record_for(self, call: Call) -> Record:
        """Tells the call its layout, and returns its record: a lossy kernel's is by layer."""
        if self.layout and self._is_large:
            call.context = call.context._replace(layout=self.layout)
        if (layer := call.context.layer) is None or not self._is_lossy:
            return self._whole
        known = layer.records.get(self._key)
        return known or self.health.record(self.subject, self.signature, layer)

    def _first_call(self, kernel: Kernel, run: Run, call: Call, record: Record) -> Any:
        """Runs the call where a crash or a lack of memory that its shape causes will show."""
        health, signature, whole = self.health, self.signature, self._whole
        is_new, whole.has_run, self.scope.ran[self._key] = not whole.has_run, True, whole
        self._announce(kernel)
        if signature.capturing:
            return self._attempt(run, call, record, isolated=False)
        needs_triton = (kernel.is_own or self.check.on_gpu) and not is_shipped(signature)
        may_compile = is_new and (kernel.compiles or needs_triton)
        text = say("progress.compiling", backend=kernel.name, call=signature.as_message())
        # ComfyUI's malloc graph is not paused: it would hold the kernel's memory a second time.
        with health.host.explaining_delay(text) if may_compile else nullcontext():
            return self._attempt(run, call, record, isolated=is_new or whole.is_suspect)

    def _announce(self, kernel: Kernel) -> None:
        self._whole.is_suspect = self.health.crashes.is_suspect(kernel, self.signature)
        self.health.crashes.note_kernel(kernel, self.signature)

    def _watched(self) -> AbstractContextManager[None]:
        if self._kernel and self._whole.is_suspect:
            return self.health.crashes.watching(self._kernel, self.signature)
        return nullcontext()

    def _attempt(self, run: Run, call: Call, record: Record, isolated: bool) -> Any:
        """Runs and checks. An isolated call waits for the GPU, so a crash is surely its own."""
        if isolated:
            wait_for(call.q.device)
        try:
            out = self._compute_alone(run, call) if isolated else self._compute(run, call)
            if self.checks_all:
                out = self.check(out, call, record, self._tolerance)
            elif self._checks_some and record.is_exact_check_due:
                with self.health.host.unrecorded():
                    out = self.check(out, call, record, self._tolerance)
            return self._laid_out(out, call)
        except Exception as error:
            stops = isinstance(error, BadOffsets | RestartNeeded | UnsupportedAttention)
            if stops or is_cancellation(error):
                raise
            if is_sticky(error):
                raise RestartNeeded(self._note_crash(error, isolated)) from error
            if is_out_of_memory(error):
                # A spoilt recording would only end the prompt later, with a stranger error.
                if self.health.host.is_recording():
                    raise
                if not self._is_models:
                    return self._back_off()
            # No Failure holds the traceback, and with it the kernel's scratch memory.
            return Failure(Fault.RAISED, raised(error))

    def _compute(self, run: Run, call: Call) -> Any:
        out = run(call if self.traits.keeps_inputs else call.with_copied_inputs())
        if self._kernel and (out.shape != call.q.shape or out.dtype != call.q.dtype):
            raise TypeError(misshapen(out))
        return out

    def _compute_alone(self, run: Run, call: Call) -> Any:
        with self._watched():
            try:
                return self._compute(run, call)
            finally:  # after an error too: cuBLAS and cuDNN report a crash without naming it
                wait_for(call.q.device)

    def _laid_out(self, out: Any, call: Call) -> Any:
        if self.layout is None or type(out) is Failure:
            return out
        return laid_out(out, call.q, self.layout)

    def _note_crash(self, error: Exception, isolated: bool) -> Message:
        if isolated and self._kernel:
            return self.health.crashes.blame(self._kernel, self.signature, error)
        return self.health.note_crash_in(self.scope, error)

    def _back_off(self) -> Failure:
        """Has the kernel sit out some calls, since each failed allocation empties torch's cache."""
        self._calls_to_skip = self._next_backoff
        self._next_backoff = min(self._next_backoff * 2 + 1, LONGEST_BACKOFF)
        name = self.subject.name
        summary = say("guard.out_of_memory", backend=name, call=self.signature.as_message())
        fix = say("guard.out_of_memory.fix")
        finding = Finding("out-of-memory", "warning", summary, fix, subject=name)
        self.health.home.findings.note(finding)
        return OOM

    def judge(self, failure: Failure, call: Call, sound: Any) -> None:
        """Holds a failure against the subject, now that another candidate has run the call.

        Had all failed, the caller would be at fault.
        """
        if failure.fault in (Fault.PASSED, Fault.REFUSED, Fault.OUT_OF_MEMORY):
            return
        if (segments := segments_of(call)) and not self.signature.capturing:
            segments.bounds()  # a function that is not ours gets them as they are, even if bad
        if failure.fault is Fault.NOT_FINITE and has_nonfinite(sound):
            return self.health.blame_upstream(self.signature)
        self.health.note_failures(self._record_for(call), failure)
        if self._kernel and self._saves:
            dump = capture.FailedCall(self._kernel, self.signature, call, failure.reason, sound)
            with self.health.host.unrecorded():
                capture.save(dump, self.health.home, self.settings.capture_max_mb)

    def for_timing(self, call: Call) -> Any:
        """Does the work that every call pays for, on a sample whose errors count against nobody."""
        run = self.runner_for(call)
        assert not isinstance(run, Failure)
        if self._kernel and not self._calls:
            self._calls = 1
            self._announce(self._kernel)
        with self._watched():
            out = self._compute(run, call)
        if self.checks_all:
            record = self.health.record(AUTOTUNING, self.signature)
            out = self.check(out, call, record, NO_LIMIT)
        return self._laid_out(out, call)
