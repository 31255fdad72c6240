"""Runs the calls on a sparse route: each at the share that its layer's error budget needs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ....kernels.call import Call, Context, Sparsity
from ....messages.message import say
from ...calls.sparse_options import SparseOptions
from ...calls.token_kinds import spans_of_call
from ...guards.guard import Guard
from ...guards.outcomes import Failure, Fault
from ...guards.sampled_check import relative_errors
from ..ledger.ledger import Ledger
from ..ledger.sparse_layers import Reading, SparseLayer
from .budget import Share

MOST_TRIES = 4
MARKED_ROWS = 112
ALLOWANCE = 3.0  # one row, or one head, may have this many times the budget
OVER_BUDGET = say("sparse.over_budget")


def _mark_of(call: Call) -> float:
    """Tells inputs apart. Where two share a mark, the error is still measured."""
    samples = (x[:, :, :: x.shape[2] // MARKED_ROWS + 1] for x in call.qkv)
    return float(sum(x.sum(dtype=torch.float64) for x in samples))


def _error_of_layer(norms: Tensor) -> Tensor:
    """In the worst batch item, over all its heads, of which a quiet one cannot hide."""
    norms = norms.double()
    by_head = torch.linalg.vector_norm(norms, dim=3)
    worst_head = (by_head[..., 0] / by_head[..., 1]).max()
    worst_item = relative_errors(torch.linalg.vector_norm(norms, dim=1), ALLOWANCE).max()
    return torch.maximum(worst_item, worst_head / ALLOWANCE)


class SparseCalls:
    """It gives a Failure for each call that is to run dense."""

    def __init__(
        self, guard: Guard, ledger: Ledger, options: SparseOptions, values: str, most: float
    ) -> None:
        """`values` names the variant, and `most` is the largest share that pays."""
        self._guard, self._ledger, self._options = guard, ledger, options
        self._scope, self._values, self._most = guard.job.scope, values, most

    def __call__(self, call: Call) -> Any:
        scope, options = self._scope, self._options
        context = call.context = call.context or Context(
            scope.node_id, self._guard.safety.layers.current(), scope.step_of_call()
        )
        early = options.dense_percent
        done = scope.share_denoised(context.step) if early else None
        if done is not None and done + 1e-9 < early:
            return Failure(Fault.PASSED, say("sparse.early_step", share=early))
        queries, keys = spans_of_call(call.q.shape[2], call.k.shape[2])
        if keys:
            context = call.context = context._replace(query_spans=queries, key_spans=keys)
        budget = None if options.keep else options.error_budget
        record = self._ledger.sparse_layer(scope, context.layer, call.k.shape[2], budget)
        record.note_spans(context.key_spans)
        if options.keep:
            return self._at_fixed_share(call, options.keep, record)
        key = context.layer, self._guard.job.signature, budget
        if (share := scope.shares.get(key)) is None:
            share = scope.shares[key] = Share(options.error_budget)
        return self._within_budget(call, share, record)

    def _sparse(self, call: Call, keep: float) -> Any:
        assert call.context is not None
        context = call.context._replace(sparsity=Sparsity(keep, self._values))
        return self._guard(call.replace(context=context))

    def _measure(self, out: Tensor, call: Call, turn: int | None = None) -> Reading:
        with torch.cuda.device_of(out):
            return Reading(_error_of_layer(self._guard.inspection.measure(out, call, turn)))

    def _at_fixed_share(self, call: Call, keep: float, record: SparseLayer) -> Any:
        if type(out := self._sparse(call, keep)) is not Failure:
            record.note_reading(self._measure(out, call))
            record.note_sparse(keep)
        return out

    def _within_budget(self, call: Call, share: Share, record: SparseLayer) -> Any:
        """A node's run starts afresh, so it repeats exactly. A program has no such start: there
        the inputs choose the rows and the share, which is then worth a longer search."""
        mark = None if self._scope.node_id else _mark_of(call)
        is_known = mark in share.by_inputs
        keep = (
            share.by_inputs[mark] if mark is not None and is_known else share.first_try(self._most)
        )
        out = None
        if keep is not None:
            may_lower = mark is not None and not is_known and share.calls == 1
            turn = None if mark is None else hash(mark)
            out, keep = self._search(call, share, keep, may_lower, record, turn)
        if type(out) is Failure:
            return out
        if mark is not None:
            share.by_inputs[mark] = keep
        if out is None:
            record.dense_calls += 1
            return Failure(Fault.PASSED, OVER_BUDGET)
        return out

    def _search(
        self,
        call: Call,
        share: Share,
        keep: float | None,
        may_lower: bool,
        record: SparseLayer,
        turn: int | None,
    ) -> tuple[Any, float | None]:
        for tries in range(1, MOST_TRIES + 1):
            if keep is None:
                break
            if type(out := self._sparse(call, keep)) is Failure:
                return out, None
            error = self._measure(out, call, turn).error()
            if error <= share.budget:
                share.met(keep, error)
                if not (may_lower and tries < MOST_TRIES - 1 and share.keep < keep):
                    record.note_sparse(keep)
                    record.note_error(error)
                    return out, keep
                keep = share.keep
            else:
                keep, may_lower = share.after_miss(keep, error, self._most), False
            del out  # before the next is made
            record.repeated_calls += 1
        share.give_up(self._most)
        return None, None
