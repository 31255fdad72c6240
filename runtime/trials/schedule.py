"""Decides which trial to render next, which cannot tell anything, and how long each will take."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...kernels.signature import Signature
from ...messages.message import Text, say
from ..calls.caller import DIFFUSION, Caller
from ..calls.choice import Choice, selector_source
from ..comfy.selectors import parse_choice
from ..reporting.estimates import Estimates
from ..routing.ledger.rows import Row
from ..routing.ledger.run import Run
from ..routing.request import SDPA, split
from ..routing.router import Router
from . import judging
from .metrics import Measure
from .trial import AGAIN, BALANCED, CAREFUL, DENSE, EXACT, FAST, NOW, Trial, Trials
from .workflow import Workflow

LONG_VIDEO = 1, 12, 12, 32760, 32760, 128, "float16"  # Wan 1.3B at 480p
# Guesses, for estimates alone: each level's time over dense 8-bit attention's, and exact's.
SPARSE_TIME, EXACT_TIME = {CAREFUL: 0.7, BALANCED: 0.55, FAST: 0.5}, 2.0
STALLED = 8  # a first step that takes this many times the slowest other has waited for something


def _worth_rendering(trials: Trials) -> Iterator[Trial]:
    """Yields the trials that can change the answer, in order. Each is over before it goes on."""
    dense, hopes = trials[DENSE], [trials[x] for x in (BALANCED, FAST, DENSE) if trials[x].may_gain]
    if all(each.state == "left out" for each in hopes):
        return
    yield trials[NOW]
    for first in hopes:  # the likeliest winner first
        yield first
        if judging.gains(first, trials):
            break
    else:
        return  # a slower row is never recommended, however close it is
    yield trials[EXACT]
    if reference := judging.reference(trials):
        if trials[NOW].quality != "8-bit":
            yield dense  # as the yardstick
        judged = [each.measures.values() for each in trials.values() if each.measures]
        if judged and all(any(map(judging.is_far, measures)) for measures in judged):
            yield trials[AGAIN]  # the workflow itself may be the cause
        if not all(judging.yardstick(trials, output) for output in reference.footage):
            yield dense
    if first.name == BALANCED and judging.can_judge(trials):
        level = trials[FAST if judging.holds(first, trials) else CAREFUL]
        if level.may_gain:
            yield level
    has_winner = any(judging.gains(x, trials) and judging.holds(x, trials) for x in trials.values())
    if dense.may_gain and not has_winner:
        yield dense


def next_trial(trials: Trials) -> Trial | None:
    """Returns the trial to render next, or None once no other could change the answer."""
    return next((each for each in _worth_rendering(trials) if each.state == "waiting"), None)


def expected(trials: Trials) -> list[Trial]:
    """Lists the trials that are still to come, if each turns out quicker and close."""
    trials, coming = {name: replace(each) for name, each in trials.items()}, []
    for trial in trials.values():
        trial.state = "waiting" if trial.state == "running" else trial.state
    while found := next_trial(trials):
        coming.append(found)
        found.state, found.governed, found.backends = "done", [found.name], [found.name]
        found.seconds, found.is_reference = 1e9 if found.name == NOW else 0, found.name == EXACT
        found.quality = "8-bit" if found.quality == "unknown" else found.quality
        for trial in trials.values():
            trial.measures = trial.measures or {"0": Measure(same_picture=True)}
    return coming


def sampler_rows(run: Run, workflow: Workflow) -> list[Row]:
    """Returns the calls of the samplers that are searched, the heaviest first."""
    rows = (row for row in run.including_cached().rows if row.node[0] in workflow.samplers)
    return sorted(rows, key=lambda row: -row.signature.flops)


def attention_seconds(rows: Iterable[Row]) -> float:
    """Adds up the calls' time. A row's first call may have waited for a compiler."""
    meters = (row.meter for row in rows)
    return sum((each.usual_seconds() or 0) * each.calls or each.seconds() or 0 for each in meters)


def steady_time(run: Run, node_ids: Iterable[str]) -> tuple[float, bool]:
    """Times nodes without loading, compiling and testing, and says if any of that may remain."""
    total, is_rough, every_row = 0.0, False, run.including_cached().rows
    for node_id in node_ids:
        node, rows = run.as_made(node_id), [x for x in every_row if x.node[0] == node_id]
        first_calls = sum(row.meter.seconds() or 0 for row in rows) - attention_seconds(rows)
        waits = node.planning + max(first_calls, 0)
        if len(node.steps) < 2:
            is_rough |= node.is_cold and bool(rows)
        elif node.is_cold or node.steps[0] - waits > STALLED * max(node.steps[1:]):
            # Dynamic VRAM reads a model during its first step, and torch.compile compiles it.
            if any(row.ran_sparse for row in rows):
                is_rough = True  # the first steps of `sparse` are slower by design
            else:
                waits = max(waits, node.steps[0] - max(node.steps[1:]))
        total += max(node.seconds - node.before_steps - waits, 0)
    return total, is_rough


def estimate(router: Router, trials: Trials, workflow: Workflow, run: Run) -> None:
    """Estimates each trial's time from a run of the workflow as it is."""
    rows, seconds = sampler_rows(run, workflow), steady_time(run, workflow.rerun)[0]
    prices, rest = Estimates(router, rows, None), max(seconds - attention_seconds(rows), 0)
    for trial in trials.values():
        trial.estimate = rest
        for row in rows:
            took, kernel = attention_seconds([row]), router.kernels.get(row.route.backend)
            as_run, at_best = prices.with_fastest([row])
            dense = took * at_best / as_run if as_run else took
            dense = took / SPARSE_TIME[BALANCED] if row.ran_sparse else dense
            if trial.name in (EXACT, AGAIN):
                guess = dense * EXACT_TIME - took if kernel and kernel.lossy else 0
                took += prices.extra_on(SDPA, row) or guess
            elif trial.name != NOW:
                is_long = row.signature.kv_len >= router.settings.sparse_min_tokens
                took = dense * SPARSE_TIME[trial.name] if trial.is_sparse and is_long else dense
            trial.estimate += took


def _why_never_sparse(
    router: Router, choice: Choice, calls: list[tuple[Signature, Caller]]
) -> Text:
    causes = []
    for route, is_sure in (router.preview(*call, choice) for call in calls):
        against = [reason for backend, reason in map(split, route.reasons) if backend == "sparse"]
        if route.sparse or not (is_sure or against or route.by_model):
            return ""
        causes.append(against or route.reasons)
    return say("search.cannot_run", reasons=causes[0])


def _would_repeat(router: Router, choice: Choice, row: Row) -> bool:
    route, is_sure = router.preview(row.signature, row.route.caller, choice)
    return route.candidate == row.route.candidate and (is_sure or route.by_model)


def prune(router: Router, trials: Trials, workflow: Workflow, run: Run | None) -> None:
    """Leaves out the trials that cannot run here, or cannot differ from the workflow as it is.

    `run` is of that workflow. With none, it asks what this machine could do for a long video.
    """
    rows, device = sampler_rows(run, workflow) if run else [], router.hardware.main_device()
    is_patched = bool(workflow.in_the_way)  # which may hide calls from us
    calls = [(row.signature, DIFFUSION if is_patched else row.route.caller) for row in rows]
    present = [] if is_patched else [workflow.choices[each] for each in workflow.samplers]
    budgets = [x.sparse.error_budget if x and x.backend == "sparse" else 0 for x in present]
    last_steps = [run.as_made(each).denoised if run else None for each in workflow.samplers]
    is_slight = False  # attention is known to take less of the time than runs differ by
    if run and not is_patched and Estimates(router, rows, None).times().attention is not None:
        seconds, _ = steady_time(run, workflow.timed)
        is_slight = (seconds - attention_seconds(rows)) * judging.NOISE > seconds
    for trial in [trials[name] for name in (DENSE, CAREFUL, BALANCED, FAST)]:
        choice = parse_choice(trial.widgets or {}, selector_source(""))
        reason: Text = ""
        budget = choice.sparse.error_budget if trial.is_sparse else 0
        trial.may_gain = not (budgets and 0 < min(budgets) >= budget)
        is_same = bool(present) and all(x and x.terms == choice.terms for x in present)
        if not trial.is_sparse and not is_patched:
            repeats = (_would_repeat(router, choice, row) for row in rows)
            is_same |= all(repeats) if rows else not device.is_gpu
        if trial.is_sparse and workflow.trained_sparse.issuperset(workflow.samplers):
            reason = say("search.already_sparse")
        elif run and not (rows or is_patched):
            reason = say("search.unseen", node=workflow.labels(workflow.samplers))
        elif is_same:
            reason = say("search.would_repeat", other=trials[NOW].title)
        elif trial.is_sparse:
            typical = Signature(device, *LONG_VIDEO), DIFFUSION
            reason = _why_never_sparse(router, choice, calls or [typical])
            if all(x is not None and x < choice.sparse.dense_percent for x in last_steps):
                reason = reason or say("search.too_few_steps")
        reason = reason or (say("search.little_attention") if is_slight else "")
        if reason and trial.state == "waiting":
            trial.leave_out(reason)
