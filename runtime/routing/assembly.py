"""Makes a route ready to run: a kernel, torch or the caller's own function, under its guard."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ...kernels.backends import sdpa
from ...kernels.backends.sdpa_pieces import Listener
from ...kernels.call import Call, Runner
from ...kernels.contract import Kernel, Traits
from ...kernels.layout import Layout
from ...kernels.signature import Signature
from ...messages.message import Text, say
from ..calls.describe import dtype_name
from ..calls.origin import MAY_BE_LOSSY, PREFERRED
from ..calls.scope import Scope
from ..guards.guard import Guard, Job, Run
from ..guards.outcomes import Failure
from ..guards.slices import Slices
from ..guards.watch import Subject
from ..system.findings import Finding
from . import unmasking
from .ledger.rows import Count
from .plan import Step
from .policy import never_slower, stock
from .policy.eligibility import Eligibilities, refusals_of
from .policy.lengths import lengths_in
from .request import Candidate, Request, Route
from .sparse.runner import SparseCalls
from .state import State
from .tuning.race import Contender

WIDEST_REPAIRED_HEAD = 256


def _own_function(by_model: bool, call: Call) -> Any:
    assert call.own is not None  # only a hook's origin leads here
    return call.own(call, by_model)


def _run_if_admitted(runner_for: Callable[[Call], Run | Failure], call: Call) -> Any:
    run = runner_for(call)
    return run if isinstance(run, Failure) else run(call)


@dataclass(frozen=True)
class Assembly:
    state: State
    scope: Scope
    request: Request
    signature: Signature
    record: Callable[[Route], Count]  # where the calls on a route are counted

    @property
    def _layout(self) -> Layout | None:
        return stock.layout_for(self.signature, self.request.origin, self.state.host)

    def step(self, route: Route, is_last: bool) -> Step:
        signature = self.signature
        if unchecked := self._unchecked(route):
            self.scope.unchecked.setdefault(unchecked, None)
        if route.is_callers_own:
            own = partial(_own_function, route.by_model)
            guard = None if is_last else self._guard_of_own(route, own)
            return Step(route, guard or own, self.record, guard)
        is_large = signature.flops >= never_slower.SMALLEST_TIMED_FLOPS
        is_timed = is_large and signature.device.is_nvidia and not signature.irregular
        flops = signature.flops if is_timed else 0
        if route.backend == "sdpa":
            run = self._on_torch(route.drops_mask, self._note_no_fused_kernel)
            return Step(route, run, self.record, None, flops)
        guard = self._guard(route.candidate, partial(self.record, route))
        if not route.sparse:
            return Step(route, guard, self.record, guard, flops)
        values = getattr(self.state.kernels[route.sparse.variant], "values", "")
        sparse = SparseCalls(guard, self.state.ledger, self.request.sparse, values, route.sparse)
        return Step(route, sparse, self.record, guard, flops)

    def contender(self, candidate: Candidate) -> Contender:
        """The same for timing."""
        if candidate.kernel == "sdpa":
            run, is_checked = self._on_torch(candidate.drops_mask), False
        else:
            guard = self._guard(candidate, None)
            run, is_checked = guard.for_timing, guard.checks_all
        if candidate.drops_mask:
            run = unmasking.OnRemovableMask(run)
        return Contender(run, is_checked)

    def slices(self) -> Slices:
        return Slices(self.signature, self._layout, self.state.host, self._note_slices)

    def _note_slices(self) -> None:
        summary = say("memory.in_slices", node=self.scope.label, call=self.signature.as_message())
        name, fix = f"in-slices:{self.scope.node_id}", say("memory.in_slices.fix")
        self.state.ledger.note(Finding(name, "warning", summary, fix))

    def _note_no_fused_kernel(self, dtype: torch.dtype | None) -> None:
        how = say("memory.in_pieces")
        if dtype and dtype_name(dtype) != self.signature.dtype:
            how = say("memory.in_dtype", dtype=dtype_name(dtype))
        elif dtype:
            how = say("memory.reshaped")
        call, name = self.signature.as_message(), f"no-fused-kernel:{self.scope.node_id}"
        summary = say("memory.no_fused_kernel", node=self.scope.label, call=call, how=how)
        self.state.ledger.note(Finding(name, "info", summary))

    def _on_torch(
        self, drops_mask: bool, listener: Listener | None = None
    ) -> Callable[[Call], Any]:
        if not drops_mask:
            return sdpa.prepare(self.signature, self._layout, listener)
        attend = sdpa.prepare(self.signature.without_mask(), None, listener)
        dropping = unmasking.KeyDropping(self.signature, attend, lambda _: [], self._layout)
        return partial(_run_if_admitted, dropping.runner_for)

    def _guard(self, candidate: Candidate, count: Callable[[], Count] | None) -> Guard:
        """`count` is of its calls. With none it is only timed, and so earns no further lengths."""
        state, signature, kernel = self.state, self.signature, self.state.kernels[candidate.kernel]
        verdict = state.safety.verdicts.known(kernel, signature.device)
        traits = verdict.traits if verdict else Traits()
        admit = partial(self._admit, kernel, traits, count)
        runner_for: Callable[[Call], Run | Failure]
        if candidate.drops_mask:
            attend = self._prepared(kernel, signature.without_mask())
            runner_for = unmasking.KeyDropping(signature, attend, admit, None).runner_for
        else:
            attend = self._prepared(kernel, signature)
            runner_for = lambda _: attend  # noqa: E731
            admit(signature)
        job = Job(
            Subject(kernel.name, kernel=kernel), runner_for, signature, self.scope, state.settings
        )
        return Guard(state.safety, replace(job, traits=traits, layout=self._layout))

    def _admit(
        self, kernel: Kernel, traits: Traits, count: Callable[[], Count] | None, given: Signature
    ) -> list[Text]:
        """The reasons against it. With none, these lengths count as set up."""
        if count is None:
            return []
        reasons = refusals_of(kernel, traits, given, self.scope)
        if kernel.slow_on_new_lengths and not reasons:
            lengths_in(self.scope, given).note_set_up(given, count())
        return reasons

    def _prepared(self, kernel: Kernel, signature: Signature) -> Runner:
        if (library := self.request.origin.library) and library.backend == kernel.name:
            return kernel.prepare_as_called(signature, library.called)
        return kernel.prepare(signature)

    def _guard_of_own(self, route: Route, own: Run) -> Guard:
        origin, state = route.origin, self.state
        subject = Subject(origin.owner_of_function, "caller")
        if route.by_model:
            subject = Subject(origin.override or PREFERRED, "model")
        traits = Traits(repairable=route.by_model and self._triton_is_ready())
        job = Job(subject, lambda _: own, self.signature, self.scope, state.settings, traits)
        return Guard(state.safety, job)

    def _triton_is_ready(self) -> bool:
        """It never waits for a self-test."""
        triton = Eligibilities(self.state, self.scope, self.signature)[Candidate("triton")]
        fits = self.signature.head_dim <= WIDEST_REPAIRED_HEAD
        return fits and triton.is_tested and not triton.refusals

    def _unchecked(self, route: Route) -> Text:
        """Names what runs the call, if that may turn finite inputs into NaN unnoticed."""
        origin, kernel = route.origin, self.state.kernels.get(route.backend)
        if route.untouched or (route.by_model and self.state.settings.guards):
            return ""  # the library's hook looks at each result
        if kernel:
            is_open = kernel.lossy and not self.state.settings.guards
            return say("who.unguarded_kernel", backend=kernel.name) if is_open else ""
        if route.by_model:
            return origin.override or PREFERRED
        may_be_lossy = origin.host_runs in MAY_BE_LOSSY and self.signature.device.is_gpu
        is_open = route.is_callers_own and bool(origin.wrapper or may_be_lossy)
        return origin.owner_of_function if is_open else ""
