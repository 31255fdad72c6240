"""Turns the policy's route into something to run. This is the slow path, taken once per shape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from ...kernels.backends.sdpa import Attention, native_for
from ...kernels.base import Kernel, Traits
from ...kernels.registry import KERNELS
from ...kernels.signature import Signature
from ..calls.describe import Arguments, describe, under
from ..calls.scope import Scope
from ..guards import demotions
from ..guards import verdicts as backends
from ..guards.guard import Guard
from ..system import settings
from . import ledger, policy, tuner
from . import unmasking as masks
from .policy import Request, Route

FREE_PLANS = 6  # cuDNN plans that one model may ask for before its lengths count as ever-changing
CALLS_PER_PLAN = 200  # further plans are earned by use
UNMASK_FROM_FLOPS = 5e10  # below this, waiting to read the mask costs more than it can gain
MOST_REMEMBERED = 256


@dataclass(slots=True)
class Plan:
    route: Route
    run: Attention | None  # None: the host's own function
    row: ledger.Row | Tally


@dataclass(slots=True)
class Tally:
    """Stands in for the ledger's row where a call is recorded elsewhere."""

    count: int = 0

    def grow(self, kv_len: int) -> None:
        pass


@dataclass
class Planner:
    scope: Scope
    request: Request
    shape: Signature
    found: tuple[str, ...] = ()  # the circumstances of the call
    recorded: bool = True
    unmask: bool = True
    on_fault: Callable[[str], None] | None = None
    call: Signature = field(init=False)

    def __post_init__(self) -> None:
        self.call = under(self.shape, self.found)

    def route(self, given: Arguments | None) -> Route:
        """Without tensors nothing is timed."""
        return policy.decide(self.call, self.request, partial(self._fastest, given), self._refusal)

    def explain(self) -> Route:
        route = self.route(None)
        if route.backend != tuner.UNMASKED:
            return route
        note = "the mask is removed if it hides only whole keys, and the rest is routed anew"
        return replace(route, backend="fastest", reasons=(*route.reasons, note))

    def plan(self, given: Arguments | None) -> Plan:
        route = self.route(given)
        policy.enforce(self.call, self.request, route)
        if route.backend == tuner.UNMASKED:
            return Plan(route, Unmasking(self, route), Tally())
        return self.plan_for(route)

    def plan_for(self, route: Route) -> Plan:
        row = self.row(route)
        if route.backend not in KERNELS:
            return Plan(route, None if route.backend == "comfy" else native_for(self.shape), row)
        kernel = KERNELS[route.backend]

        def fell_back(reason: str) -> None:
            row.count -= 1
            self.row(self.request.route("sdpa", f"{kernel.name}: {reason}")).count += 1

        if kernel.plans_per_shape and len(self._planned()) < MOST_REMEMBERED:
            self._planned().add(self._lengths())
        return Plan(route, self.guard(kernel, self.call, self.on_fault or fell_back), row)

    def row(self, route: Route) -> Any:
        return ledger.row_for(self.scope, self.call, route) if self.recorded else Tally()

    def _traits(self, kernel: Kernel) -> Traits:
        verdict = backends.verdict(kernel, self.call.device, wait=not self.call.capturing)
        return verdict.traits if verdict else Traits()

    def guard(self, kernel: Kernel, call: Signature, on_fallback: Callable[[str], None]) -> Guard:
        return Guard(kernel, self._traits(kernel), call, self.scope, on_fallback)

    def _lengths(self) -> tuple[int, int, int]:
        return self.call.batch, self.call.q_len, self.call.kv_len

    def _planned(self) -> set[tuple[int, int, int]]:
        if len(self.scope.planned) >= MOST_REMEMBERED:
            self.scope.planned.clear()
        lengths: set[tuple[int, int, int]] = self.scope.planned.setdefault(self.call.family, set())
        return lengths

    def _refusal(self, kernel: Kernel) -> str | None:
        """Reasons that depend on what has run so far."""
        call, watches = self.call, dict(self.scope.watches)
        if call.capturing:
            watch = watches.get((kernel.name, call.shape_class))
            if watch is None or not watch.calls:
                return "it has not run this shape before the graph capture"
            if kernel.lossy and settings.current().guards and not self._traits(kernel).repairable:
                return "its output cannot be checked during graph capture without Triton"
        if kernel.plans_per_shape and self._lengths() not in self._planned():
            calls = sum(w.calls for (_, shape), w in watches.items() if shape[:-3] == call.family)
            if len(self._planned()) >= FREE_PLANS + calls // CALLS_PER_PLAN:
                return "the lengths keep changing, and each new one costs a slow planning step"
        return None

    def _fastest(self, given: Arguments | None, kernels: list[Kernel]) -> Route:
        call, key = self.call, tuner.key_for(self.call, kernels)
        ready = [k for k in kernels if not demotions.find(k, call) and not self._refusal(k)]
        timings = tuner.stored(key)
        if timings is None:
            if call.capturing:
                return self.request.route("sdpa", "nothing is timed during graph capture")
            if given is None:
                return self.request.route("fastest", "this class of shape has not been timed yet")
            sample = tuner.bounded(given, call)
            timings = tuner.tune(key, call, sample, self._runners(ready, sample), ready == kernels)
        allowed = {"sdpa", *(kernel.name for kernel in ready)}
        if not call.capturing and self.unmask:
            allowed.add(tuner.UNMASKED)
        best = tuner.quickest({name: ms for name, ms in timings.items() if name in allowed})
        gain = (timings["sdpa"] or 0.0) / (timings[best] or 1.0)
        reason = "measured fastest" + ("" if best == "sdpa" else f", {gain:.1f} times sdpa's speed")
        return self.request.route(best, reason, *filter(None, [self.request.exact]))

    def _runners(self, kernels: list[Kernel], sample: Arguments) -> dict[str, tuner.Runner]:
        def timed(guard: Guard, given: Arguments) -> Tensor:
            return guard.compute(given.q, given.k, given.v, given.mask, given.causal, given.scale)

        native = native_for(describe(sample))
        runners: dict[str, tuner.Runner] = {"sdpa": lambda given: native(*given)}
        for kernel in kernels:
            runners[kernel.name] = partial(timed, self.guard(kernel, self.call, lambda _: None))
        if sample.mask is not None and self.call.flops >= UNMASK_FROM_FLOPS:
            if masks.visible_keys(sample.mask, self.call.kv_len):
                unmasking = Unmasking(replace(self, recorded=False), self.request.route("sdpa"))
                runners[tuner.UNMASKED] = lambda given: unmasking(*given)
        return runners


class Unmasking:
    """Drops the keys that a mask hides, and runs what is left on the fastest unmasked backend."""

    def __init__(self, planner: Planner, route: Route) -> None:
        self.planner, self.route = planner, route
        self.inner: dict[tuple[object, ...], tuple[Plan, Any]] = {}
        self.masked: Plan | None = None
        self.last_row: Any = Tally()

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, *options: Any) -> Tensor:
        kept = None if self.masked else masks.visible_keys(mask, k.shape[2])
        if kept is None:
            # This mask does more than hide keys, and the model's later ones will too.
            self.masked = self.masked or replace(self.planner, unmask=False).plan(None)
            self.masked.row.count += 1
            return (self.masked.run or native_for(self.planner.shape))(q, k, v, mask, *options)
        out = masks.attend_visible(partial(self._attend, options), q, k, v, kept)
        self.last_row.count += 1
        return out

    def _attend(self, options: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        given, key = Arguments(q, k, v, None, *options), (q.shape, k.shape)
        if key not in self.inner:
            if len(self.inner) >= MOST_REMEMBERED:
                self.inner.clear()
            plan = replace(self.planner, shape=describe(given), recorded=False).plan(given)
            reasons = (*self.route.reasons, "the mask hides only whole keys, so it was removed")
            row = self.planner.row(replace(self.route, backend=plan.route.backend, reasons=reasons))
            self.inner[key] = plan, row
        plan, self.last_row = self.inner[key]
        return (plan.run or native_for(describe(given)))(*given)
