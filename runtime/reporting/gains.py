"""The next gain in speed that is open to the user. An offer that was answered is not made again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...messages.message import Message, Text, say
from ..calls.choice import Choice, selector_source
from ..calls.scope import Scope
from ..hooks.comfy import overrides
from ..routing import planner
from ..routing.assembly import Assembly
from ..routing.ledger.rows import Count, Row
from ..routing.request import BY_MODEL, BY_SETTING, Route, request_for, split
from ..routing.router import Router
from ..routing.sparse import policy
from ..system.findings import sentences
from .estimates import Estimates, seconds_text

FASTEST, MEASURE, SPARSE = "fastest-is-quicker", "measure", "try-sparse"
OFFERS = (FASTEST, MEASURE, SPARSE)
WORTH_SWITCHING, WORTH_MEASURING, DOMINANT = 0.1, 0.25, 1 / 3  # shares of the run
SPARSE_CHOSEN = Choice(policy.NAME, selector_source(""))


@dataclass(frozen=True)
class Gain:
    id: str
    summary: Message
    fix: Text
    action: str = ""  # what the page's button does: "switch" or "measure"


def patch_of(row: Row) -> Text:
    """The node that outranks the user's choice, if it is known only to swap the kernel."""
    origin = row.route.origin
    node = origin.override
    if not node or not (origin.library or origin.model_runs != "other"):
        return ""
    # A sparse node leaves its dense calls to an earlier patch, and its model may depend on it.
    kind = node.values.get("node_type", "") if isinstance(node, Message) else ""
    return "" if node == overrides.CORES_SPARSE or "sparse" in str(kind).lower() else node


def _could_switch(row: Row) -> bool:
    if row.route.decided_by == BY_MODEL:
        return bool(patch_of(row))
    return row.route.requested not in ("fastest", policy.NAME) and not row.ran_sparse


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
    origin = row.route.origin.without_models_function()
    if patch_of(row):  # ComfyUI's own function would get the call, and not the library
        origin = origin.but(library=None, is_handed_back=False)
    request = request_for(SPARSE_CHOSEN, origin, router.host, router.settings)
    return planner.foresee(Assembly(router, Scope(), request, row.signature, lambda _: Count()))[0]


def _sparse(router: Router, estimates: Estimates) -> Gain | None:
    def is_open(row: Row) -> bool:
        route, lengths = row.route, (row.signature.q_len, row.signature.kv_len)
        is_free = route.decided_by != BY_MODEL or patch_of(row)
        is_chosen = route.requested == policy.NAME or row.ran_sparse
        is_long = min(lengths) >= router.settings.sparse_min_tokens
        return bool(is_long and is_free and not (is_chosen or route.exact))

    if any(row.route.origin.model_runs == "sparse" for row in estimates.rows):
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
    reasons = (reason for backend, reason in map(split, route.reasons) if backend == policy.NAME)
    return any(getattr(each, "code", "") == "refusal.kitchen_no_sparse" for each in reasons)


def open_to_user(router: Router, estimates: Estimates) -> Iterator[Gain]:
    for gain in (_fastest(estimates) or _measure(estimates), _sparse(router, estimates)):
        if gain and gain.id not in router.offers.entries():
            yield gain
