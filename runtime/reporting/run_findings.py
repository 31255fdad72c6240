"""Findings that follow from the router's state, made afresh for each report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from ...kernels.signature import Device
from ..calls.origin import MAY_BE_LOSSY
from ..guards.demotions import Demotion
from ..routing.ledger.rows import Repair, Row
from ..routing.router import Router
from ..system.findings import Finding
from ..system.host import Host
from ..system.names import REPORTING_IDS

NAMED_LAYERS = 4
ROUGH_ERROR = 0.25


def of_self_tests(router: Router, device: Device) -> Iterator[Finding]:
    """A package that does not import has its finding from the doctor."""
    verdicts = router.safety.verdicts
    for name, kernel in router.kernels.items():
        verdict = verdicts.known(kernel, device) if verdicts.is_testable(kernel, device) else None
        if verdict is None or verdict.state == "working":
            continue
        if verdict.state == "broken":
            summary = f"{name} failed its self-test, so no call is routed to it."
            fix = (
                "Other backends run in its place. After any change to it, run the self-test again."
            )
        else:
            summary = f"The self-test of {name} could not finish, so it is not used for now."
            fix = "It is tried again by itself. If the GPU is full, unloading models helps."
        yield Finding(f"self-test:{name}", "warning", summary, fix, detail=verdict.detail)


def of_demotions(demotions: list[Demotion]) -> Iterator[Finding]:
    for each in demotions:
        summary = f"{each.backend} went wrong on some calls, and was demoted: {each.reason}."
        fix = "A safer backend runs such calls now. Clear the demotions to try it again."
        if each.layers:
            named = "; ".join(
                [*each.layers[:NAMED_LAYERS], *["..."] * bool(each.layers[NAMED_LAYERS:])]
            )
            summary += f" That holds only in these layers: {named}."
        name = f"demoted:{each.backend}:{each.call}"
        yield Finding(name, "warning", summary, fix, detail=each.call)


def of_repairs(repairs: list[Repair], demotions: list[Demotion]) -> Iterator[Finding]:
    """One for each node and backend, unless its demotion says it all."""
    demoted = {(each.backend, each.call) for each in demotions}
    groups: dict[object, list[Repair]] = defaultdict(list)
    for repair in repairs:
        if (repair.subject.name, repair.call) not in demoted:
            is_models = repair.subject.owner == "model"  # its node is the one to name
            groups[is_models or repair.node_id, repair.subject].append(repair)
    for group in groups.values():
        last, calls = group[-1], sum(each.calls for each in group)
        name, trouble = last.subject.name, last.reason
        if last.subject.owner == "model":
            summary = (
                f"The attention that {name} sets failed, as {trouble}. "
                "The router ran those calls itself, so the result lacks what that node adds."
            )
            fix = "Bypass that node. The router picks a quick kernel without it."
            yield Finding(f"override-failed:{name}", "warning", summary, fix)
        else:
            summary = (
                f"In {last.node}, {name} went wrong, as {trouble}. "
                f"Calls that were run again, exactly: {calls:,}."
            )
            fix = "The result is right, so nothing is needed. It took a little longer."
            yield Finding(
                f"repaired:{last.node_id}:{name}", "warning", summary, fix, detail=last.call
            )


def of_precision(router: Router, rows: list[Row]) -> Iterator[Finding]:
    """The setting governs only auto and fastest, but a user who chose exact expects more."""
    found: dict[str, Finding] = {}
    for row in rows if router.settings.precision == "exact" else ():
        route, kernel = row.route, router.kernels.get(row.route.backend)
        who = route.origin.override or route.decided_by
        if kernel and kernel.lossy:
            what = f"ran {kernel.name}, which is not exact"
        elif route.by_model and route.origin.model_runs in MAY_BE_LOSSY:
            what = "ran an attention function that may not be exact"
        else:
            continue
        summary = f"Precision is set to exact, but {who} outranks it: {row.label} {what}."
        fix = "For an exact result, bypass that node or take that choice back."
        name = f"not-exact:{row.node[0]}:{who}"
        found[name] = Finding(name, "warning", summary, fix)
    yield from found.values()


def of_routes(rows: list[Row]) -> Iterator[Finding]:
    for row in rows:
        route, node = row.route, row.label
        library, override = route.origin.library, route.origin.override
        if route.lost:
            summary = f"In {node}, {route.lost} had no effect on some calls: {route.reasons[0]}."
            if override:
                summary = f"{override} overrides {route.lost}, in {node}."
            fix = "Bypass that node to let the selector decide." if override else ""
            yield Finding(f"selector-lost:{route.lost}:{row.node[0]}", "warning", summary, fix)
        if route.untouched and library and not library.is_shim:
            function, pack = library.called.function, library.pack or row.pack or "its caller"
            summary = f"In {node}, {pack} called {function} with no guard: {route.reasons[0]}."
            fix = "If results are black, switch that pack's attention option to sdpa."
            yield Finding(f"unseen:{row.node[0]}:{function}", "info", summary, fix)


def of_choices(
    router: Router, setting: str, rows: list[Row], backends: list[dict[str, Any]]
) -> Iterator[Finding]:
    """A pack that calls a library itself has made no choice of the user's."""
    chosen = {setting, router.host.launch_backend}
    chosen |= {row.route.requested for row in rows if not row.route.origin.library}
    for backend in backends:
        if (name := backend["name"]) in chosen and not backend["usable"]:
            summary = f"{name} was chosen, but this machine cannot run it: {backend['detail']}."
            fix = "Another backend runs in its place. Choose auto, or install what is missing."
            yield Finding(f"chosen-backend:{name}", "warning", summary, fix)


def of_sparse(layers: list[dict[str, Any]]) -> Iterator[Finding]:
    rough = [each["worst_error"] for each in layers if not each["error_budget"]]
    if rough := [error for error in rough if error and error > ROUGH_ERROR]:
        summary = (
            f"At a fixed keep, the error of sparse reached {max(rough):.2f} in {len(rough)} of "
            f"{len(layers)} layers. Expect a visible loss."
        )
        fix = "Raise keep, or set it to 0 so that error_budget decides."
        yield Finding("sparse:rough", "warning", summary, fix)
    if layers and not any(each["sparse_calls"] for each in layers):
        summary = "sparse saved no time: no layer met the error budget with a share that pays."
        yield Finding("sparse:dense", "info", summary, "Raise error_budget, or choose auto.")


def of_launch_flag(host: Host) -> Iterator[Finding]:
    if host.launch_flag:
        summary = (
            f"The launch flag {host.launch_flag} outranks the setting: it chooses "
            f"{host.launch_backend} for the calls that it governs in stock ComfyUI."
        )
        yield Finding("launch-flag", "info", summary, "Remove the flag to let the setting decide.")


def _how_to_see_attention(prompt: Mapping[str, Any]) -> str:
    """Only advice that the user's own workflow allows."""
    ours = [node for node in prompt.values() if node.get("class_type") in REPORTING_IDS]
    if len(ours) == len(prompt):
        return "Run one of your own workflows, then open Attention in the sidebar."
    if any("after" not in node.get("inputs", {}) for node in ours):
        return "Wire a late output into the after input, so that the report comes last."
    if any(name.endswith("seed") for node in prompt.values() for name in node.get("inputs", {})):
        return "ComfyUI reuses a result when nothing has changed. Change the seed, and run again."
    return ""


def nothing_ran(prompt: Mapping[str, Any], shows_earlier: bool) -> Iterator[Finding]:
    kinds = {node.get("class_type") for node in prompt.values()}
    summary, fix = "No attention ran in the latest prompt.", _how_to_see_attention(prompt)
    if shows_earlier:
        summary += " What is shown here is from an earlier one."
    if not (shows_earlier and kinds <= set(REPORTING_IDS)):  # such a prompt asks about that one
        yield Finding("nothing-ran", "info", summary, fix)
