"""A call's candidates in order, ready to run. The first that gives a checked result is counted."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...kernels.bounded import Bounded
from ...kernels.call import Call
from ...kernels.signature import Signature
from ...messages.message import Text
from ..calls.errors import OomInfo, attach_oom_info, is_out_of_memory
from ..guards.guard import Guard
from ..guards.outcomes import OOM, Failure, Fault, Passthrough
from ..system import sync
from ..system.host import Host
from . import recovery
from .ledger.rows import Count
from .request import Request, Route, about

MOST_COUNTS = 64  # reasons can hold a figure, so there is no end to them
SECONDS_IN_SLICES = 20.0  # before whole calls are tried again: each failure empties torch's cache


@dataclass(eq=False, slots=True)
class Step:
    """One candidate of a plan."""

    route: Route
    run: Callable[[Call], Any]  # gives a tensor, a Passthrough or a Failure
    record: Callable[[Route], Count]
    guard: Guard | None = None  # judges its failures, once another step has run the call
    timed_flops: int = 0  # of a call, where the report samples their times
    tell_user: Callable[[Text], None] | None = None  # that it ran a call, and why it had to
    _counts: Bounded[tuple[Text, ...], Count] = field(default_factory=lambda: Bounded(MOST_COUNTS))

    def count(self, why: tuple[Text, ...] = ()) -> Count:
        """Returns the count of the calls that earlier candidates left to it for these reasons."""
        if (count := self._counts.get(why)) is None:
            count = self._counts[why] = self.record(self.route.after(*why))
        return count


def _skipped(_: Call) -> Failure:
    return OOM


@dataclass(eq=False, slots=True)
class Plan:
    """Runs the calls of one shape. It chooses nothing: its steps are fixed when it is made."""

    steps: tuple[Step, ...]
    signature: Signature
    request: Request
    host: Host
    retry_at: float | None = None  # it was made under trouble that may have passed by then
    is_lossy: bool = False  # it has a lossy kernel of ours
    is_exact: bool = False  # every candidate is known to be
    fast_path_ok: bool = False  # torch gets the call as it is, in any execution mode
    _is_decoding: bool = field(init=False)

    def __post_init__(self) -> None:
        signature = self.signature
        self._is_decoding = signature.q_len == 1 and not (signature.malformed or signature.varlen)

    @property
    def route(self) -> Route:
        """The route of its first candidate."""
        return self.steps[0].route

    def still_serves(self, call: Call) -> bool:
        """Says whether it may run this call. Only an exact plan serves many decoded lengths."""
        if self.is_lossy and self._is_decoding and call.k.shape[2] != self.signature.kv_len:
            return False
        return not (self.retry_at and sync.has_come(self.retry_at))

    def run(self, call: Call) -> Any:
        """Returns the first result that a candidate gives, or raises the caller's own error."""
        why: tuple[Text, ...] = ()
        failed: list[tuple[Step, Failure]] = []
        for step in self.steps:
            if failed and step.route.retries not in (None, failed[-1][1].fault):
                continue
            count = step.count(why)
            try:
                if step.timed_flops and count.meter:
                    out = count.meter.timed(step.run, call, step.timed_flops)
                else:
                    out = step.run(call)
            except (IndexError, RuntimeError, MemoryError) as error:
                if (out := self._as_failure(error, step, call)) is None:
                    raise
            if type(out) is not Failure:
                break
            why += (about(step.route.backend, out.reason),)
            if out.fault is Fault.REFUSED and not failed and self.request.must_run_as_asked:
                raise self.request.unsupported(self.signature, *why)
            failed.append((step, out))
        if type(out) is not Passthrough or not out.is_recorded:
            count.count += 1
        if self._is_decoding:
            count.note_keys(call.k.shape[2])
        if failed or step.tell_user:
            self._after_fallback(step, failed, call, out)
        return out

    def _as_failure(self, error: Exception, step: Step, call: Call) -> Failure | None:
        """Returns the error as a Failure where a later step can answer it, and otherwise None."""
        later = {each.route.retries for each in self.steps[self.steps.index(step) + 1 :]}
        if self.host.is_recording():  # a spoilt recording ends the prompt later, with a worse error
            later.discard(Fault.OUT_OF_MEMORY)
        failure = next((x for x in recovery.causes_of(error, call) if x.fault in later), None)
        if failure is None and is_out_of_memory(error):
            was_sliced = step.route.retries is Fault.OUT_OF_MEMORY
            attach_oom_info(error, OomInfo(self.signature, was_sliced))
        return failure

    def _after_fallback(
        self, step: Step, failed: list[tuple[Step, Failure]], call: Call, out: Any
    ) -> None:
        for each, failure in failed:
            if each.guard:
                each.guard.judge(failure, call, out)
        if step.tell_user:
            step.tell_user(failed[-1][1].reason if failed else "")
        if step.route.retries is Fault.OUT_OF_MEMORY and (whole := failed[-1][0]).run != _skipped:
            whole.run = _skipped
            self.retry_at, self.fast_path_ok = sync.after(SECONDS_IN_SLICES), False
