"""One row for each node: what was asked for, what ran, and why, in plain words."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

from ...messages.message import Message, say
from ..routing.ledger.rows import Row
from ..routing.request import Route

# The first pattern found in a route's reasons gives its sentence.
PLAINLY = (
    (r"is not an NVIDIA GPU", "The quick kernels need an NVIDIA GPU, and this ran without one."),
    (
        r"demoted: |error on real data|a NaN or an infinity|it raised ",
        "The usual kernel went wrong on these calls, so a safer one took over.",
    ),
    (r"ran out of memory", "The usual kernel ran out of memory, so another took over."),
    (r"has a preferred_attention", "The checkpoint names the attention that it was made for."),
    (r"^measured fastest", "It measured quickest on your GPU."),
    (r"^sparse: the step is in the first", "The first steps lay the picture out, and run in full."),
    (r"^sparse: .*error budget", "In some layers, skipping work would have cost too much quality."),
    (r"^sparse: .*(sparse_min_tokens|no time)", "These calls are too short to gain from skipping."),
    (r"step is outside start_percent", "These steps are outside the selector's range, so exact."),
    (r"precision setting is exact", "The precision setting keeps these calls exact."),
    (r"text encoders and VAEs", "Text encoders and VAEs stay exact, as in stock ComfyUI."),
    (r"launch flag .* exact", "The launch flag keeps these calls exact."),
    (r"asks for exact|asked for exact", "The model itself asks for exact attention."),
    (r"as in language models", "Language models stay exact."),
    (r"failed its self-test", "The usual kernel failed its self-test, so another runs."),
    (r"self-test will be retried", "The usual kernel's self-test has not finished yet."),
    (r"^\w+ was chosen", "It was asked for, and it can run these calls."),
    (r"^\w+ was called", "The node's pack calls it itself."),
    (r"stands in for flash-attn", "The pack wants flash-attn, and the router stands in for it."),
    (r"suits Sage", "These calls are long enough to gain from a quick 8-bit kernel."),
    (
        r"suits an 8-bit",
        "Sage is not available for these long calls, so another 8-bit kernel runs.",
    ),
    (r"sage_min_tokens|to pay", "These calls are too short to gain from an 8-bit kernel."),
    (r"^never_slower: .* measured", "It measured quicker on your GPU than the usual choice."),
    (
        r"is not installed|does not load",
        "The quicker kernel is missing here, so an exact one runs.",
    ),
    (r"wraps SDPA", "Another node pack has replaced this attention, and its version runs."),
    (r"only ComfyUI knows", "The call has an option that only ComfyUI's own attention knows."),
)


def why(route: Route) -> str:
    if route.origin.override:
        return f"{route.origin.override} gives this model an attention function of its own."
    if route.untouched:
        return "The node's pack calls it itself, in a way that the router cannot guard."
    for pattern, sentence in PLAINLY:
        if any(re.search(pattern, reason) for reason in route.reasons):
            return sentence
    if route.requested in ("auto", "fastest"):
        return "These calls do not suit the 8-bit kernels, so an exact one runs."
    return f"{route.requested} cannot run these calls here, so another backend does."


def asked(route: Route) -> Message:
    name, who = route.requested, route.decided_by
    match who.code:
        case "who.setting":
            return say("plainly.by_setting", backend=name)
        case "who.model":
            return say("plainly.by_model")
        case "who.selector":
            return say("plainly.by_selector", selector=who, backend=name)
        case "who.flag":
            return say("plainly.by_flag", flag=who.values["flag"], backend=name)
        case "who.library":
            return say("plainly.by_pack", backend=name)
    return say("plainly.by_program", backend=name)


def _work(rows: list[Row]) -> int:
    return sum(row.count * max(row.signature.flops, 1) for row in rows)


def _grouped(rows: list[Row], keys: list[object]) -> list[list[Row]]:
    groups: dict[object, list[Row]] = defaultdict(list)
    for row, key in zip(rows, keys, strict=True):
        groups[key].append(row)
    return list(groups.values())


def _node(rows: list[Row]) -> dict[str, Any]:
    """What did most of the work comes first."""
    first, seconds = rows[0], [row.meter.seconds() for row in rows]
    ways = _grouped(rows, [(row.route.backend, why(row.route)) for row in rows])
    ways.sort(key=_work, reverse=True)
    return {
        "node_id": first.node[0],
        "title": first.title or first.node[1],
        "asked": list(dict.fromkeys(asked(row.route) for way in ways for row in way)),
        "ran": [
            {
                "backend": way[0].route.backend,
                "why": why(way[0].route),
                "share": _work(way) / _work(rows),
                "calls": sum(row.count for row in way),
            }
            for way in ways
        ],
        "seconds": sum(filter(None, seconds)) or None,
    }


def nodes(rows: list[Row]) -> list[dict[str, Any]]:
    return [_node(group) for group in _grouped(rows, [row.node[0] for row in rows])]
