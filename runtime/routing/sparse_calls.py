"""Runs the calls on a sparse route: each at its layer's share, or dense."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...kernels.backends import sdpa
from ...kernels.backends.triton_exact import tiled
from ...kernels.call import Call, Context, Sparsity
from ..guards.sampled_check import Reading
from ..guards.watch import STRIDES
from .ledger import Count
from .request import Route, SparseRoute
from .shares import Share
from .sparse_layers import SparseLayer

if TYPE_CHECKING:
    from .planner import Plan, Planner

SPREAD_ROWS, END_ROWS = 112, 8  # models put text and reference tokens first or last
GOLDEN_RATIO = (1 + 5**0.5) / 2
MOST_TRIES = 4
MOST_SHARES = 4096
OVER_BUDGET = "in some layers, no share that saves time met the error budget"


class _Detoured(Exception):
    """The guard ran the call on another backend, and counted it there."""

    def __init__(self, out: Tensor) -> None:
        self.out = out


def sampled_rows(length: int, device: torch.device) -> Tensor:
    """Each lies anywhere in its stretch, since even steps can hit one place in every frame."""
    ends = torch.arange(-END_ROWS, END_ROWS, device=device) % length
    stretches = torch.arange(SPREAD_ROWS, device=device, dtype=torch.float64)
    places = stretches + (stretches.square() * GOLDEN_RATIO).frac_()
    return torch.cat((ends, (places * (length / SPREAD_ROWS)).long()))


def _mark_of(call: Call) -> float:
    """Tells inputs apart. Where two share a mark, the error is still measured."""
    samples = (x[:, :, :: x.shape[2] // SPREAD_ROWS + 1] for x in call.qkv)
    return float(sum(x.sum(dtype=torch.float64) for x in samples))


class SparseCalls:
    def __init__(self, planner: Planner, route: Route, sparse: SparseRoute) -> None:
        router, self._options = planner.router, planner.request.sparse
        self._planner, self._most, self._tally = planner, sparse.most_that_pays, Count()
        self._values = router.kernels[sparse.variant].values  # type: ignore[attr-defined]
        self._count = planner.record(route)
        guard = planner.guard(router.kernels[route.backend], self._tally)
        self._guard = planner.metered(guard, self._count, self._tally)
        # Our kernel spreads a few rows over the whole GPU, where torch's may not.
        is_sound = guard.job.traits.repairable
        self._exact = tiled().attend if is_sound else sdpa.prepare(planner.signature)
        self._dense_plans: dict[str, Plan] = {}

    def __call__(self, call: Call) -> Tensor:
        scope, router = self._planner.scope, self._planner.router
        context = call.context = call.context or Context(
            scope.node_id, router.safety.layers.current(), scope.step
        )
        early = self._options.dense_percent
        if context.step and context.step.index / context.step.count + 1e-9 < early:
            return self._dense(call, f"the step is in the first {early:.0%}, which stay dense")
        budget = None if self._options.keep else self._options.error_budget
        record = router.ledger.sparse_layer(scope, context.layer, call.k.shape[2], budget)
        try:
            if self._options.keep:
                return self._at_fixed_share(call, self._options.keep, record)
            return self._within_budget(call, self._share_in(context), record)
        except _Detoured as detour:
            return detour.out

    def _share_in(self, context: Context) -> Share:
        shares, budget = self._planner.scope.shares, self._options.error_budget
        key = context.layer, self._planner.signature, budget
        if key not in shares:
            if len(shares) >= MOST_SHARES:
                shares.clear()
            shares[key] = Share(budget)
        share: Share = shares[key]
        return share

    def _dense(self, call: Call, because: str) -> Tensor:
        if because not in self._dense_plans:
            request = replace(self._planner.request, dense_because=because)
            self._dense_plans[because] = replace(self._planner, request=request).plan(call)
        return self._planner.run_counted(self._dense_plans[because], call)

    def _sparse(self, call: Call, keep: float) -> Tensor:
        assert call.context is not None
        context = call.context._replace(sparsity=Sparsity(keep, self._values))
        self._tally.count = 1
        out = self._guard(call.replace(context=context))
        if self._tally.count < 1:
            raise _Detoured(out)
        return out

    def _measure(self, out: Tensor, call: Call) -> Reading:
        with self._planner.router.host.unrecorded(), torch.cuda.device_of(out):
            rows = sampled_rows(call.q.shape[2], call.q.device)
            return Reading(out[:, :, rows], self._exact(call.replace(q=call.q[:, :, rows])))

    def _accept(self, keep: float, record: SparseLayer) -> None:
        self._count.count += 1
        record.note_sparse(keep)

    def _at_fixed_share(self, call: Call, keep: float, record: SparseLayer) -> Tensor:
        out = self._sparse(call, keep)
        if not record.sparse_calls % STRIDES[0]:
            record.note_reading(self._measure(out, call))
        self._accept(keep, record)
        return out

    def _within_budget(self, call: Call, share: Share, record: SparseLayer) -> Tensor:
        """A node's run starts afresh, so it repeats exactly. A program has no such start: there
        the share is kept by input, and so is worth a longer search."""
        mark = None if self._planner.scope.node_id else _mark_of(call)
        is_known = mark in share.by_inputs
        keep = (
            share.by_inputs[mark] if mark is not None and is_known else share.first_try(self._most)
        )
        out = None
        if keep is not None:
            may_lower = mark is not None and not is_known and share.calls == 1
            out, keep = self._search(call, share, keep, may_lower, record)
        if mark is not None:
            share.remember(mark, keep)
        if out is None:
            record.dense_calls += 1
            return self._dense(call, OVER_BUDGET)
        return out

    def _search(
        self, call: Call, share: Share, first: float, may_lower: bool, record: SparseLayer
    ) -> tuple[Tensor | None, float | None]:
        keep: float | None = first
        for tries in range(1, MOST_TRIES + 1):
            if keep is None:
                break
            out = self._sparse(call, keep)
            error = self._measure(out, call).error()
            if error <= share.budget:
                share.met(keep, error)
                if not (may_lower and tries < MOST_TRIES - 1 and share.keep < keep):
                    self._accept(keep, record)
                    record.note_error(error)
                    return out, keep
                keep = share.keep
            else:
                keep, may_lower = share.after_miss(keep, error, self._most), False
            del out  # before the next is made
            record.repeated_calls += 1
        share.give_up(self._most)
        return None, None
