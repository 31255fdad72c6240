"""Tells what came of each node and selector: what was asked for, what ran, why, and its VRAM."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ...kernels.signature import Device
from ...messages.message import Message, Text, say
from ..routing.ledger.rows import Row
from ..routing.ledger.run import Bound, Run, Status, Work
from ..routing.ranking import SPARSE
from ..routing.request import BY_MODEL, BY_SETTING, Route, split
from ..system.findings import Finding, size_text
from ..system.settings import SELECTOR_ID

RULES = ("auto", "fastest")  # which name no kernel, so whatever they choose is as asked
NOT_A_GPU = ("refusal.not_nvidia", "refusal.not_nvidia_or_amd")
# The first that has the code of one of a route's reasons explains it.
PLAINLY = {
    say("plainly.other_vendor"): (*NOT_A_GPU, "refusal.kitchen_amd"),
    say("plainly.went_wrong"): (
        "failure.demoted",
        "failure.too_wrong",
        "failure.not_finite",
        "failure.raised",
    ),
    say("plainly.in_slices"): ("route.in_slices",),
    say("plainly.out_of_memory"): ("failure.out_of_memory",),
    say("plainly.preferred"): ("route.preferred",),
    say("plainly.fastest"): ("route.fastest", "route.fastest_by"),
    say("plainly.early_steps"): ("sparse.early_step", "sparse.tight_opening"),
    say("kinds.mostly_protected"): ("sparse.mostly_marked",),
    say("plainly.over_budget"): ("sparse.over_budget",),
    say("plainly.short_for_sparse"): ("sparse.too_short", "sparse.no_gain"),
    say("plainly.outside_range"): ("exact.window",),
    say("plainly.precision"): ("exact.setting",),
    say("plainly.role"): ("exact.role",),
    say("plainly.flag"): ("exact.flag",),
    say("plainly.model"): ("exact.model",),
    say("plainly.in_place_of_xformers"): ("exact.xformers",),
    say("plainly.causal"): ("exact.causal",),
    say("plainly.self_test_failed"): ("refusal.self_test_failed",),
    say("plainly.self_test_unfinished"): ("refusal.self_test_unfinished",),
    say("plainly.chosen"): ("route.chosen",),
    say("plainly.called"): ("route.called",),
    say("plainly.flash_shim"): ("route.flash_shim",),
    say("plainly.suits_sage"): ("route.suits_sage",),
    say("plainly.suits_8_bit"): ("route.suits_8_bit",),
    say("plainly.short_for_8_bit"): ("route.under_sage_min", "route.one_query", "route.too_small"),
    say("plainly.quicker"): ("route.slower",),
    say("plainly.old_driver"): ("refusal.kitchen_driver",),
    say("plainly.wrapped"): ("route.wrapped",),
    say("plainly.unknown_keyword"): ("route.unknown_keyword",),
    say("plainly.handed_back"): ("sparse.handed_back",),
    say("plainly.left_as_it_was"): ("route.left_as_it_was",),
    say("plainly.hosts_choice"): ("route.hosts_choice",),
}
KINDS = {
    "text": say("kinds.text"),
    "audio": say("kinds.audio"),
    "reference": say("kinds.reference"),
}


def why(route: Route) -> Message:
    """Explains a route in one plain sentence."""
    if route.caller.override:
        return say("plainly.overridden", node=route.caller.override)
    if route.untouched:
        return say("plainly.unguarded")
    pairs = [split(reason) for reason in route.reasons]
    # What matters is why the backend that was asked for did not run, not why another did.
    reasons = [x for backend, x in pairs if backend == route.requested] or [x for _, x in pairs]
    said = {reason.code: reason.values for reason in reasons if isinstance(reason, Message)}
    if any(values.get("device") == "cpu" for code, values in said.items() if code in NOT_A_GPU):
        return say("plainly.no_gpu")
    for sentence, codes in PLAINLY.items():
        if said.keys() & codes:
            return sentence
    if route.requested not in RULES:
        return say("plainly.cannot_run", backend=route.requested, reasons=reasons)
    is_missing = said.keys() & {"refusal.absent", "refusal.does_not_load"}
    return say("plainly.missing") if is_missing else say("plainly.unsuited")


def asked(route: Route) -> Message:
    """Says who asked for which backend."""
    if route.decided_by == BY_MODEL:
        return say("plainly.by_model")
    if route.decided_by == BY_SETTING:
        return say("plainly.by_setting", backend=route.requested)
    return say("plainly.by", who=route.decided_by, backend=route.requested)


def _work(rows: list[Row]) -> int:
    return sum(row.count * max(row.signature.flops, 1) for row in rows)


def _grouped(rows: list[Row], key: Callable[[Row], object]) -> list[list[Row]]:
    groups: dict[object, list[Row]] = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def shares(rows: list[Row]) -> list[dict[str, Any]]:
    """Gives each backend's share of the arithmetic: one video call outweighs many small ones."""
    ways = sorted(_grouped(rows, lambda row: row.route.ran_on), key=_work, reverse=True)
    return [_share(way, rows) for way in ways]


def _share(way: list[Row], rows: list[Row]) -> dict[str, Any]:
    calls = sum(row.count for row in way)
    return {"backend": way[0].route.ran_on, "calls": calls, "share": _work(way) / _work(rows)}


def _node(rows: list[Row], fresh: set[Row]) -> dict[str, Any]:
    """Sums one node's rows up, with what did most of the work first."""
    first, seconds = rows[0], [row.meter.seconds() for row in rows]
    ways = _grouped(rows, lambda row: (row.route.ran_on, why(row.route)))
    ways.sort(key=_work, reverse=True)
    return {
        "node_id": first.node[0],
        "title": first.title or first.node[1],
        "asked": list(dict.fromkeys(asked(row.route) for way in ways for row in way)),
        "ran": [{**_share(way, rows), "why": why(way[0].route)} for way in ways],
        "ran_sparse": any(row.ran_sparse for row in rows),
        "seconds": sum(filter(None, seconds)) or None,
        "cached": not fresh.issuperset(rows),
    }


def nodes(rows: list[Row], fresh: set[Row]) -> list[dict[str, Any]]:
    """Gives the report's row for each node. A node with rows that are not `fresh` was cached."""
    return [_node(group, fresh) for group in _grouped(rows, lambda row: row.node[0])]


def _names(said: object, node_id: str) -> bool:
    """Says whether that selector is among a message's values, however deep."""
    if isinstance(said, Message):
        if said.code == "who.selector":
            return said.values["node_id"] == node_id
        return _names(tuple(said.values.values()), node_id)
    return isinstance(said, tuple) and any(_names(each, node_id) for each in said)


def _is_as_asked(route: Route) -> bool:
    if route.requested == SPARSE:
        return route.sparse is not None
    return route.is_as_asked or route.requested in (*RULES, "comfy", route.backend)


def _with_calls(run: Run, work: Work, rows: list[Row]) -> dict[str, Any]:
    """Says what ran under a selector, and why if most of that was not what it names."""
    backends = list(dict.fromkeys(row.route.ran_on for row in rows))
    largest = max(rows, key=lambda row: _work([row])).route
    if not any(_is_as_asked(row.route) for row in rows):
        summary = say("selected.never_ran", backend=largest.requested, backends=backends)
        return {"severity": "warning", "summary": summary, "why": why(largest)}
    summary = say("selected.ran", backends=backends)
    if set(rows).isdisjoint(run.rows()):
        summary = say("selected.cached", backends=backends)
    nodes = {row.node[0] for row in rows if row.ran_sparse}
    found = {kind for x in work.sparse_layers if x.node_id in nodes for kind in x.protected}
    if kinds := [words for kind, words in KINDS.items() if kind in found]:
        summary = say("kinds.protected", summary=summary, kinds=kinds)
    is_plain = _is_as_asked(largest) and not largest.exact
    return {"summary": summary, "why": "" if is_plain else why(largest)}


def _outcome(run: Run, status: Status | None, work: Work, node_id: str) -> dict[str, Any]:
    rows = [x for x in work.rows if _names((x.route.decided_by, x.route.allowed_by), node_id)]
    outcome: dict[str, Any] = {"requested": list(dict.fromkeys(x.route.requested for x in rows))}
    if _names(run.stopped_by, node_id) or (status == "failed" and run.at == node_id):
        return outcome | {"severity": "error", "summary": say("selected.stopped")}
    if run.nodes[node_id].state == "bypassed":
        summary = say("selected.bypassed")
    elif status == "running":
        summary = say("lead.running")
    elif rows:
        return outcome | _with_calls(run, work, rows)
    elif any(_names(row.route.lost, node_id) for row in work.rows):
        summary = say("selected.outranked")
    elif status in ("stopped", "failed"):
        summary = say("selected.not_reached")
    elif run.nodes[node_id].state == "not run":
        summary = say("selected.unwired")
    else:
        summary = say("selected.no_attention")
    return outcome | {"summary": summary}


def selectors(run: Run, status: Status | None, findings: list[Finding]) -> list[dict[str, Any]]:
    """Says what came of each selector in a run, for the panel on its node."""
    work = run.including_cached()
    return [
        {"node_id": node_id, "severity": None, "why": ""}
        | _outcome(run, status, work, node_id)
        | {"findings": [each.id for each in findings if _names(each.summary, node_id)]}
        for node_id, node in run.nodes.items()
        if node.kind == SELECTOR_ID
    ]


def _size(peak: int, bound: Bound) -> Text:
    if bound == "at most":
        return say("memory.at_most", size=size_text(peak))
    return say("memory.at_least", size=size_text(peak)) if bound == "at least" else size_text(peak)


def vram(run: Run, device: Device) -> dict[str, Any]:
    """Gives each node's peak VRAM in bytes, the highest first, without asking the busy GPU.

    A node that stayed under an earlier peak is left out: only that earlier peak is known.
    """
    nodes: list[dict[str, Any]] = []
    for name in run.nodes:
        peak, bound = run.peak_vram([name])
        if peak and bound != "at most":
            figures = {"peak": peak, "bound": bound, "size": _size(peak, bound)}
            nodes.append({"node_id": name, "node": run.label_of(name), **figures})
    nodes.sort(key=lambda node: -node["peak"])
    peak, bound = run.peak_vram(run.nodes)
    summary: Text = ""
    if peak and nodes and nodes[0]["peak"] == peak:
        summary = say("memory.peak", size=_size(peak, bound), node=nodes[0]["node"])
    elif peak:
        summary = say("memory.peak_of_run", size=_size(peak, bound))
    return {"summary": summary, "total": device.memory or None, "nodes": nodes}
