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
from ..routing.request import Route, split
from ..system.findings import size_text
from ..system.settings import SELECTOR_ID
from . import by_node

# The first that has the code of one of a route's reasons explains it.
PLAINLY = {
    say("plainly.other_vendor"): (
        "refusal.not_nvidia",
        "refusal.not_nvidia_or_amd",
        "refusal.kitchen_amd",
    ),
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
    say("plainly.missing"): ("refusal.absent", "refusal.does_not_load"),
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


def _codes(route: Route) -> set[str]:
    """Where `sparse` was asked for, what matters is why it did not run, not why another did."""
    reasons = [split(reason) for reason in route.reasons]
    if route.requested == SPARSE:
        reasons = [each for each in reasons if each[0] == SPARSE] or reasons
    return {reason.code for _, reason in reasons if isinstance(reason, Message)}


def _is_on_cpu(route: Route) -> bool:
    reasons = (split(reason)[1] for reason in route.reasons)
    return any(isinstance(each, Message) and each.values.get("device") == "cpu" for each in reasons)


def why(route: Route) -> Message:
    """Explains a route in one plain sentence."""
    if route.caller.override:
        return say("plainly.overridden", node=route.caller.override)
    if route.untouched:
        return say("plainly.unguarded")
    found = _codes(route)
    if found & {"refusal.not_nvidia", "refusal.not_nvidia_or_amd"} and _is_on_cpu(route):
        return say("plainly.no_gpu")
    for sentence, codes in PLAINLY.items():
        if found.intersection(codes):
            return sentence
    if route.requested in ("auto", "fastest"):
        return say("plainly.unsuited")
    return say("plainly.cannot_run", backend=route.requested)


def asked(route: Route) -> Message:
    """Says who asked for which backend."""
    name, who = route.requested, route.decided_by
    match who.code:
        case "who.setting":
            return say("plainly.by_setting", backend=name)
        case "who.model":
            return say("plainly.by_model")
        case "who.selector":
            return say("plainly.by_selector", selector=who, backend=name)
        case "who.remembered" | "who.bad_models_file":
            return say("plainly.by_remembered", who=who, backend=name)
        case "who.flag":
            return say("plainly.by_flag", flag=who.values["flag"], backend=name)
        case "who.library":
            return say("plainly.by_pack", backend=name)
    return say("plainly.by_program", backend=name)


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


def _without_calls(run: Run, status: Status | None, node_id: str) -> Message:
    state = run.nodes[node_id].state
    if state == "bypassed":
        return say("selected.bypassed")
    if status in ("stopped", "failed"):
        return say("selected.not_reached")
    return say("selected.unwired") if state == "not run" else say("selected.no_attention")


def _with_calls(run: Run, rows: list[Row]) -> tuple[Message, Text]:
    """Gives a selector's sentence, and the reason where sparse came to nothing."""
    backends = list(dict.fromkeys(row.route.ran_on for row in rows))
    if all(row.route.requested == SPARSE and not row.ran_sparse for row in rows):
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
    why: Text = ""
    if has_stopped := _names(run.stopped_by, node_id):
        summary = say("selected.stopped", node=run.label_of(run.at or ""))
    elif status == "running" and run.nodes[node_id].state != "bypassed":
        summary = say("lead.running")
    elif rows:
        summary, why = _with_calls(run, rows)
        summary = _with_protected(summary, work, rows)
    elif any(_names(row.route.lost, node_id) for row in work.rows):
        summary = say("selected.outranked")
    else:
        summary = _without_calls(run, status, node_id)
    return {
        "node_id": node_id,
        "requested": list(dict.fromkeys(row.route.requested for row in rows)),
        "severity": "error" if has_stopped else "warning" if why else None,
        "summary": summary,
        "why": why,
    }


def selectors(run: Run, status: Status | None, findings: list[dict[str, Any]]) -> list[Any]:
    """Says what came of each selector in a run, for the panel on its node."""
    work = run.including_cached()
    return [
        _selector(run, status, work, node_id)
        | {"findings": [each["id"] for each in findings if _names(each["summary"], node_id)]}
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
    names = list(run.nodes)
    nodes: list[dict[str, Any]] = []
    for name in names:
        peak, bound = run.peak_vram([name])
        if peak and bound != "at most":
            figures = {"peak": peak, "bound": bound, "size": _size(peak, bound)}
            nodes.append({"node_id": name, "node": run.label_of(name), **figures})
    nodes.sort(key=lambda node: -node["peak"])
    peak, bound = run.peak_vram(names)
    summary: Text = ""
    if peak and nodes and nodes[0]["peak"] == peak:
        summary = say("memory.peak", size=_size(peak, bound), node=nodes[0]["node"])
    elif peak:
        summary = say("memory.peak_of_run", size=_size(peak, bound))
    return {"summary": summary, "total": device.memory or None, "nodes": nodes}
