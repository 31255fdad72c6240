"""Findings that follow from the router's state, made afresh for each report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ...kernels.signature import Device
from ...messages.message import Message, Text, say
from ..calls.caller import DIFFUSION
from ..calls.choice import Choice, by_number, selector_source
from ..comfy import overrides
from ..guards.outcomes import Demotion
from ..routing import ranking
from ..routing.ledger.rows import Repair, Row
from ..routing.ledger.run import Run
from ..routing.request import BY_MODEL, BY_SETTING, Route, split
from ..routing.router import Router
from ..system.findings import Finding, sentences
from ..system.host import Host
from ..system.settings import REPORTING_IDS
from .estimates import Estimates, seconds_text

NAMED_LAYERS = 4
ROUGH_ERROR = 0.25


def of_self_tests(router: Router, device: Device) -> Iterator[Finding]:
    """A package that does not import has its finding from the doctor."""
    verdicts = router.self_tests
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
            # The node that set a model's function is the one to name, wherever it ran.
            groups[repair.is_models or repair.node_id, repair.subject].append(repair)
    for group in groups.values():
        last, calls = group[-1], sum(each.calls for each in group)
        name, trouble = last.subject.name, last.reason
        if last.is_models:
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
        who = route.caller.override or route.decided_by
        if kernel and kernel.lossy:
            summary = say("run.not_exact", who=who, node=row.label, backend=kernel.name)
        elif route.by_model and (own := route.caller.model_function) and own.may_be_lossy:
            summary = say("run.maybe_not_exact", who=who, node=row.label)
        else:
            continue
        name = f"not-exact:{row.node[0]}:{by_number(who)}"
        found[name] = Finding(name, "warning", summary, say("run.not_exact.fix"))
    yield from found.values()


def of_routes(rows: list[Row]) -> Iterator[Finding]:
    for row in rows:
        route, node = row.route, row.label
        library, override = route.caller.library, route.caller.override
        if route.lost:
            name = f"selector-lost:{by_number(route.lost)}:{row.node[0]}"
            if override:
                summary = say("run.overridden", by=override, selector=route.lost, node=node)
                yield Finding(name, "warning", summary, say("run.overridden.fix"))
            else:
                reason = route.reasons[0]
                summary = say("run.no_effect", node=node, selector=route.lost, reason=reason)
                yield Finding(name, "warning", summary)
        if route.caller.prefers_sparse and not route.by_model:
            summary = say("run.sparsity_dropped", node=node)
            fix = say("run.sparsity_dropped.fix")
            yield Finding(f"sparsity-dropped:{row.node[0]}", "warning", summary, fix)
        if route.untouched and library and library.owner != "shim":
            function, pack = library.name, library.source or row.pack or say("run.caller")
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
    chosen |= {row.route.requested for row in rows if not row.route.caller.library}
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
    if run.including_cached().rows:
        inputs = (name for node in prompt.values() for name in node.get("inputs", {}))
        return say("run.nothing_ran.seed") if any(x.endswith("seed") for x in inputs) else ""
    if run.status == "running" and any("after" not in node.get("inputs", {}) for node in ours):
        return say("run.nothing_ran.wire")
    return ""


def nothing_ran(run: Run, prompt: Mapping[str, Any]) -> Iterator[Finding]:
    """`prompt` is that run's, or empty where it is no longer known."""
    if run.nodes and not run.rows() and (fix := _how_to_see_attention(run, prompt)):
        yield Finding("nothing-ran", "info", say("run.nothing_ran"), fix)


FASTEST, MEASURE, SPARSE = "fastest-is-quicker", "measure", "try-sparse"
OFFERS = (FASTEST, MEASURE, SPARSE)
WORTH_SWITCHING, WORTH_MEASURING, DOMINANT = 0.1, 0.25, 1 / 3  # shares of the run
SPARSE_CHOSEN = Choice(ranking.SPARSE, selector_source(""))


@dataclass(frozen=True)
class Gain:
    id: str
    summary: Message
    fix: Text
    action: str = ""  # what the page's button does: "switch" or "measure"


def patch_of(row: Row) -> Text:
    """The node that outranks the user's choice, if it is known only to swap the kernel."""
    caller = row.route.caller
    node, own = caller.override, caller.model_function
    if not (node and own) or (own.runs == "other" and not caller.library):
        return ""
    # A sparse node leaves its dense calls to an earlier patch, and its model may depend on it.
    kind = node.values.get("node_type", "") if isinstance(node, Message) else ""
    return "" if node == overrides.CORES_SPARSE or "sparse" in str(kind).lower() else node


def _could_switch(row: Row) -> bool:
    if row.route.decided_by == BY_MODEL:
        return bool(patch_of(row))
    return row.route.requested not in ("fastest", ranking.SPARSE) and not row.ran_sparse


def _after_patches(rows: Iterable[Row], fix: Text) -> Text:
    """A loader may have the patch as an option, and cannot be bypassed."""

    def step(node: Text) -> Message:
        is_loader = isinstance(node, Message) and "Loader" in str(node.values.get("node_type"))
        return say("offer.turn_off", node=node) if is_loader else say("offer.bypass", node=node)

    return sentences(*map(step, dict.fromkeys(filter(None, map(patch_of, rows)))), fix)


def _fastest(estimates: Estimates) -> Gain | None:
    """The setting's switch is offered only for the calls that the setting decides."""
    open_rows = list(filter(_could_switch, estimates.rows))
    by_setting = [row for row in open_rows if row.route.decided_by == BY_SETTING]
    by_selector: Text = say("gain.fastest.by_selector")
    if any(map(patch_of, open_rows)):
        by_selector = _after_patches(open_rows, say("offer.choose_fastest"))
    for rows, fix, action in (
        (by_setting, say("gain.fastest.by_setting"), "switch"),
        (open_rows, by_selector, ""),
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


def _under_sparse(router: Router, row: Row) -> Route:
    """As the policy would route it with a selector on `sparse`, and no patch in the way."""
    caller = row.route.caller._replace(model_function=None)
    if patch_of(row):  # ComfyUI's own function would get the call, and not the library
        caller = DIFFUSION if caller.library else caller
    return router.preview(row.signature, caller, SPARSE_CHOSEN).route


def _sparse(router: Router, estimates: Estimates) -> Gain | None:
    def is_open(row: Row) -> bool:
        route, lengths = row.route, (row.signature.q_len, row.signature.kv_len)
        is_free = route.decided_by != BY_MODEL or patch_of(row)
        is_chosen = route.requested == ranking.SPARSE or row.ran_sparse
        is_long = min(lengths) >= router.settings.sparse_min_tokens
        return bool(is_long and is_free and not (is_chosen or route.exact))

    if any(row.route.caller.prefers_sparse for row in estimates.rows):
        return None  # ours would replace the model's own
    routes = {row: _under_sparse(router, row) for row in filter(is_open, estimates.rows)}
    ready = [row for row, route in routes.items() if route.sparse]
    outdated = [row for row, route in routes.items() if _needs_an_update(route)]
    for rows, first in ((ready, ""), (outdated, say("offer.update_comfyui"))):
        seconds = estimates.seconds_in(rows)
        if estimates.run_seconds and seconds >= DOMINANT * estimates.run_seconds:
            summary = say("gain.sparse", seconds=seconds_text(seconds))
            fix = sentences(first, _after_patches(rows, say("gain.sparse.fix")))
            return Gain(SPARSE, summary, fix)
    return None


def _needs_an_update(route: Route) -> bool:
    reasons = (reason for backend, reason in map(split, route.reasons) if backend == ranking.SPARSE)
    return any(getattr(each, "code", "") == "refusal.kitchen_no_sparse" for each in reasons)


def open_to_user(router: Router, estimates: Estimates) -> Iterator[Gain]:
    for gain in (_fastest(estimates) or _measure(estimates), _sparse(router, estimates)):
        if gain and gain.id not in router.offers.entries():
            yield gain
