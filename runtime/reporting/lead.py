"""The sentences that a report opens with."""

from __future__ import annotations

from ...messages.message import Message, say
from ..routing.ledger.run import Run, Status
from .estimates import Times, seconds_text

ABOUT_EQUAL = 0.05


def _took(attention: float, run: float | None) -> Message:
    took = seconds_text(attention)
    if run is None:
        return say("lead.took", seconds=took)
    return say("lead.took_of_run", seconds=took, run=seconds_text(max(run, attention)))


def _against_stock(attention: float, stock: float, in_comfyui: bool) -> Message:
    if abs(stock - attention) <= ABOUT_EQUAL * stock:
        return say("lead.stock_equal") if in_comfyui else say("lead.unrouted_equal")
    if in_comfyui:
        return say("lead.stock", seconds=seconds_text(stock))
    return say("lead.unrouted", seconds=seconds_text(stock))


def _of_times(times: Times) -> list[Message]:
    if times.attention is None:
        return [say("lead.untimed")]
    took = _took(times.attention, times.run)
    if times.stock is None:
        return [took]
    return [took, _against_stock(times.attention, times.stock, times.run is not None)]


def _cut_short(run: Run, status: Status | None) -> Message:
    node = run.label_of(run.at or "")
    if run.stopped_by:
        return say("lead.stopped", node=node, selector=run.stopped_by)
    if status == "stopped":
        return say("lead.cancelled", node=node)
    return say("lead.failed", node=node)


def sentences(run: Run, status: Status | None, times: Times) -> list[Message]:
    if status == "running":
        return [say("lead.running")]
    if status in ("stopped", "failed"):
        return [_cut_short(run, status)]
    if run.rows():
        return _of_times(times)
    if run.including_cached().rows:
        return [say("lead.all_cached")]
    return [say("lead.none_in_run") if run.nodes and not run.only_asks() else say("lead.none_yet")]


def small_print(status: Status | None, times: Times) -> list[Message]:
    if times.attention is None or status not in (None, "finished"):
        return []
    notes = [say("lead.estimates")]
    if times.stock is None:
        notes.append(say("lead.stock_untimed"))
    if times.untimed_calls:
        notes.append(say("lead.left_out", count=times.untimed_calls))
    return notes
