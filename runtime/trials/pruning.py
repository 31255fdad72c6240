"""Asks the router's own planner which trials cannot run here, or would repeat another."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ...kernels.signature import Signature
from ...messages.message import Text, say
from ..calls.caller import COMFYUI, DIFFUSION, Caller
from ..calls.choice import Choice, selector_source
from ..comfy.execution import WHOLE_RUN
from ..comfy.selectors import parse_choice
from ..routing.ledger.rows import Row
from ..routing.request import Route, split
from ..routing.router import Router
from .trial import AGAIN, EXACT, Trial
from .workflow import Workflow

LONG_VIDEO = 1, 12, 12, 32760, 32760, 128, "float16"  # Wan 1.3B at 480p


class Seen(NamedTuple):
    """A kind of call that one of the workflow's samplers makes."""

    sampler: str
    signature: Signature
    caller: Caller


def seen_in(rows: Iterable[Row], workflow: Workflow) -> list[Seen]:
    """The heaviest first."""
    return [
        Seen(str(node_id), row.signature, row.route.caller)
        for row in sorted(rows, key=lambda row: -row.signature.flops)
        if (node_id := row.node[0]) in workflow.samplers
    ]


def trained_sparse_in(rows: Iterable[Row]) -> set[str]:
    """Finds the nodes whose checkpoint or LoRA asked for a sparse kernel."""
    return {str(row.node[0]) for row in rows if row.route.caller.prefers_sparse}


def _route(router: Router, choice: Choice | None, call: Seen) -> tuple[Route, bool]:
    return router.preview(call.signature, call.caller, choice)


def _choice(trial: Trial, workflow: Workflow, sampler: str) -> Choice | None:
    if trial.widgets is None or (sampler and not workflow.socket_of(sampler)):
        return workflow.selections[sampler].main
    return parse_choice(trial.widgets, selector_source(""))


def _why_never_sparse(router: Router, choice: Choice | None, calls: list[Seen]) -> Text:
    routes = [_route(router, choice, call) for call in calls]
    if any(route.sparse or not (is_sure or _against_sparse(route)) for route, is_sure in routes):
        return ""
    first = routes[0][0]
    return say("search.cannot_run", reasons=_against_sparse(first) or first.reasons)


def _against_sparse(route: Route) -> list[Text]:
    return [reason for backend, reason in map(split, route.reasons) if backend == "sparse"]


def _kernels(router: Router, trial: Trial, workflow: Workflow, calls: list[Seen]) -> object:
    """Equal for trials that would run the same kernels. None where only a run can tell."""
    if trial.widgets is None:
        selections = workflow.selections.values()
        if workflow.patches or workflow.options or any(each.doubts for each in selections):
            return None
    found = []
    for call in calls:
        choice = _choice(trial, workflow, call.sampler)
        route, is_sure = _route(router, choice, call)
        if not is_sure:
            return None
        # Where ComfyUI's own function only calls torch, it is the exact trial's.
        is_torch = route.function == COMFYUI
        kernel = "sdpa" if is_torch else str(route.candidate)
        window = choice.window if choice and kernel != "sdpa" else WHOLE_RUN
        found.append((kernel, window, choice.sparse if choice and route.sparse else None))
    return found


def prune_trials(
    router: Router, trials: Iterable[Trial], workflow: Workflow, calls: list[Seen] | None
) -> None:
    """Leaves out the trials that cannot run here, or would repeat another.

    With no `calls`, it can only ask what this machine could do for a long video.
    """
    typical = Seen("", Signature(router.hardware.main_device(), *LONG_VIDEO), DIFFUSION)
    earlier: list[tuple[Trial, object]] = []
    for trial in trials:
        if trial.name == AGAIN or trial.state in ("left out", "failed"):
            continue
        is_open = trial.state == "waiting" and trial.name != EXACT
        if is_open and trial.widgets and trial.widgets["backend"] == "sparse":
            choice = _choice(trial, workflow, "")
            if workflow.trained_sparse.issuperset(workflow.samplers):
                trial.leave_out(say("search.already_sparse"))
                continue
            if reason := _why_never_sparse(router, choice, calls or [typical]):
                trial.leave_out(reason)
                continue
        kernels = _kernels(router, trial, workflow, calls) if calls else None
        same = next((each for each, its in earlier if kernels is not None and its == kernels), None)
        if same and is_open:
            trial.leave_out(say("search.would_repeat", other=same.title))
            trial.same_as = same.name
        else:
            earlier.append((trial, kernels))
