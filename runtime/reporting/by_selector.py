"""What came of each selector in a run, for the panel on its node."""

from __future__ import annotations

from typing import Any

from ...messages.message import Message, Text, say
from ..routing.ledger.rows import Row
from ..routing.ledger.run import Run, Status, Work, on_canvas
from ..routing.sparse import policy
from ..system.names import SELECTOR_ID
from . import by_node

KINDS = {
    "text": say("kinds.text"),
    "audio": say("kinds.audio"),
    "reference": say("kinds.reference"),
}


def _names(said: object, node_id: str) -> bool:
    """Whether that selector is among a message's values, however deep."""
    if isinstance(said, Message):
        if said.code == "who.selector":
            return on_canvas(said.values["node_id"]) == node_id
        return _names(tuple(said.values.values()), node_id)
    return isinstance(said, tuple) and any(_names(each, node_id) for each in said)


def _without_calls(run: Run, status: Status | None, node_id: str) -> Message:
    state = run.nodes[node_id].state
    if state == "bypassed":
        return say("selected.bypassed")
    if status in ("stopped", "failed"):
        return say("selected.not_reached")
    return say("selected.unwired") if state == "not run" else say("selected.no_attention")


def _with_calls(run: Run, rows: list[Row]) -> tuple[Message, Text]:
    """The sentence, and the reason where sparse came to nothing."""
    backends = list(dict.fromkeys(row.route.backend for row in rows))
    if all(row.route.requested == policy.NAME and not row.ran_sparse for row in rows):
        largest = max(rows, key=lambda row: row.count * row.signature.flops)
        return say("selected.nothing_sparse", backends=backends), by_node.why(largest.route)
    if set(rows).isdisjoint(run.rows()):
        return say("selected.cached", backends=backends), ""
    return say("selected.ran", backends=backends), ""


def _with_protected(summary: Message, work: Work, rows: list[Row]) -> Message:
    nodes = {row.node[0] for row in rows if row.ran_sparse}
    found = {kind for x in work.sparse_layers if x.node_id in nodes for kind in x.protected}
    kinds = [words for kind, words in KINDS.items() if kind in found]
    return say("kinds.protected", summary=summary, kinds=kinds) if kinds else summary


def _selector(run: Run, status: Status | None, work: Work, node_id: str) -> dict[str, Any]:
    rows = [
        row for row in work.rows if _names((row.route.decided_by, row.route.allowed_by), node_id)
    ]
    is_outranked = any(_names(row.route.lost, node_id) for row in work.rows)
    why: Text = ""
    if has_stopped := _names(run.stopped_by, node_id):
        summary = say("selected.stopped", node=run.label_of(run.at or ""))
    elif status == "running" and run.nodes[node_id].state != "bypassed":
        summary = say("lead.running")
    elif rows:
        summary, why = _with_calls(run, rows)
        summary = _with_protected(summary, work, rows)
    else:
        summary = (
            say("selected.outranked") if is_outranked else _without_calls(run, status, node_id)
        )
    return {
        "node_id": node_id,
        "requested": list(dict.fromkeys(row.route.requested for row in rows)),
        "severity": "error" if has_stopped else "warning" if why else None,
        "summary": summary,
        "why": why,
    }


def selectors(run: Run, status: Status | None, findings: list[dict[str, Any]]) -> list[Any]:
    work = run.behind_its_result()
    return [
        _selector(run, status, work, node_id)
        | {"findings": [each["id"] for each in findings if _names(each["summary"], node_id)]}
        for node_id, node in run.nodes.items()
        if node.kind == SELECTOR_ID
    ]
