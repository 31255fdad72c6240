"""Gets the policy its facts, and turns its routes into a plan. This slow path runs once a shape."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ...kernels.backends import sdpa
from ...kernels.call import Call
from ...kernels.contract import Kernel
from ...messages.message import Text, say
from ..calls.origin import MAY_BE_LOSSY
from . import unmasking
from .assembly import Assembly
from .plan import Plan
from .policy import never_slower, rules, stock
from .policy.eligibility import Eligibilities
from .policy.facts import Facts, NeedsSelfTest, NeedsTiming
from .policy.lengths import lengths_in
from .request import Candidate, Route, about
from .tuning import measuring


def plan(assembly: Assembly, call: Call) -> Plan:
    inquiry, kernels = _Inquiry(assembly, call), assembly.state.kernels
    routes = inquiry.decide()
    rules.enforce(assembly.signature, assembly.request, routes[0])
    steps = tuple(assembly.step(route, route is routes[-1]) for route in routes)
    ours = (kernels.get(route.backend) for route in routes if not route.is_callers_own)
    is_lossy = any(kernel and kernel.lossy for kernel in ours)
    signature, origin = assembly.signature, assembly.request.origin
    # An execution mode only ever takes a call away from a kernel.
    is_usual = not (signature.irregular or signature.side_stream or signature.capturing)
    is_settled = is_usual and not (inquiry.retry_at or origin.no_lossy or steps[0].timed_flops)
    return Plan(
        steps,
        signature,
        assembly.request,
        inquiry.retry_at,
        is_lossy,
        is_exact=not is_lossy and origin.host_runs not in MAY_BE_LOSSY,
        holds_always=is_settled and sdpa.keeps_form(steps[0].run),
        slices=None if routes[-1].is_callers_own else assembly.slices(),
    )


def explain(assembly: Assembly, call: Call) -> Route:
    """The route that would take this call. It starts no self-test, and times and writes nothing."""
    inquiry, state = _Inquiry(assembly, call, may_act=False), assembly.state
    why: list[Text] = []
    for route in inquiry.decide():
        kernel = state.kernels.get(route.backend)
        watch = kernel and state.safety.watch_outside_layers(kernel, assembly.signature)
        if watch and watch.demotion:
            why.append(about(route.backend, watch.refusal().reason))
        elif route.drops_mask and unmasking.MaskReader().visible_keys(call) is None:
            why.append(about(route.backend, unmasking.refusal(assembly.signature).reason))
        else:
            break
    if route.is_untimed and not assembly.signature.capturing:
        return replace(route, backend="fastest")
    untested = [say("refusal.untested")] * (route.candidate in inquiry.presumed_working)
    return replace(route, reasons=(*why, *route.reasons, *untested))


def foresee(assembly: Assembly) -> tuple[Route, bool]:
    """The first route of a call yet to be made, and whether no test or timing could change it."""
    inquiry = _Inquiry(assembly, None, may_act=False)
    return inquiry.decide()[0], not (inquiry.cannot_time or inquiry.presumed_working)


@dataclass
class _Inquiry:
    """Asks the policy until it has all that it needs."""

    assembly: Assembly
    call: Call | None
    may_act: bool = True
    cannot_time: Text = ""
    presumed_working: set[Candidate] = field(default_factory=set)
    raced: set[tuple[Candidate, ...]] = field(default_factory=set)
    retry_at: float | None = None

    def decide(self) -> tuple[Route, ...]:
        assembly, state, signature = self.assembly, self.assembly.state, self.assembly.signature
        timings: dict[Candidate, float] = {}
        are_growing = self._lengths_are_growing()
        while True:
            eligibility = Eligibilities(state, assembly.scope, signature)
            for candidate in self.presumed_working:
                eligibility[candidate] = replace(eligibility[candidate], is_tested=True)
            facts = Facts(
                state.settings,
                list(state.kernels),
                eligibility,
                stock.backend_for(signature, assembly.request.origin, state.host),
                are_growing,
                timings,
                self.cannot_time,
            )
            answer = rules.decide(signature, assembly.request, facts)
            if isinstance(answer, tuple):
                self._retry_self_tests(eligibility.troubled)
                return answer
            if isinstance(answer, NeedsTiming):
                timings = self._timings(answer.candidates)
            elif isinstance(answer, NeedsSelfTest):
                self._self_test(answer.candidates)

    def _lengths_are_growing(self) -> bool:
        signature = self.assembly.signature
        if not self.may_act or signature.flops < never_slower.SMALLEST_TIMED_FLOPS:
            return False
        return lengths_in(self.assembly.scope, signature).are_growing_at(signature.kv_len)

    def _self_test(self, candidates: tuple[Candidate, ...]) -> None:
        state = self.assembly.state
        if self.may_act:
            kernels = dict.fromkeys(state.kernels[each.kernel] for each in candidates)
            state.safety.verdicts.wait_for(kernels, self.assembly.signature.device)
        else:
            self.presumed_working.update(candidates)

    def _timings(self, candidates: tuple[Candidate, ...]) -> dict[Candidate, float]:
        timings, signature = self.assembly.state.timings, self.assembly.signature
        if set(candidates) <= (known := timings.of(signature)).keys():
            return known
        if signature.capturing:
            self.cannot_time = say("timing.in_capture")
        elif self.call is None or not self.may_act:
            self.cannot_time = say("timing.not_yet")
        elif candidates in self.raced:
            self.cannot_time = say("timing.no_clock")
        elif trouble := measuring.measure(self.assembly, self.call, candidates):
            self.cannot_time = trouble.reason
            self._retry_by(trouble.retry_at)
        self.raced.add(candidates)
        if self.cannot_time:
            return timings.best_known(signature, candidates)
        return timings.of(signature)

    def _retry_self_tests(self, kernels: list[Kernel]) -> None:
        """In the background. When one ends, the router drops its plans."""
        verdicts, signature = self.assembly.state.safety.verdicts, self.assembly.signature
        if kernels and self.may_act and not signature.capturing:
            verdicts.start(kernels, signature.device)
            for kernel in kernels:
                self._retry_by(verdicts.retry_at(kernel, signature.device))

    def _retry_by(self, moment: float) -> None:
        self.retry_at = moment if self.retry_at is None else min(moment, self.retry_at)
