"""The next gain in speed that is open to the user. An offer that was answered is not made again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...messages.message import Message, say
from ..routing.ledger.rows import Row
from ..routing.request import BY_MODEL, BY_SETTING
from ..routing.router import Router
from ..routing.sparse import policy
from .estimates import Estimates, seconds_text

FASTEST, MEASURE, SPARSE = "fastest-is-quicker", "measure", "try-sparse"
OFFERS = (FASTEST, MEASURE, SPARSE)
WORTH_SWITCHING, WORTH_MEASURING, DOMINANT = 0.1, 0.25, 1 / 3  # shares of the run


@dataclass(frozen=True)
class Gain:
    id: str
    summary: Message
    fix: Message
    action: str = ""  # what the page's button does: "switch" or "measure"


def _could_switch(row: Row) -> bool:
    route = row.route
    return route.requested not in ("fastest", policy.NAME) and route.decided_by != BY_MODEL


def _fastest(estimates: Estimates) -> Gain | None:
    """The setting's switch is offered only for the calls that the setting decides."""
    open_rows = list(filter(_could_switch, estimates.rows))
    by_setting = [row for row in open_rows if row.route.decided_by == BY_SETTING]
    for rows, fix, action in (
        (by_setting, say("gain.fastest.by_setting"), "switch"),
        (open_rows, say("gain.fastest.by_selector"), ""),
    ):
        as_run, at_best = estimates.with_fastest(rows)
        if as_run - at_best > WORTH_SWITCHING * (estimates.run_seconds or as_run):
            saved = seconds_text(as_run - at_best)
            summary = say("gain.fastest", seconds=saved, times=as_run / at_best)
            return Gain(FASTEST, summary, fix, action)
    return None


def _measure(estimates: Estimates) -> Gain | None:
    rows = [row for row in estimates.rows if row.signature.device.is_nvidia and _could_switch(row)]
    unknown = estimates.seconds_in(row for row in rows if not estimates.is_benchmarked(row))
    if not estimates.run_seconds or unknown < WORTH_MEASURING * estimates.run_seconds:
        return None
    summary = say("gain.measure")
    fix = say("gain.measure.fix")
    return Gain(MEASURE, summary, fix, "measure")


def _sparse(router: Router, estimates: Estimates) -> Gain | None:
    kernel, safety = router.kernels.get(policy.NAME), router.safety

    def would_get_it(row: Row) -> bool:
        signature, route = row.signature, row.route
        is_long = min(signature.q_len, signature.kv_len) >= router.settings.sparse_min_tokens
        is_open = (
            route.requested != policy.NAME and route.decided_by != BY_MODEL and not route.exact
        )
        if not (kernel and is_long and is_open):
            return False
        is_there = safety.verdicts.is_testable(kernel, signature.device)
        return is_there and not kernel.refusals(signature.without_mask())

    seconds = estimates.seconds_in(filter(would_get_it, estimates.rows))
    if not estimates.run_seconds or seconds < DOMINANT * estimates.run_seconds:
        return None
    summary = say("gain.sparse", seconds=seconds_text(seconds))
    fix = say("gain.sparse.fix")
    return Gain(SPARSE, summary, fix)


def open_to_user(router: Router, estimates: Estimates) -> Iterator[Gain]:
    for gain in (_fastest(estimates) or _measure(estimates), _sparse(router, estimates)):
        if gain and gain.id not in router.offers.entries():
            yield gain
