"""A call's candidates in order, ready to run. Running a plan never plans."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...kernels.bounded import Bounded
from ...kernels.call import Call
from ...kernels.signature import Signature
from ...messages.message import Text
from ..guards.guard import Guard
from ..guards.outcomes import Failure, Fault, Verbatim
from ..system import retries
from .ledger.rows import Count
from .policy import rules
from .request import Request, Route, about

MOST_WAYS_IN = 64  # reasons can hold a figure, so there is no end to them


@dataclass(eq=False, slots=True)
class Step:
    """One candidate."""

    route: Route
    run: Callable[[Call], Any]  # gives a tensor, a Verbatim or a Failure
    record: Callable[[Route], Count]
    guard: Guard | None = None
    timed_flops: int = 0  # of a call, where the report samples their times
    _counts: Bounded[tuple[Text, ...], Count] = field(default_factory=lambda: Bounded(MOST_WAYS_IN))

    def count(self, why: tuple[Text, ...] = ()) -> Count:
        """Of the calls that the earlier candidates left to it for these reasons."""
        if (count := self._counts.get(why)) is None:
            count = self._counts[why] = self.record(self.route.after(*why))
        return count


@dataclass(eq=False, slots=True)
class Plan:
    steps: tuple[Step, ...]  # the last gives a result, or raises the caller's own error
    signature: Signature
    request: Request
    retry_at: float | None = None  # it was made under trouble that may have passed by then
    is_lossy: bool = False  # it has a lossy kernel of ours
    is_exact: bool = False  # every candidate is known to be
    holds_always: bool = False  # in any execution mode, since torch gets the call as it is

    @property
    def _is_decoding(self) -> bool:
        signature = self.signature
        return signature.q_len == 1 and not (signature.malformed or signature.varlen)

    @property
    def route(self) -> Route:
        return self.steps[0].route

    def still_serves(self, call: Call) -> bool:
        """In decoding an exact plan serves many lengths, but a lossy kernel may not take them."""
        if self.is_lossy and self._is_decoding and call.k.shape[2] != self.signature.kv_len:
            return False
        return not (self.retry_at and retries.has_come(self.retry_at))

    def run(self, call: Call) -> Any:
        why: tuple[Text, ...] = ()
        failed: list[tuple[Guard, Failure]] = []
        for step in self.steps:
            count = step.count(why)
            if step.timed_flops and count.meter:
                out = count.meter.timed(step.run, call, step.timed_flops)
            else:
                out = step.run(call)
            if type(out) is not Failure:
                break
            why += (about(step.route.backend, out.reason),)
            if out.fault is Fault.REFUSED and len(why) == 1 and self.request.must_run_as_asked:
                raise rules.unsupported(self.signature, self.request, *why)
            if step.guard:
                failed.append((step.guard, out))
        if type(out) is not Verbatim or not out.is_recorded:
            count.count += 1
        if self._is_decoding:
            count.note_keys(call.k.shape[2])
        for guard, failure in failed:
            guard.judge(failure, call, out)
        return out
