"""Answers the policy's questions about one call, and turns its routes into a plan.

This slow path runs once a shape. An answer may wait for a self-test or a timing, but none depends
on the values in a tensor, so no call's plan depends on an earlier call's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch

from ...kernels.backends import sdpa
from ...kernels.call import Call
from ...kernels.contract import Kernel, Traits
from ...kernels.segments import segments_of
from ...kernels.signature import Device, Signature
from ...messages.message import Text, say
from ..calls.caller import Caller
from ..calls.errors import RestartNeeded, is_out_of_memory, is_sticky
from ..calls.scope import Scope
from ..guards.outcomes import demoted, raised
from ..system import sync
from ..system.findings import Finding, brief, log
from . import masks
from .autotune import timings
from .autotune.timer import Autotuner, NonFiniteSample, Result
from .ledger.rows import Count
from .plan import Plan
from .request import SDPA, Candidate, Request, Route, about
from .state import State
from .steps import StepBuilder, lengths_in, refusals_in_node


class Planner:
    """Knows what can run one signature, and how quickly.

    With no `call` it is a dry run: it starts no self-test, and times and writes nothing.
    """

    def __init__(
        self,
        state: State,
        scope: Scope,
        signature: Signature,
        caller: Caller,
        call: Call | None = None,
    ) -> None:
        self.state, self.scope, self.signature, self._call = state, scope, signature, call
        self.settings, self.kernels = state.settings, state.kernels
        self.steps = StepBuilder(state, scope, signature, caller)
        self.cannot_time: Text = ""  # why no further timing is to be had, if none is
        self.untested: set[Candidate] = set()  # that a dry run took to be working
        self.lengths_are_growing = False
        if call is not None and signature.flops >= timings.SMALLEST_TIMED_FLOPS:
            self.lengths_are_growing = lengths_in(scope, signature).are_growing_at(signature.kv_len)
        self._unverified: dict[Kernel, None] = {}  # their self-tests could not finish
        self._retry_at: list[float] = []  # when some trouble may have passed

    @property
    def bans(self) -> int:
        """Counts the times that a kernel was banned from a class of shape."""
        return self.state.health.bans

    def _as_given_to(self, candidate: Candidate) -> Signature:
        return self.signature.without_mask() if candidate.drops_mask else self.signature

    def takes_mask(self, backend: str) -> bool:
        """Says whether a backend takes a mask of this call's kind."""
        if (kernel := self.kernels.get(backend)) is None:
            return True
        is_dense = self.signature.mask_per_query or self.signature.mask_per_head
        return kernel.support.masks and (kernel.support.dense_masks or not is_dense)

    def known_refusals(self, candidate: Candidate) -> list[Text]:
        """Returns the reasons against a candidate from its declarations, build and verdict."""
        reasons: list[Text] = []
        if kernel := self.kernels.get(candidate.kernel):
            reasons = self._refusals_of(kernel, self._as_given_to(candidate))
        elif candidate.kernel != "sdpa":
            reasons = [say("refusal.unknown_backend")]
        if candidate.drops_mask and self.signature.capturing and not reasons:
            return [say("refusal.mask_in_capture")]
        return reasons

    def _refusals_of(self, kernel: Kernel, given: Signature) -> list[Text]:
        if kernel not in self.state.allowed_kernels():
            return [say("refusal.switched_off", setting=kernel.switch)]
        if reasons := self.state.builds.device_refusals(kernel, given.device):
            return [*reasons, *given.irregular]
        if reasons := kernel.refusals(given):
            return reasons
        verdict = self.state.self_tests.known(kernel, given.device)
        if verdict is None:
            return [say("refusal.untested_in_capture")] if given.capturing else []
        if verdict.state == "unverified":
            self._unverified[kernel] = None
            return [say("refusal.self_test_unfinished", detail=verdict.detail)]
        if verdict.state != "working":
            return [say("refusal.self_test_failed", detail=verdict.detail)]
        return refusals_in_node(kernel, verdict.traits, given, self.scope)

    def refusals(self, candidate: Candidate) -> list[Text]:
        """Returns every reason against a candidate that has no known one. It may self-test it."""
        if (kernel := self.kernels.get(candidate.kernel)) is None:
            return []
        health, signature = self.state.health, self.signature
        for given in (signature, self._as_given_to(candidate)):
            if ban := health.ban_of(kernel, given):
                return [demoted(ban.reason)]
        self.self_test([candidate])
        verdict = self.state.self_tests.known(kernel, signature.device)
        if verdict is None:
            return [] if self._call is None else [say("refusal.untested")]
        return self.known_refusals(candidate) or self._obstacles(kernel, verdict.traits)

    def _obstacles(self, kernel: Kernel, traits: Traits) -> list[Text]:
        """Returns the reasons that hold only during a graph capture."""
        health = self.state.health
        if not self.signature.capturing:
            return []
        if not health.record(kernel, self.signature).has_run:
            return [say("refusal.new_in_capture")]
        can_check = traits.repairable and health.counters.is_allocated
        if kernel.lossy and self.settings.guards and not can_check:
            return [say("refusal.unchecked_in_capture")]
        return []

    def self_test(self, candidates: Iterable[Candidate]) -> None:
        """Waits for the self-tests of those that have had none."""
        tests, device = self.state.self_tests, self.signature.device
        ours = {each: self.kernels[each.kernel] for each in candidates if each.kernel != "sdpa"}
        untested = {each: k for each, k in ours.items() if tests.known(k, device) is None}
        if self._call is None:
            self.untested.update(untested)
        elif untested:
            tests.wait_for(dict.fromkeys(untested.values()), device)

    def self_test_failure(self, backend: str, wait: bool = False) -> Text:
        """Returns how a backend failed its self-test, if it has. With `wait`, it gets one first."""
        if (kernel := self.kernels.get(backend)) is None:
            return ""
        if wait and self._call is not None:
            self.state.self_tests.failure(kernel, self.signature.device)
        return self._failure_on(kernel, self.signature.device)

    def _failure_on(self, kernel: Kernel, device: Device) -> Text:
        tests = self.state.self_tests
        verdict = tests.known(kernel, device) if tests.is_testable(kernel, device) else None
        if verdict is None or verdict.state != "broken":
            return ""
        return say("refusal.self_test_failed", detail=verdict.detail)

    def lacking(self, backend: str) -> list[Text]:
        """Returns why this machine can run no call at all on a backend, if it cannot."""
        if (kernel := self.kernels.get(backend)) is None:
            return []
        device = self.signature.device  # one call on the CPU says nothing of a machine with a GPU
        device = device if device.is_gpu else self.state.hardware.main_device()
        if failure := self._failure_on(kernel, device):
            return [failure]
        return self.state.builds.device_refusals(kernel, device)

    def has_demoted_layers(self, candidate: Candidate) -> bool:
        """Says whether the data of some layers has defeated it on this class of shape."""
        kernel = self.kernels.get(candidate.kernel)
        return bool(kernel and self.state.health.record(kernel, self.signature).in_layers)

    def times(self, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
        """Returns their milliseconds and sdpa's, timing those that have none.

        One is missing where `cannot_time` says why, or where it failed and is now banned.
        """
        stored, signature = self.state.timings, self.signature
        wanted = tuple(dict.fromkeys((SDPA, *candidates)))
        if not (self.cannot_time or set(wanted) <= stored.of(signature).keys()):
            self.cannot_time = self._measure(wanted)
        known = stored.best_known(signature, wanted) if self.cannot_time else stored.of(signature)
        return {each: known[each] for each in wanted if each in known}

    def _measure(self, candidates: tuple[Candidate, ...]) -> Text:
        """Times them, and returns why that could not be done, if it could not."""
        if self.signature.capturing:
            return say("timing.in_capture")
        if self._call is None:
            return say("timing.not_yet")
        stored, key, bans = self.state.timings, self.signature.shape_class, self.bans
        if not sync.has_come(due := stored.retries.due_at(key)):
            self._retry_at.append(due)
            return say("timing.resting")
        with stored.lock:
            stored.store.read_again()
            known = stored.of(self.signature)
            if not (missing := [each for each in candidates if each not in known]):
                return ""
            # The quickest that has a time sets the scale of the new ones.
            anchors = sorted((each for each in candidates if each in known), key=known.__getitem__)
            entrants = [*anchors[:1], *missing]
            result = self.autotune(entrants)
            if entrants[0] in result.ms:
                stored.add(self.signature, result.charged(), result.is_doubtful)
        if result.errors:
            return self._note_incomplete(next(iter(result.errors.values())))
        self.state.findings.withdraw("not-timed", subject=self.signature.as_message())
        is_whole = set(candidates) <= stored.of(self.signature).keys()
        return "" if is_whole or self.bans != bans else say("timing.no_clock")

    def _note_incomplete(self, error: Exception) -> Text:
        """Tells the user of a timing that met trouble, and has it tried again later."""
        backoff, signature = self.state.timings.retries, self.signature
        backoff.failed(signature.shape_class)
        self._retry_at.append(backoff.due_at(signature.shape_class))
        cause = say("timing.out_of_memory") if is_out_of_memory(error) else brief(error)
        summary = say("timing.incomplete", call=signature.as_message(), cause=cause)
        fix = say("timing.incomplete.fix")
        finding = Finding("not-timed", "warning", summary, fix, subject=signature.as_message())
        self.state.findings.note(finding)
        return say("timing.failed", cause=cause)

    def autotune(self, candidates: Iterable[Candidate]) -> Result:
        """Times the candidates on this call, and bans those whose errors would come again."""
        state, signature, call = self.state, self.signature, self._call
        assert call is not None
        contenders = {each: self.steps.contender(each) for each in candidates}
        if segments := segments_of(call):
            segments.bounds()  # bad offsets would time an empty call
        is_shared = state.self_tests.is_testing()  # that child runs kernels on this GPU too
        with state.host.unrecorded(), torch.cuda.device(call.q.device if call.q.is_cuda else -1):
            result = Autotuner(state.host, signature, contenders).run(call)
        if state.host.is_recording():  # the malloc graph cannot reuse what torch cached meanwhile
            torch.cuda.empty_cache()
        result.is_doubtful |= is_shared or state.self_tests.is_testing()
        for candidate, error in list(result.errors.items()):
            kernel, crashes = state.kernels.get(candidate.kernel), state.health.crashes
            if is_sticky(error):  # the first in order is the cause, since each run ends in a wait
                told = crashes.blame(kernel, signature, error) if kernel else None
                raise RestartNeeded(told or crashes.suspect([], error)) from error
            if kernel and not (is_out_of_memory(error) or isinstance(error, NonFiniteSample)):
                state.health.ban(kernel, signature, raised(error))
                del result.errors[candidate]
        log.debug("Attention Router: milliseconds for %s: %s", signature, result.ms)
        return result

    def plan(
        self, request: Request, routes: Sequence[Route], record: Callable[[Route], Count]
    ) -> Plan:
        """Makes the routes ready to run. `record` gives the place where a route's calls count."""
        signature, first, caller = self.signature, routes[0], request.caller
        must_run = request.must_run_as_asked or (request.strict and first.untouched)
        if must_run and first.backend != request.backend and not first.is_as_asked:
            raise request.unsupported(signature, *first.reasons)
        self._test_again_later()
        steps = self.steps.for_routes(routes, request, record)
        kernels = (self.kernels.get(route.backend) for route in routes if not route.function)
        is_lossy = any(kernel and kernel.lossy for kernel in kernels)
        # An execution mode only ever takes a call away from a kernel.
        is_usual = not (signature.irregular or signature.side_stream or signature.capturing)
        may_change = self._retry_at or caller.limit == "role" or steps[0].timed_flops
        return Plan(
            steps,
            signature,
            request,
            self.state.host,
            min(self._retry_at, default=None),
            is_lossy,
            is_exact=not (is_lossy or caller.fallback.may_be_lossy),
            fast_path_ok=is_usual and not may_change and sdpa.keeps_form(steps[0].run),
        )

    def _test_again_later(self) -> None:
        """Restarts unfinished self-tests in the background. Each that ends drops the plans."""
        tests, device = self.state.self_tests, self.signature.device
        if self._unverified and not self.signature.capturing:
            tests.start(self._unverified, device)
            self._retry_at += (tests.retry_at(kernel, device) for kernel in self._unverified)

    def route_taken(self, routes: Sequence[Route], call: Call) -> Route:
        """Returns the route that would take this very call, by its mask and past failures."""
        why: list[Text] = []
        for route in routes:
            kernel = self.kernels.get(route.backend)
            record = kernel and self.state.health.record(kernel, self.signature)
            if record and record.demotion:
                why.append(about(route.backend, record.refusal().reason))
            elif route.drops_mask and masks.MaskReader().visible_keys(call) is None:
                why.append(about(route.backend, masks.refusal(self.signature).reason))
            else:
                break
        if route.is_untimed and not self.signature.capturing:
            return replace(route, backend="fastest")
        untested = [say("refusal.untested")] if route.candidate in self.untested else []
        return replace(route, reasons=(*why, *route.reasons, *untested))
