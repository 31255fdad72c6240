"""Runs the calls on a sparse route: each at the share that its layer's error budget needs."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....kernels.call import Call, Context, Sparsity
from ....kernels.sparse.orders import count_of, marked_in
from ....messages.message import say
from ...calls.choice import SparseOptions
from ...calls.token_kinds import spans_of_call
from ...guards.guard import Guard
from ...guards.outcomes import Failure, Fault
from ..ledger.ledger import Ledger
from ..ledger.sparse_layers import Reading, SparseLayer
from ..request import SparseRoute
from . import reuse
from .budget import LEAST_KEEP, Share
from .errors import error_of

MOST_TRIES = 4
MARKED_ROWS = 112
MOSTLY_MARKED = say("sparse.mostly_marked")
OVER_BUDGET = say("sparse.over_budget")


def _mark_of(call: Call) -> float:
    """Tells inputs apart. Where two share a mark, the error is still measured."""
    samples = (x[:, :, :: x.shape[2] // MARKED_ROWS + 1] for x in call.qkv)
    return float(sum(x.sum(dtype=torch.float64) for x in samples))


def _unmarked_share(call: Call) -> float:
    """Of all pairs of a query and a key. The others are always computed."""
    queries, keys = map(count_of, marked_in(call))
    return (1 - queries / call.q.shape[2]) * (1 - keys / call.k.shape[2])


def _computed(call: Call, keep: float) -> float:
    return keep + (1 - keep) * (1 - _unmarked_share(call))


class _Layer(NamedTuple):
    share: Share
    kept: reuse.KeptOrders


class SparseCalls:
    """It gives a Failure for each call that is to run dense."""

    def __init__(
        self, guard: Guard, ledger: Ledger, options: SparseOptions, values: str, route: SparseRoute
    ) -> None:
        """`values` names the variant."""
        self._guard, self._ledger, self._options = guard, ledger, options
        self._scope, self._values, self._route = guard.scope, values, route

    def __call__(self, call: Call) -> Any:
        scope, options = self._scope, self._options
        context = call.context = call.context or Context(
            scope.node_id, self._guard.health.layers.current(), scope.step_of_call()
        )
        early = options.dense_percent
        done = scope.share_denoised(context.step) if early else None
        scope.lacked_steps |= bool(early) and done is None
        if done is not None and done + 1e-9 < early:
            return Failure(Fault.PASSED, say("sparse.early_step", share=early))
        queries, keys = spans_of_call(call.q.shape[2], call.k.shape[2])
        if keys:
            context = call.context = context._replace(query_spans=queries, key_spans=keys)
        most = 1 - (1 - self._route.most_that_pays) / max(_unmarked_share(call), 1e-9)
        if most < LEAST_KEEP:
            return Failure(Fault.PASSED, MOSTLY_MARKED)
        budget = None if options.keep else options.error_budget
        record = self._ledger.sparse_layer(scope, context.layer, call.k.shape[2], budget)
        record.note_spans(context.key_spans)
        if options.keep:
            return self._at_fixed_share(call, options.keep, record)
        key = context.layer, self._guard.signature, budget
        if (layer := scope.shares.get(key)) is None:
            kept = reuse.KeptOrders(self._route.grouping)
            layer = scope.shares[key] = _Layer(Share(options.error_budget), kept)
        return self._within_budget(call, layer, most, record)

    def _sparse(self, call: Call, keep: float, orders: reuse.Orders | None) -> Any:
        assert call.context is not None
        context = call.context._replace(sparsity=Sparsity(keep, self._values, orders))
        return self._guard(call.replace(context=context))

    def _measure(self, out: Tensor, call: Call, turn: int | None = None) -> Reading:
        with torch.cuda.device_of(out):
            return Reading(error_of(out, call, self._guard.check, turn))

    def _at_fixed_share(self, call: Call, keep: float, record: SparseLayer) -> Any:
        if type(out := self._sparse(call, keep, None)) is not Failure:
            record.note_reading(self._measure(out, call))
            record.note_sparse(_computed(call, keep))
        return out

    def _within_budget(self, call: Call, layer: _Layer, most: float, record: SparseLayer) -> Any:
        """A node's run starts afresh, so it repeats exactly. A program has no such start: there
        the inputs choose the rows and the share, which is then worth a longer search."""
        share, mark = layer.share, None if self._scope.node_id else _mark_of(call)
        is_known = mark in share.by_inputs
        keep = share.by_inputs[mark] if mark is not None and is_known else share.first_try(most)
        now = (
            self._scope.share_denoised(call.context.step) if call.context and mark is None else None
        )
        out = None
        if keep is not None and now is not None:
            out = self._in_kept_order(call, layer, keep, most, now, record)
        if keep is not None and out is None:
            may_lower = mark is not None and not is_known and share.calls == 1
            turn, orders = None if mark is None else hash(mark), reuse.Orders()
            out, keep = self._search(call, share, keep, most, may_lower, record, turn, orders)
            if keep is not None and now is not None:
                others = (each for each in self._scope.shares.values() if each is not layer)
                room = reuse.MOST_BYTES - sum(each.kept.size for each in others)
                layer.kept.put(orders, keep, room)
        if type(out) is Failure:
            return out
        if mark is not None:
            share.by_inputs[mark] = keep
        if out is None:
            record.dense_calls += 1
            return Failure(Fault.PASSED, OVER_BUDGET)
        return out

    def _in_kept_order(
        self, call: Call, layer: _Layer, keep: float, most: float, now: float, record: SparseLayer
    ) -> Any:
        """None where that does not pay, or misses the budget."""
        if (larger := layer.kept.share_to_reuse(keep, now)) is None or larger > most:
            return None
        if type(out := self._sparse(call, larger, dict(layer.kept.orders))) is Failure:
            return out
        if (error := self._measure(out, call).error()) <= layer.share.budget:
            record.note_sparse(_computed(call, larger))
            record.note_error(error)
            return out
        layer.kept.missed(error / layer.share.budget)
        record.repeated_calls += 1
        return None

    def _search(
        self,
        call: Call,
        share: Share,
        keep: float | None,
        most: float,
        may_lower: bool,
        record: SparseLayer,
        turn: int | None,
        orders: reuse.Orders,
    ) -> tuple[Any, float | None]:
        for tries in range(1, MOST_TRIES + 1):
            if keep is None:
                break
            if type(out := self._sparse(call, keep, orders)) is Failure:
                return out, None
            error = self._measure(out, call, turn).error()
            if error <= share.budget:
                share.met(keep, error)
                if not (may_lower and tries < MOST_TRIES - 1 and share.keep < keep):
                    record.note_sparse(_computed(call, keep))
                    record.note_error(error)
                    return out, keep
                keep = share.keep
            else:
                keep, may_lower = share.after_miss(keep, error, most), False
            del out  # before the next is made
            record.repeated_calls += 1
        share.give_up(most)
        return None, None
