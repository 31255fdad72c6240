"""Findings that follow from the router's state, made afresh for each report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from ...kernels.signature import Device
from ...messages.message import Text, say
from ..calls.choice import by_number
from ..calls.origin import MAY_BE_LOSSY
from ..guards.demotions import Demotion
from ..routing.ledger.rows import Repair, Row
from ..routing.ledger.run import Run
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
            summary, fix = (
                say("run.self_test_failed", backend=name),
                say("run.self_test_failed.fix"),
            )
        else:
            summary = say("run.self_test_unfinished", backend=name)
            fix = say("run.self_test_unfinished.fix")
        yield Finding(f"self-test:{name}", "warning", summary, fix, detail=verdict.detail)


def of_demotions(demotions: list[Demotion]) -> Iterator[Finding]:
    for each in demotions:
        summary = say("run.demoted", backend=each.backend, reason=each.reason)
        if each.layers:
            named = [*each.layers[:NAMED_LAYERS], *["..."] * bool(each.layers[NAMED_LAYERS:])]
            summary = say("run.demoted_in_layers", demoted=summary, layers=named)
        name = f"demoted:{each.backend}:{each.call}"
        yield Finding(name, "warning", summary, say("run.demoted.fix"), detail=each.call)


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
            summary = say("run.override_failed", node=name, trouble=trouble)
            fix = say("run.override_failed.fix")
            yield Finding(f"override-failed:{name}", "warning", summary, fix)
        else:
            summary = say(
                "run.repaired", node=last.node, backend=name, trouble=trouble, count=calls
            )
            fix = say("run.repaired.fix")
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
            summary = say("run.not_exact", who=who, node=row.label, backend=kernel.name)
        elif route.by_model and route.origin.model_runs in MAY_BE_LOSSY:
            summary = say("run.maybe_not_exact", who=who, node=row.label)
        else:
            continue
        name = f"not-exact:{row.node[0]}:{by_number(who)}"
        found[name] = Finding(name, "warning", summary, say("run.not_exact.fix"))
    yield from found.values()


def of_routes(rows: list[Row]) -> Iterator[Finding]:
    for row in rows:
        route, node = row.route, row.label
        library, override = route.origin.library, route.origin.override
        if route.lost:
            name = f"selector-lost:{by_number(route.lost)}:{row.node[0]}"
            if override:
                summary = say("run.overridden", by=override, selector=route.lost, node=node)
                yield Finding(name, "warning", summary, say("run.overridden.fix"))
            else:
                reason = route.reasons[0]
                summary = say("run.no_effect", node=node, selector=route.lost, reason=reason)
                yield Finding(name, "warning", summary)
        if route.origin.model_runs == "sparse" and not route.by_model:
            summary = say("run.sparsity_dropped", node=node)
            fix = say("run.sparsity_dropped.fix")
            yield Finding(f"sparsity-dropped:{row.node[0]}", "warning", summary, fix)
        if route.untouched and library and not library.is_shim:
            function, pack = library.called.function, library.pack or row.pack or say("run.caller")
            summary = say(
                "run.unguarded", node=node, pack=pack, function=function, reason=route.reasons[0]
            )
            name = f"unseen:{row.node[0]}:{function}"
            yield Finding(name, "info", summary, say("run.unguarded.fix"))


def of_choices(
    router: Router, setting: str, rows: list[Row], backends: list[dict[str, Any]]
) -> Iterator[Finding]:
    """A pack that calls a library itself has made no choice of the user's."""
    chosen = {router.host.launch_backend}
    chosen |= {row.route.requested for row in rows if not row.route.origin.library}
    device = router.hardware.main_device()
    if device.is_gpu and not device.is_nvidia:  # there ComfyUI itself runs what its flag names
        chosen.discard(router.host.launch_backend)
    chosen.add(setting)
    for backend in backends:
        if (name := backend["name"]) in chosen and not backend["usable"]:
            summary = say("run.lacking", backend=name, reason=backend["detail"])
            yield Finding(f"chosen-backend:{name}", "warning", summary, say("run.lacking.fix"))


def of_sparse(layers: list[dict[str, Any]]) -> Iterator[Finding]:
    rough = [each["worst_error"] for each in layers if not each["error_budget"]]
    if rough := [error for error in rough if error and error > ROUGH_ERROR]:
        summary = say("run.sparse_rough", error=max(rough), rough=len(rough), layers=len(layers))
        yield Finding("sparse:rough", "warning", summary, say("run.sparse_rough.fix"))
    if layers and not any(each["sparse_calls"] for each in layers):
        yield Finding("sparse:dense", "info", say("run.sparse_dense"), say("run.sparse_dense.fix"))


def of_launch_flag(host: Host) -> Iterator[Finding]:
    if host.launch_flag:
        summary = say("run.launch_flag", flag=host.launch_flag, backend=host.launch_backend)
        yield Finding("launch-flag", "info", summary, say("run.launch_flag.fix"))


def of_guards(are_on: bool) -> Iterator[Finding]:
    if not are_on:
        yield Finding("guards-off", "warning", say("run.guards_off"), say("run.guards_off.fix"))


def _how_to_see_attention(run: Run, prompt: Mapping[str, Any]) -> Text:
    """Only advice that the user's own workflow allows."""
    ours = [node for node in prompt.values() if node.get("class_type") in REPORTING_IDS]
    if run.only_asks():
        return say("run.nothing_ran.own_workflow")
    if run.behind_its_result().rows:
        inputs = (name for node in prompt.values() for name in node.get("inputs", {}))
        return say("run.nothing_ran.seed") if any(x.endswith("seed") for x in inputs) else ""
    if run.status == "running" and any("after" not in node.get("inputs", {}) for node in ours):
        return say("run.nothing_ran.wire")
    return ""


def nothing_ran(run: Run, prompt: Mapping[str, Any]) -> Iterator[Finding]:
    """`prompt` is that run's, or empty where it is no longer known."""
    if run.nodes and not run.rows() and (fix := _how_to_see_attention(run, prompt)):
        yield Finding("nothing-ran", "info", say("run.nothing_ran"), fix)
