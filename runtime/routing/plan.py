"""A call's candidates in order, ready to run. Running a plan never plans."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...kernels.bounded import Bounded
from ...kernels.call import Call
from ...kernels.signature import Signature
from ...messages.message import Text, say
from ..calls.errors import Starved, is_out_of_memory, mark_starved
from ..guards.guard import STARVED, Guard
from ..guards.outcomes import Failure, Fault, Verbatim
from ..guards.slices import Slices
from ..system import retries
from .ledger.rows import Count
from .policy import rules
from .request import Request, Route, about

MOST_WAYS_IN = 64  # reasons can hold a figure, so there is no end to them
SECONDS_IN_SLICES = 20.0  # before whole calls are tried again: each failure empties torch's cache
IN_SLICES = say("route.in_slices")


@dataclass(eq=False, slots=True)
class Step:
    """One candidate."""

    route: Route
    run: Callable[[Call], Any]  # gives a tensor, a Verbatim or a Failure
    record: Callable[[Route], Count]
    guard: Guard | None = None
    timed_flops: int = 0  # of a call, where the report samples their times
    is_starved: bool = False  # it ran out of memory a moment ago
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
    slices: Slices | None = None  # where the last candidate is torch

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

    def _in_slices(self, call: Call) -> Any:
        assert self.slices is not None
        out, last = self.slices(call), self.steps[-1]
        if not last.is_starved:
            self.retry_at, self.holds_always = retries.after(SECONDS_IN_SLICES), False
            last.is_starved = True
            self.slices.have_served()
        return out

    def run(self, call: Call) -> Any:
        why: tuple[Text, ...] = ()
        failed: list[tuple[Guard, Failure]] = []
        for step in self.steps:
            count = step.count(why)
            try:
                if step.is_starved:
                    out = STARVED
                elif step.timed_flops and count.meter:
                    out = count.meter.timed(step.run, call, step.timed_flops)
                else:
                    out = step.run(call)
            except (RuntimeError, MemoryError) as error:
                if not (self.slices and self.slices.may_follow(error)):
                    if is_out_of_memory(error):
                        mark_starved(error, Starved(self.signature, was_sliced=False))
                    raise
                out = STARVED
            if type(out) is not Failure:
                break
            why += (about(step.route.backend, out.reason),)
            if out.fault is Fault.REFUSED and len(why) == 1 and self.request.must_run_as_asked:
                raise rules.unsupported(self.signature, self.request, *why)
            if step.guard:
                failed.append((step.guard, out))
        else:
            out, count = self._in_slices(call), step.count((*why, IN_SLICES))
        if type(out) is not Verbatim or not out.is_recorded:
            count.count += 1
        if self._is_decoding:
            count.note_keys(call.k.shape[2])
        for guard, failure in failed:
            guard.judge(failure, call, out)
        return out
