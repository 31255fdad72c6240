"""Gets the policy its facts, and turns its route into a plan. This slow path runs once a shape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from ...kernels.backends import sdpa
from ...kernels.call import Call, Runner
from ...kernels.contract import Kernel, Traits
from ...kernels.layout import Layout
from ...kernels.signature import Signature
from ..calls.scope import Scope
from ..guards.demotions import Demotion
from ..guards.guard import Guard, Job
from . import measuring, never_slower, policy, stock, unmasking
from .facts import Facts, Need, NeedsSelfTest, NeedsTiming
from .ledger import Count
from .lengths import lengths_in
from .request import Request, Route, split_contender
from .sparse_calls import SparseCalls
from .standings import Standings

if TYPE_CHECKING:
    from .router import Router

NOT_TIMED_YET = "this class of shape has not been timed yet"
MASK_REMOVED = "the mask hides only whole keys, so it was removed"
MOST_UNMASKED_SHAPES = 256


@dataclass(slots=True)
class Plan:
    """A route, ready to run."""

    route: Route
    run: Runner | None  # None: the host's own function
    count: Count
    signature: Signature
    retry_at: float | None = None  # it was made under trouble that may have passed by then
    holds_always: bool = False  # under any circumstances
    is_reused: bool = False  # it holds always, and its exact shape came again


@dataclass(frozen=True)
class Planner:
    router: Router
    scope: Scope
    request: Request
    signature: Signature
    record: Callable[[Route], Count]  # where the calls on a route are counted
    passed_over: tuple[Demotion, ...] = ()  # only in the layer that is calling, or only for now
    may_unmask: bool = True

    @property
    def layout(self) -> Layout | None:
        return stock.layout_for(self.signature, self.request.origin, self.router.host)

    def plan(self, call: Call) -> Plan:
        inquiry = _Inquiry(self, call)
        route = inquiry.decide()
        policy.enforce(self.signature, self.request, route)
        if route.unmasked:
            return Plan(route, _Unmasked(self, route), Count(), self.signature, inquiry.retry_at)
        if route.sparse:
            self._note_unguarded(route)
            sparse = SparseCalls(self, route, route.sparse)
            return Plan(route, sparse, Count(), self.signature, inquiry.retry_at)
        count = self.record(route)
        run = self._runner(route, count)
        metered = run and self.metered(run, count, count)
        return Plan(route, metered, count, self.signature, inquiry.retry_at)

    def metered(self, run: Runner, row: Count, counted: Count) -> Runner:
        signature = self.signature
        is_large = signature.flops >= never_slower.SMALLEST_TIMED_FLOPS
        if row.meter and is_large and signature.device.is_nvidia and not signature.irregular:
            return row.meter.around(run, counted, signature.flops)
        return run

    def run_counted(self, plan: Plan, call: Call, calls: int = 1) -> Tensor:
        """For a plan inside another, where the host's own function is out of reach."""
        plan.count.count += calls
        return (plan.run or sdpa.prepare(self.signature, self.layout))(call)

    def explain(self, call: Call) -> Route:
        """Starts no self-test, times nothing and writes nothing."""
        inquiry = _Inquiry(self, call, may_act=False)
        route = inquiry.decide()
        if self.request.backend == "fastest" and route.reasons == (NOT_TIMED_YET,):
            return replace(route, backend="fastest")
        notes = [MASK_REMOVED] if route.unmasked else []
        if route.backend in inquiry.presumed_working:
            notes.append("it has yet to pass its self-test")
        return replace(route, reasons=(*route.reasons, *notes))

    def _unguarded(self, route: Route) -> str:
        """Names what runs the call, if that may turn finite inputs into NaN unnoticed."""
        origin, kernel = route.origin, self.router.kernels.get(route.backend)
        if route.untouched or (origin.override and self.router.settings.guards):
            return ""  # their hooks look at each result
        if kernel:
            is_open = kernel.lossy and not self.router.settings.guards
            return f"{kernel.name}, with the guards off" if is_open else ""
        if route.backend == "sdpa" or not (origin.override or origin.wrapper):
            is_other = route.backend == "comfy" and origin.host_runs == "other"
            return "ComfyUI's own attention" if is_other and self.signature.device.is_nvidia else ""
        return origin.override or f"the wrapper of SDPA from {origin.wrapper}"

    def _note_unguarded(self, route: Route) -> None:
        if unguarded := self._unguarded(route):
            self.scope.unchecked.setdefault(unguarded, None)

    def _runner(self, route: Route, count: Count) -> Runner | None:
        self._note_unguarded(route)
        if route.backend == "comfy" or route.untouched:
            return None
        if route.backend == "sdpa":
            return sdpa.prepare(self.signature, self.layout)
        kernel = self.router.kernels[route.backend]
        if kernel.slow_on_new_lengths:
            lengths_in(self.scope, self.signature).note_set_up(self.signature, count)
        return self.guard(kernel, count)

    def guard(self, kernel: Kernel, count: Count) -> Guard:
        safety = self.router.safety
        verdict = safety.verdicts.known(kernel, self.signature.device)
        traits = verdict.traits if verdict else Traits()
        job = Job(kernel, traits, self.signature, self.layout, self.scope, self.router.settings)
        if (library := self.request.origin.library) and library.backend == kernel.name:
            job = replace(job, as_called=library.called)
        return Guard(safety, job, _Detours(self, kernel, count))


@dataclass
class _Inquiry:
    """Asks the policy until it has all that it needs."""

    planner: Planner
    call: Call
    may_act: bool = True
    cannot_time: str = ""
    mask_is_removable: bool | None = None
    presumed_working: set[str] = field(default_factory=set)
    raced: set[tuple[str, ...]] = field(default_factory=set)
    retry_at: float | None = None

    def decide(self) -> Route:
        planner, router, signature = self.planner, self.planner.router, self.planner.signature
        if signature.capturing or not planner.may_unmask:
            self.mask_is_removable = False  # reading a mask waits for the GPU
        timings: dict[str, float] = {}
        are_growing = self._lengths_are_growing()
        while True:
            standings = Standings(router, planner.scope, signature, planner.passed_over)
            for name in self.presumed_working:
                standings[name] = replace(standings[name], is_tested=True)
            facts = Facts(
                router.settings,
                list(router.kernels),
                standings,
                stock.backend_for(signature, planner.request.origin, router.host),
                are_growing,
                timings,
                self.cannot_time,
                self.mask_is_removable,
            )
            answer = policy.decide(signature, planner.request, facts)
            if isinstance(answer, Route):
                self._retry_self_tests(standings.troubled)
                return answer
            if isinstance(answer, NeedsTiming):
                timings = self._timings(answer.contenders)
            else:
                self._meet(answer)

    def _lengths_are_growing(self) -> bool:
        signature = self.planner.signature
        if not self.may_act or signature.flops < never_slower.SMALLEST_TIMED_FLOPS:
            return False
        return lengths_in(self.planner.scope, signature).are_growing_at(signature.kv_len)

    def _meet(self, need: Need) -> None:
        router, signature = self.planner.router, self.planner.signature
        if not isinstance(need, NeedsSelfTest):
            self.mask_is_removable = unmasking.visible_keys(self.call) is not None
        elif self.may_act:
            kernels = [router.kernels[split_contender(name)[0]] for name in need.contenders]
            router.safety.verdicts.wait_for(dict.fromkeys(kernels), signature.device)
        else:
            self.presumed_working.update(need.contenders)

    def _timings(self, contenders: tuple[str, ...]) -> dict[str, float]:
        timings, signature = self.planner.router.timings, self.planner.signature
        timings.adopt_released(signature, contenders, keep=self.may_act)
        if set(contenders) <= (known := timings.of(signature)).keys():
            return known
        if signature.capturing:
            self.cannot_time = "nothing is timed during graph capture"
        elif not self.may_act:
            self.cannot_time = NOT_TIMED_YET
        elif contenders in self.raced:
            self.cannot_time = "the clock gave no usable time"
        elif trouble := measuring.measure(self.planner, self.call, contenders):
            self.cannot_time = trouble.reason
            self._retry_by(trouble.retry_at)
        self.raced.add(contenders)
        return timings.of(signature)

    def _retry_self_tests(self, kernels: list[Kernel]) -> None:
        """In the background. When one ends, the router drops its plans."""
        verdicts, signature = self.planner.router.safety.verdicts, self.planner.signature
        if kernels and self.may_act and not signature.capturing:
            verdicts.start(kernels, signature.device)
            for kernel in kernels:
                self._retry_by(verdicts.retry_at(kernel, signature.device))

    def _retry_by(self, moment: float) -> None:
        self.retry_at = moment if self.retry_at is None else min(moment, self.retry_at)


class _Detours:
    """Moves a call's count to the route that really ran it."""

    def __init__(self, planner: Planner, kernel: Kernel, count: Count) -> None:
        self._planner, self._kernel, self._count = planner, kernel, count
        self._without_kernel: dict[Demotion, Plan] = {}

    def note_recomputed(self, reason: str) -> None:
        self._count.count -= 1
        route = self._planner.request.route("sdpa", f"{self._kernel.name}: {reason}")
        self._planner.record(route).count += 1

    def run_without(self, demotion: Demotion, call: Call) -> Tensor:
        self._count.count -= 1
        if demotion.layers:  # one plan, and one row of the ledger, for all such layers
            demotion = replace(demotion, reason="in some layers, by their data", layers=())
        if (plan := self._without_kernel.get(demotion)) is None:
            demoted = (*self._planner.passed_over, demotion)
            request = self._planner.request  # a lack of memory is no reason to stop the prompt
            request = replace(request, strict=request.strict and demotion.by_data)
            plan = replace(self._planner, request=request, passed_over=demoted).plan(call)
            self._without_kernel[demotion] = plan
        return self._planner.run_counted(plan, call)


class _Unmasked:
    """Drops the keys that each call's mask hides, and plans for what is left."""

    def __init__(self, planner: Planner, route: Route) -> None:
        self._planner, self._route = planner, route
        self._by_shape: dict[object, Plan] = {}
        self._masked: Plan | None = None
        self._last = unmasking.LastMask()

    def __call__(self, call: Call) -> Tensor:
        kept = None if self._masked else unmasking.visible_keys(call, self._last)
        if kept is None:
            # This mask does more than hide keys, and the model's later ones will too.
            self._masked = self._masked or replace(self._planner, may_unmask=False).plan(call)
            return self._planner.run_counted(self._masked, call)
        counts = iter([1])  # once, though the batch may run item by item
        attend = partial(self._attend, lambda: next(counts, 0))
        return unmasking.attend_visible(attend, call, kept, self._planner.layout)

    def _record(self, inner: Route) -> Count:
        why = self._route.reasons if inner.backend == self._route.backend else inner.reasons
        route = replace(self._route, backend=inner.backend, reasons=(*why, MASK_REMOVED))
        return self._planner.record(route)

    def _attend(self, calls: Callable[[], int], call: Call) -> Tensor:
        planner, (batch, _, kv_len, _) = self._planner, call.k.shape
        if (plan := self._by_shape.get((batch, kv_len))) is None:
            if len(self._by_shape) >= MOST_UNMASKED_SHAPES:
                self._by_shape.clear()
            origin = replace(planner.request.origin, any_layout=True)
            plan = self._by_shape[batch, kv_len] = replace(
                planner,
                request=replace(planner.request, backend=self._route.backend, origin=origin),
                signature=replace(planner.signature.without_mask(), batch=batch, kv_len=kv_len),
                record=self._record,
            ).plan(call)
        return planner.run_counted(plan, call, calls())
