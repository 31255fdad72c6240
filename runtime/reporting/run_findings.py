"""Makes the findings that follow from the router's state, and the offers of more speed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ...kernels.signature import Device
from ...messages.message import Message, Text, say
from ..calls.caller import DIFFUSION
from ..calls.choice import Choice, selector_source
from ..comfy import overrides
from ..guards.outcomes import Demotion
from ..routing import ranking
from ..routing.ledger.rows import Repair, Row
from ..routing.ledger.run import Run, Work
from ..routing.request import BY_MODEL, BY_SETTING, Route
from ..routing.router import Router
from ..system.findings import Finding, sentences
from ..system.settings import Settings
from .estimates import Estimates, seconds_text

NAMED_LAYERS = 4
ROUGH_ERROR = 0.25
OFFERS = FASTEST, SPARSE = "fastest-is-quicker", "try-sparse"
WORTH_SWITCHING, DOMINANT = 0.1, 1 / 3  # shares of the run
SPARSE_CHOSEN = Choice(ranking.SPARSE, selector_source(""))


def of_backends(router: Router, device: Device) -> Iterator[Finding]:
    """Reports failed self-tests and demotions. The doctor reports what does not import."""
    verdicts = router.self_tests
    for name, kernel in router.kernels.items():
        verdict = verdicts.known(kernel, device) if verdicts.is_testable(kernel, device) else None
        if verdict and verdict.state == "broken":
            found = Finding.of("run.self_test_failed", "warning", "self-test", name, backend=name)
            yield replace(found, detail=verdict.detail)
        elif verdict and verdict.state != "working":
            found = Finding.of("run.untested", "warning", "self-test", name, backend=name)
            yield replace(found, detail=verdict.detail)
    for backend, call, reason, _, layers in router.health.demotions():
        summary, fix = say("run.demoted", backend=backend, reason=reason), say("run.demoted.fix")
        if layers:
            named = (*layers[:NAMED_LAYERS], "...") if layers[NAMED_LAYERS:] else layers
            summary = say("run.demoted_in_layers", demoted=summary, layers=named)
        yield Finding("demoted", "warning", summary, fix, detail=call, subject=(backend, call))


def _of_repairs(repairs: list[Repair], demotions: list[Demotion]) -> Iterator[Finding]:
    """Gives one for each node and backend, unless its demotion says it all."""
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
            yield Finding("override-failed", "warning", summary, fix, subject=name)
        else:
            summary = say("run.repaired", node=last.node, backend=name, why=trouble, count=calls)
            fix, subject = say("run.repaired.fix"), (last.node_id, name)
            yield Finding("repaired", "warning", summary, fix, detail=last.call, subject=subject)


def _of_settings(router: Router, row: Row) -> Iterator[Finding]:
    """Judges calls by the settings that they ran under, which ComfyUI's cache outlives."""
    route, node, node_id = row.route, row.label, row.node[0]
    kernel, own = router.kernels.get(route.backend), route.caller.model_function
    if node_id and router.settings.guards and not row.settings.guards:
        yield Finding.of("run.made_unguarded", "warning", "earlier-settings", node_id, node=node)
    if not ((kernel and kernel.lossy) or (route.by_model and own and own.may_be_lossy)):
        return
    if row.settings.precision == "exact":  # which governs only auto and fastest
        who = route.caller.override or route.decided_by
        summary = say("run.maybe_not_exact", who=who, node=node)
        if kernel:
            summary = say("run.not_exact", who=who, node=node, backend=kernel.name)
        fix = say("run.not_exact.fix")
        yield Finding("not-exact", "warning", summary, fix, subject=(node_id, who))
    elif node_id and router.settings.precision == "exact":
        yield Finding.of("run.made_inexact", "warning", "earlier-settings", node_id, node=node)


def _of_route(row: Row) -> Iterator[Finding]:
    route, node, node_id = row.route, row.label, row.node[0]
    library, override = route.caller.library, route.caller.override
    if lost := route.lost:
        fix: Text = ""
        if override:
            summary = say("run.overridden", by=override, selector=lost, node=node)
            fix = say("run.overridden.fix")
        else:
            summary = say("run.no_effect", node=node, selector=lost, reason=route.reasons[0])
        yield Finding("selector-lost", "warning", summary, fix, subject=(lost, node_id))
    if route.caller.prefers_sparse and not route.by_model:
        yield Finding.of("run.sparsity_dropped", "warning", "sparsity-dropped", node_id, node=node)
    if route.untouched and library and library.owner != "shim":
        name, pack = library.name, library.source or row.pack or say("run.caller")
        summary = say("run.unguarded", node=node, pack=pack, function=name, reason=route.reasons[0])
        yield Finding("unseen", "info", summary, say("run.unguarded.fix"), subject=(node_id, name))


def _of_sparse(layers: list[dict[str, Any]]) -> Iterator[Finding]:
    rough = [each["worst_error"] for each in layers if not each["error_budget"]]
    if rough := [error for error in rough if error and error > ROUGH_ERROR]:
        summary = say("run.sparse_rough", error=max(rough), rough=len(rough), layers=len(layers))
        yield Finding("sparse", "warning", summary, say("run.sparse_rough.fix"), subject="rough")
    if layers and not any(each["sparse_calls"] for each in layers):
        yield Finding.of("run.sparse_dense", "info", "sparse", "dense")


def of_choices(
    router: Router, settings: Settings, rows: list[Row], backends: list[dict[str, Any]]
) -> Iterator[Finding]:
    """Reports a chosen backend that cannot run, guards that are off, and a launch flag."""
    flag, by_flag = router.host.launch_flag, router.host.launch_backend
    # A pack that calls a library itself has made no choice of the user's.
    chosen = {by_flag, *(row.route.requested for row in rows if not row.route.caller.library)}
    device = router.hardware.main_device()
    if device.is_gpu and not device.is_nvidia:  # there ComfyUI itself runs what its flag names
        chosen.discard(by_flag)
    chosen.add(settings.backend)
    for backend in backends:
        if (name := backend["name"]) in chosen and not backend["usable"]:
            summary = say("run.lacking", backend=name, reason=backend["detail"])
            fix = say("run.lacking.fix")
            yield Finding("chosen-backend", "warning", summary, fix, subject=name)
    if not settings.guards:
        yield Finding.of("run.guards_off", "warning", "guards-off")
    if flag:
        yield Finding.of("run.launch_flag", "info", "launch-flag", flag=flag, backend=by_flag)


def of_selectors(run: Run, outcomes: list[dict[str, Any]], lacking: set[str]) -> Iterator[Finding]:
    """Reports each selector whose backend never ran, unless another finding says why."""
    for each in outcomes:
        is_told = each["findings"] or lacking.issuperset(each["requested"])
        if each["severity"] == "warning" and not is_told:
            node = selector_source(each["node_id"], run.nodes[each["node_id"]].title)
            what = sentences(each["summary"], each["why"])
            yield Finding.of("run.idle", "warning", "selector-idle", node, selector=node, what=what)


def of_work(router: Router, work: Work) -> list[Finding]:
    """Lists the findings that are about one run, and not about the machine."""
    found = [
        *_of_repairs(work.repairs, router.health.demotions()),
        *work.findings,
        *(finding for row in work.rows for finding in _of_route(row)),
        *(finding for row in work.rows for finding in _of_settings(router, row)),
        *_of_sparse([layer.as_dict() for layer in work.sparse_layers]),
    ]
    return list({finding.id: finding for finding in found}.values())


class Gain(NamedTuple):
    """An offer of more speed."""

    finding: Finding
    action: str = ""  # "switch" where a button can change the setting


def patch_of(row: Row) -> Text:
    """Names the node that outranks the user's choice, if it is known only to swap the kernel."""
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
    """Follows up a benchmark. The switch is offered only for the calls that the setting decides."""
    open_rows = [x for x in estimates.rows if _could_switch(x) and estimates.is_benchmarked(x)]
    by_setting = [row for row in open_rows if row.route.decided_by == BY_SETTING]
    for rows, fix, action in (
        (by_setting, say("gain.fastest.by_setting"), "switch"),
        (open_rows, _after_patches(open_rows, say("offer.choose_fastest")), ""),
    ):
        as_run, at_best = estimates.with_fastest(rows)
        if as_run - at_best > WORTH_SWITCHING * (estimates.run_seconds or as_run):
            saved = seconds_text(as_run - at_best)
            summary = say("gain.fastest", seconds=saved, times=as_run / at_best)
            return Gain(Finding(FASTEST, "info", summary, fix), action)
    return None


def _under_sparse(router: Router, row: Row) -> Route:
    """Routes a row as the policy would with a selector on `sparse`, and no patch in the way."""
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
    rows = [x for x in estimates.rows if is_open(x) and _under_sparse(router, x).sparse]
    seconds = estimates.seconds_in(rows)
    if not estimates.run_seconds or seconds < DOMINANT * estimates.run_seconds:
        return None
    fix = sentences(say("gain.sparse.search"), _after_patches(rows, say("gain.sparse.fix")))
    return Gain(Finding(SPARSE, "info", say("gain.sparse", seconds=seconds_text(seconds)), fix))


def gains(router: Router, estimates: Estimates) -> Iterator[Gain]:
    """Offers the next gains in speed. An offer that was answered is not made again."""
    for gain in (_fastest(estimates), _sparse(router, estimates)):
        if gain and gain.finding.kind not in router.offers.entries():
            yield gain
