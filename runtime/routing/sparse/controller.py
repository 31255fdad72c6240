"""Runs the calls on a sparse route, and holds each layer's error to the budget.

The kernel forecasts its error, and skips as much as that forecast allows. Each result is measured,
which calibrates the layer's next forecast. A call that missed the budget runs again.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ....kernels.bounded import Bounded
from ....kernels.call import Call, Sparsity
from ....kernels.sparse.budget import LEAST_KEEP, Budget, Forecast, Terms, item_errors, usual_error
from ....kernels.sparse.orders import count_of, marked_in
from ....messages.message import say
from ...calls.choice import USUAL_OPTIONS, SparseOptions
from ...calls.token_kinds import spans_of_call
from ...guards.guard import Guard
from ...guards.outcomes import Failure, Fault
from ..ledger.ledger import Ledger
from ..ledger.sparse_layers import Reading, SparseLayer
from ..request import SparseRoute
from .errors import HEAD_ALLOWANCE, Errors, errors_of

# The first steps lay the picture out. Over this share of the denoising, the budget rises from
# that share of itself to all of it.
OPENING, FIRST_BUDGET = 0.25, 0.25
AIM = 0.78  # of the budget, so that a call seldom has to run twice
# A sample can be 5% under the true error, so a first run that is this near the budget is repeated.
FIRST_PASS = 0.95
CAUTION = 0.1  # an error that is to grow n-fold is aimed lower, by n to this power
ROUNDING_ERROR, MOST_ROUNDING_ERROR = 0.008, 0.02  # of 8 bits, which no share removes
MARGIN = 1.35  # between the aim and the least error in reach, for a gain to be likely
NEIGHBOURS = 3
MOST_TRIES = 4
FIRST_REST, LONGEST_REST = 2, 16
MOST_REMEMBERED = 512
FINGERPRINT_ROWS = 112
TURNS_APART = 61  # so that the layers of one step measure different rows
MOSTLY_MARKED = Failure(Fault.PASSED, say("sparse.mostly_marked"))
OVER_BUDGET = Failure(Fault.PASSED, say("sparse.over_budget"))
TIGHT_OPENING = Failure(Fault.PASSED, say("sparse.tight_opening"))


class Calibration(NamedTuple):
    """How a layer's last measurement stood to its forecast. Each has a row for each batch item."""

    error_gains: Tensor  # by head
    size_gains: Tensor  # by head
    excess: Tensor  # of the item's error over that of its heads, as one row or kind can cause
    error: Tensor

    @classmethod
    def guessed(cls, call: Call, others: list[Calibration]) -> Calibration:
        """Guesses a layer's first, as the most cautious of the layers just before it."""
        ones = torch.ones(call.q.shape[:2], dtype=torch.float64, device="cpu")
        gains = [ones] * NEIGHBOURS + [each.error_gains for each in others]
        gain = torch.stack(gains[-NEIGHBOURS:]).quantile(0.75, dim=2, keepdim=True).amax(0)
        return cls(ones * gain, ones, ones[:, :1], ones[:, :1])

    def aim(self, budget: float) -> Tensor:
        """Returns the error that each item's next run is to have."""
        return AIM * budget * (self.error / (AIM * budget)).clamp_(0.25, 1) ** CAUTION

    def terms(self, aim: Tensor) -> Terms:
        return Terms(aim / self.excess, aim * HEAD_ALLOWANCE, self.error_gains, self.size_gains)

    def expected(self, forecast: Forecast) -> Errors:
        heads, sizes = forecast.errors * self.error_gains, forecast.sizes * self.size_gains
        return Errors(item_errors(heads, sizes) * self.excess, heads, sizes)

    def corrected(self, forecast: Forecast, expected: Errors, measured: Errors) -> Calibration:
        """Returns the calibration under which this forecast would have been right."""
        slight = ROUNDING_ERROR / 4
        gains = self.error_gains * (measured.heads + slight) / (expected.heads + slight)
        # Blaming the forecast for a head's rounding would give that head every block.
        is_rounding = (measured.heads < MOST_ROUNDING_ERROR) & (measured.heads > 2 * expected.heads)
        gains = self.error_gains.where(is_rounding, gains.clamp_(1e-6, 1e6))
        whole = item_errors(forecast.errors * gains, measured.sizes)
        excess = (measured.items + slight) / (whole + slight)
        sizes = (measured.sizes / forecast.sizes).nan_to_num_(1, 1)
        return Calibration(gains, sizes, excess, measured.worst)


Rows = TypeVar("Rows", Calibration, Errors)


class Attempt(NamedTuple):
    """All that one run of a call depends on, besides its inputs."""

    calibration: Calibration
    number: int = 0


def _by_item(items: Tensor, these: Rows, others: Rows) -> Rows:
    """Takes the rows of some batch items from one tuple of tensors, and the rest from another."""
    return type(these)(*(a.where(items, b) for a, b in zip(these, others, strict=True)))


@dataclass(eq=False)
class LayerState:
    """What is known of one layer, on calls of one shape."""

    least_error: float  # at the largest share that saves time
    turn: int  # chooses the rows that are measured
    calibration: Calibration | None = None
    rest: int = 0  # calls that run dense before it is tried again
    next_rest: int = FIRST_REST
    # Outside ComfyUI, what each call ran with. None where it ran dense.
    by_inputs: Bounded[float, Attempt | None] = field(
        default_factory=lambda: Bounded(MOST_REMEMBERED)
    )

    def next_call(self, budget: float, is_opening: bool) -> bool:
        """Counts a new call, and says whether it is worth trying."""
        is_resting, self.rest = self.rest > 0, max(0, self.rest - 1)
        self.turn += MOST_TRIES
        is_unlikely = AIM * budget < MARGIN * max(self.least_error, ROUNDING_ERROR)
        return not (is_unlikely and (is_opening or is_resting))

    def give_up(self) -> None:
        """Attention sharpens as a picture forms, so the layer is tried again, ever more seldom."""
        self.rest, self.next_rest = self.next_rest, min(2 * self.next_rest, LONGEST_REST)


def graded(budget: float, denoised: float | None) -> float:
    """Returns the budget for a step that begins with this share of the denoising done."""
    if denoised is None or denoised >= OPENING:
        return budget
    return float(budget * FIRST_BUDGET ** (1 - denoised / OPENING))


def _fingerprint(call: Call) -> float:
    """Tells inputs apart. Where two share a fingerprint, the error is still measured."""
    samples = (x[:, :, :: x.shape[2] // FINGERPRINT_ROWS + 1] for x in call.qkv)
    return float(sum(x.sum(dtype=torch.float64) for x in samples))


def _unmarked_share(call: Call) -> float:
    """Returns the share of the pairs of a query and a key that may be skipped."""
    queries, keys = map(count_of, marked_in(call))
    return (1 - queries / call.q.shape[2]) * (1 - keys / call.k.shape[2])


def _computed(call: Call, keep: float) -> float:
    return keep + (1 - keep) * (1 - _unmarked_share(call))


class Controller:
    """Runs the calls of one route, and returns a Failure for each that is to run dense."""

    def __init__(
        self, guard: Guard, ledger: Ledger, options: SparseOptions, values: str, route: SparseRoute
    ) -> None:
        """`values` names the variant."""
        self._guard, self._ledger, self._options = guard, ledger, options
        self._scope, self._values, self._route = guard.scope, values, route

    def __call__(self, call: Call) -> Any:
        scope, options = self._scope, self._options
        context = call.context = call.context._replace(step=scope.step_of_call())
        has_opening = bool(options.dense_percent or not options.keep)
        denoised = scope.share_denoised(context.step) if has_opening else None
        scope.lacked_steps |= has_opening and denoised is None
        if denoised is not None and denoised + 1e-9 < options.dense_percent:
            return Failure(Fault.PASSED, say("sparse.early_step", share=options.dense_percent))
        queries, keys = spans_of_call(call.q.shape[2], call.k.shape[2])
        if keys:
            context = call.context = context._replace(query_spans=queries, key_spans=keys)
        most = 1 - (1 - self._route.most_that_pays) / max(_unmarked_share(call), 1e-9)
        if most < LEAST_KEEP:
            return MOSTLY_MARKED
        budget = None if options.keep else options.error_budget
        record = self._ledger.sparse_layer(scope, context.layer, call.k.shape[2], budget)
        record.note_spans(context.key_spans)
        if budget is None:
            return self._at_fixed_share(call, options.keep, record)
        key = context.layer, self._guard.signature, budget
        if (layer := scope.sparse_layers.get(key)) is None:
            usual = float(usual_error(most) / usual_error(self._route.usual_keep))
            least, turn = usual * AIM * USUAL_OPTIONS.error_budget, len(scope.sparse_layers)
            layer = scope.sparse_layers[key] = LayerState(least, turn * TURNS_APART)
        return self._within_budget(call, layer, graded(budget, denoised), most, record)

    def _run(self, call: Call, keep: float, budget: Budget | None = None) -> Any:
        context = call.context._replace(sparsity=Sparsity(keep, self._values, budget))
        return self._guard(call.replace(context=context))

    def _at_fixed_share(self, call: Call, keep: float, record: SparseLayer) -> Any:
        if type(out := self._run(call, keep)) is not Failure:
            record.note_reading(Reading(errors_of(out, call, self._guard.check).worst.max()))
            record.note_sparse(_computed(call, keep))
        return out

    def _calibrations(self) -> list[Calibration]:
        """Returns those of the node's layers that have run on calls of this shape."""
        layers, signature = self._scope.sparse_layers.items(), self._guard.signature
        return [x.calibration for key, x in layers if key[1] == signature and x.calibration]

    def _within_budget(
        self, call: Call, layer: LayerState, budget: float, most: float, record: SparseLayer
    ) -> Any:
        """Runs the call under the budget, in a way that repeats.

        A node's run starts afresh. A program has no such start, so there inputs that come again
        get what they got before.
        """
        is_opening = budget < self._options.error_budget
        inputs = None if self._scope.node_id else _fingerprint(call)
        if inputs is not None and inputs in layer.by_inputs:
            start = layer.by_inputs[inputs]
        elif layer.next_call(budget, is_opening):
            start = Attempt(layer.calibration or Calibration.guessed(call, self._calibrations()))
        else:
            start = None
        out, turn = OVER_BUDGET, layer.turn if inputs is None else hash(inputs)
        if start is not None:
            out, start = self._until_met(call, layer, start, budget, most, turn, record)
        if inputs is not None:
            layer.by_inputs[inputs] = start
        if out is not OVER_BUDGET:
            return out
        record.dense_calls += 1
        return TIGHT_OPENING if is_opening else OVER_BUDGET

    def _until_met(
        self,
        call: Call,
        layer: LayerState,
        start: Attempt,
        budget: float,
        most: float,
        turn: int,
        record: SparseLayer,
    ) -> tuple[Any, Attempt | None]:
        """Returns the first result within the budget, and the attempt that gave it."""
        found, tried, passed = dict[int, Any](), start.calibration, None
        for number in range(start.number, MOST_TRIES):
            run = Budget(tried.terms(aim := tried.aim(budget)), found)
            if type(out := self._run(call, most, run)) is Failure:
                return out, start
            forecast = run.forecast()
            measured = errors_of(out, call, self._guard.check, turn + number).read()
            if passed:  # those items gave the same bits again, and keep their figures
                measured = _by_item(*passed, measured)
            errors, expected = measured.worst, tried.expected(forecast)
            if not math.isfinite(worst := float(errors.max())):
                layer.least_error = math.inf
                break
            layer.calibration = tried.corrected(forecast, expected, measured)
            # The share that was needed would have given the aim, had the forecast been right.
            at_most = usual_error(most) / usual_error(forecast.needed[:, None])
            least = at_most * aim * errors / expected.worst.clamp_min(ROUNDING_ERROR)
            layer.least_error = float(least.max())
            missed = errors > budget
            if number == 0:
                missed |= item_errors(measured.heads, measured.sizes) > FIRST_PASS * budget
            if not missed.any():
                layer.next_rest = FIRST_REST
                record.note_sparse(_computed(call, float(forecast.shares.mean())))
                record.note_error(worst)
                return out, Attempt(tried, number)
            del out  # before the next is made
            record.repeated_calls += 1
            if (least[missed] > AIM * budget).any():
                break
            tried, passed = _by_item(missed, layer.calibration, tried), (~missed, measured)
        layer.give_up()
        return OVER_BUDGET, None
