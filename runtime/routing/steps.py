"""Makes a route ready to run: a kernel, torch or someone else's function, under its guard."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ...kernels.backends import sdpa
from ...kernels.backends.own import is_shipped
from ...kernels.backends.sdpa_pieces import Listener
from ...kernels.bounded import Bounded
from ...kernels.call import Call, Runner
from ...kernels.contract import Kernel, Traits
from ...kernels.layout import Layout
from ...kernels.signature import Signature
from ...messages.message import Text, say
from ..calls.caller import Caller, Function
from ..calls.describe import dtype_name
from ..calls.scope import Scope
from ..guards.guard import Guard, Run
from ..guards.outcomes import Failure, Fault
from ..system.findings import Finding
from . import masks, recovery, stock
from .autotune import timings
from .autotune.timer import TimedCandidate
from .ledger.rows import Count
from .plan import Step
from .request import Candidate, Request, Route, split
from .sparse.controller import Controller
from .state import State

WIDEST_REPAIRED_HEAD = 256
Record = Callable[[Route], Count]


def _on_own(which: str, call: Call) -> Any:
    assert call.own is not None  # only a hook's caller leads here
    return call.own(call, which)


def _run_if_admitted(runner_for: Callable[[Call], Run | Failure], call: Call) -> Any:
    run = runner_for(call)
    return run if isinstance(run, Failure) else run(call)


@dataclass(frozen=True)
class StepBuilder:
    """Builds the steps for one signature, in one run of a node."""

    state: State
    scope: Scope
    signature: Signature
    caller: Caller

    @property
    def _layout(self) -> Layout | None:
        return stock.layout_for(self.signature, self.caller, self.state.host)

    def for_routes(
        self, routes: Sequence[Route], request: Request, record: Record
    ) -> tuple[Step, ...]:
        """Returns a step for each route. The last that is no retry raises the caller's errors."""
        last = sum(not route.retries for route in routes) - 1
        steps = []
        for place, route in enumerate(routes):
            if unchecked := self._unchecked(route):
                self.scope.unchecked.setdefault(unchecked, None)
            if route.retries:
                steps.append(self._retry(route, route.retries, record))
            elif function := route.function:
                steps.append(self._on_function(route, function, record, place == last))
            elif route.replaces and not route.replaces.is_models:
                steps.append(self._substitute(route, route.replaces, record))
            else:
                steps.append(self._on_backend(route, request, record))
        return tuple(steps)

    def contender(self, candidate: Candidate) -> TimedCandidate:
        """Makes a candidate ready to be timed."""
        if candidate.kernel == "sdpa":
            run, is_checked = self._on_torch(candidate.drops_mask), False
        else:
            guard = self._guard(candidate, None)
            run, is_checked = guard.for_timing, guard.checks_all
        if candidate.drops_mask:
            run = masks.OnRemovableMask(run)
        return TimedCandidate(run, is_checked)

    def _on_backend(self, route: Route, request: Request, record: Record) -> Step:
        signature = self.signature
        is_large = signature.flops >= timings.SMALLEST_TIMED_FLOPS
        is_timed = is_large and signature.device.is_nvidia and not signature.irregular
        flops = signature.flops if is_timed else 0
        if route.backend == "sdpa":
            run = self._on_torch(route.drops_mask, self._note_no_fused_kernel)
            return Step(route, run, record, None, flops)
        guard = self._guard(route.candidate, partial(record, route))
        if not route.sparse:
            return Step(route, guard, record, guard, flops)
        values = getattr(self.state.kernels[route.sparse.variant], "values", "")
        sparse = Controller(guard, self.state.ledger, request.sparse, values, route.sparse)
        return Step(route, sparse, record, guard, flops)

    def _on_torch(self, drops_mask: bool, listener: Listener | None = None) -> Run:
        if not drops_mask:
            return sdpa.prepare(self.signature, self._layout, listener)
        attend = sdpa.prepare(self.signature.without_mask(), None, listener)
        dropping = masks.KeyDropping(self.signature, attend, lambda _: [], self._layout)
        return partial(_run_if_admitted, dropping.runner_for)

    def _guard(self, candidate: Candidate, count: Callable[[], Count] | None) -> Guard:
        """Puts a kernel under its guard. `count` counts its calls, and is None for a timing."""
        state, signature, kernel = self.state, self.signature, self.state.kernels[candidate.kernel]
        verdict = state.self_tests.known(kernel, signature.device)
        traits = verdict.traits if verdict else Traits()
        if not is_shipped(signature):
            traits = replace(traits, repairable=traits.repairable and self._can_repair())
        admit = partial(self._admit, kernel, traits, count)
        runner_for: Callable[[Call], Run | Failure]
        if candidate.drops_mask:
            attend = self._prepared(kernel, signature.without_mask())
            runner_for = masks.KeyDropping(signature, attend, admit, None).runner_for
        else:
            attend = self._prepared(kernel, signature)
            runner_for = lambda _: attend  # noqa: E731
            admit(signature)
        place = state.health, self.scope, signature, state.settings
        return Guard(*place, kernel, runner_for, traits, self._layout)

    def _admit(
        self, kernel: Kernel, traits: Traits, count: Callable[[], Count] | None, given: Signature
    ) -> list[Text]:
        """Returns the reasons against these lengths. With none, they count as set up."""
        if count is None:
            return []
        reasons = refusals_in_node(kernel, traits, given, self.scope)
        if kernel.slow_on_new_lengths and not reasons:
            lengths_in(self.scope, given).note_set_up(given, count())
        return reasons

    def _prepared(self, kernel: Kernel, signature: Signature) -> Runner:
        library = self.caller.library
        if library and library.called and library.runs == kernel.name:
            return kernel.prepare_as_called(signature, library.called)
        return kernel.prepare(signature)

    def _on_function(self, route: Route, function: Function, record: Record, is_last: bool) -> Step:
        run = partial(_on_own, "model" if function.is_models else "fallback")
        if is_last:
            return Step(route, run, record)
        guard = self._guard_of(function, run)
        # A substitute tells the user itself.
        return Step(route, guard, record, None if function.has_substitute else guard)

    def _substitute(self, route: Route, library: Function, record: Record) -> Step:
        def tell_user(trouble: Text) -> None:
            scope, name = self.scope, library.name
            trouble = trouble or split(route.reasons[0])[1]
            summary = say("broken.replaced", node=scope.label, function=name, trouble=trouble)
            fix, subject = say("broken.replaced.fix"), (scope.node_id, name)
            finding = Finding("library-replaced", "warning", summary, fix, subject=subject)
            self.state.ledger.note(finding)

        guard = self._guard_of(library, partial(_on_own, "substitute"))
        return Step(route, guard, record, tell_user=tell_user)

    def _guard_of(self, function: Function, run: Run) -> Guard:
        state, signature = self.state, self.signature
        traits = Traits(repairable=function.is_models and self._can_repair())
        place = state.health, self.scope, signature, state.settings
        return Guard(*place, function, lambda _: run, traits)

    def _can_repair(self) -> bool:
        """Says whether our exact kernel is known to take this call. It waits for no self-test."""
        signature, triton = self.signature, self.state.kernels.get("triton")
        if triton is None or signature.head_dim > WIDEST_REPAIRED_HEAD:
            return False
        tests, device = self.state.self_tests, signature.device
        verdict = tests.known(triton, device) if tests.is_testable(triton, device) else None
        if verdict is None or verdict.state != "working":
            return False
        return not triton.refusals(signature, verdict.traits)

    def _retry(self, route: Route, fault: Fault, record: Record) -> Step:
        state, scope = self.state, self.scope

        def tell_user(trouble: Text) -> None:
            if fault is Fault.OUT_OF_MEMORY:
                call, fix = self.signature.as_message(), say("memory.in_slices.fix")
                summary = say("memory.in_slices", node=scope.label, call=call)
                finding = Finding("in-slices", "warning", summary, fix, subject=scope.node_id)
            else:
                summary = say("fixup.finding", node=scope.label, faults=trouble)
                subject = scope.node_id, fault.name.lower()
                finding = Finding("mended", "info", summary, subject=subject)
            state.ledger.note(finding)

        describe = partial(state.signature_of, caller=self.caller)
        run = recovery.Retry(fault, describe, self._layout, state.host)
        return Step(route, run, record, tell_user=tell_user)

    def _note_no_fused_kernel(self, dtype: torch.dtype | None) -> None:
        how = say("memory.in_pieces")
        if dtype and dtype_name(dtype) != self.signature.dtype:
            how = say("memory.in_dtype", dtype=dtype_name(dtype))
        elif dtype:
            how = say("memory.reshaped")
        call = self.signature.as_message()
        summary = say("memory.no_fused_kernel", node=self.scope.label, call=call, how=how)
        finding = Finding("no-fused-kernel", "info", summary, subject=self.scope.node_id)
        self.state.ledger.note(finding)

    def _unchecked(self, route: Route) -> Text:
        """Names what runs the call, if that may turn finite inputs into NaN unnoticed."""
        has_guards, function = self.state.settings.guards, route.function
        if route.untouched or (route.by_model and has_guards):
            return ""  # the library's hook looks at each result
        if kernel := self.state.kernels.get(route.backend):
            is_open = kernel.lossy and not has_guards
            return say("who.unguarded_kernel", backend=kernel.name) if is_open else ""
        if function is None:
            return ""
        may_be_lossy = function.may_be_lossy and self.signature.device.is_gpu
        return function.name if function.owner != "comfy" or may_be_lossy else ""


FREE_LENGTHS = 6
CALLS_PER_LENGTH = 200  # further ones are earned by use
MOST_REMEMBERED = 256


class Lengths:
    """The lengths of one family of calls in a node, for kernels that pay for each new one."""

    def __init__(self) -> None:
        self.set_up: Bounded[tuple[int, int, int], Count] = Bounded(MOST_REMEMBERED)
        self._growing: Bounded[int, bool] = Bounded(MOST_REMEMBERED)  # by kv_len, as first used

    def are_growing_at(self, kv_len: int) -> bool:
        """Says whether it is the third in a rising run. Two may be two prompts."""
        if kv_len not in self._growing:
            before = list(self._growing)[-2:]
            self._growing[kv_len] = len(before) == 2 and before[0] < before[1] < kv_len
        return self._growing[kv_len]

    def note_set_up(self, signature: Signature, count: Count) -> None:
        """Notes that a kernel has paid for these lengths."""
        self.set_up[signature.sizes] = count

    def too_many(self, signature: Signature) -> bool:
        """Says whether new lengths would cost more than the calls so far have earned."""
        if signature.sizes in self.set_up:
            return False
        calls = sum(count.count for count in set(self.set_up.values()))
        return len(self.set_up) >= FREE_LENGTHS + calls // CALLS_PER_LENGTH


def lengths_in(scope: Scope, signature: Signature) -> Lengths:
    if signature.family not in scope.lengths:
        scope.lengths[signature.family] = Lengths()
    lengths: Lengths = scope.lengths[signature.family]
    return lengths


def refusals_in_node(
    kernel: Kernel, traits: Traits, signature: Signature, scope: Scope
) -> list[Text]:
    """Returns the reasons against a self-tested kernel, with the lengths that it has used up."""
    if reasons := kernel.refusals(signature, traits):
        return reasons
    if kernel.slow_on_new_lengths and lengths_in(scope, signature).too_many(signature):
        return [say("refusal.changing_lengths")]
    return []
