"""Renders the trials of one search, each as a prompt of its own, and takes their figures."""

from __future__ import annotations

import itertools
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from time import sleep
from typing import Any, cast

import torch

from ...messages.message import Text, said_by, say
from ..calls.errors import is_out_of_memory
from ..comfy import host
from ..comfy.graph import reached
from ..reporting.estimates import Estimates
from ..routing.ledger.rows import Row
from ..routing.ledger.run import Run
from ..routing.router import Router
from ..system import storage
from ..system.findings import brief, log, sentences
from . import comfy_queue, judging, metrics, rewriting, schedule
from .comfy_queue import Gate
from .frame_store import Clip
from .metrics import Measure
from .search import Search
from .trial import AGAIN, EXACT, NOW, Quality, Trial

LOOK_EVERY = 0.025  # seconds
NOTABLE = 0.05  # of a run's arithmetic


@dataclass
class Attempt:
    """One prompt of a trial."""

    trial: Trial  # a copy, which takes the row's place once it is whole
    prompt_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    run: Run | None = None  # once it has begun
    sources: set[str] = field(default_factory=set)  # of the pictures and sounds that came
    # By trial and output. The reference's prompt measures the trials that came before it.
    measures: dict[str, dict[str, Measure | Text]] = field(default_factory=dict)
    unwritten: Text = ""


def _shares(rows: list[Row], key: Callable[[Row], Any]) -> list[Any]:
    """Lists the keys that did a notable part of the arithmetic, the largest first."""
    work: Counter[Any] = Counter()
    for row in rows:
        work[key(row)] += row.count * row.signature.flops
    return [name for name, done in work.most_common() if done >= NOTABLE * work.total()]


class Runner:
    """Works through a search, in a thread of its own."""

    def __init__(self, router: Router, search: Search) -> None:
        self.router, self.search, self.workflow = router, search, search.workflow
        self.attempt: Attempt | None = None
        self._gate = Gate(self.workflow.stages)

    def capture(
        self, output: str, clip: Clip, device: torch.device, show: Callable[[int, int], object]
    ) -> None:
        """Keeps and measures one output. It runs in the prompt's thread, which has the GPU."""
        attempt, trials = self.attempt, self.search.trials
        assert attempt is not None
        attempt.run, trial, counter = self.router.ledger.current, attempt.trial, itertools.count()
        attempt.run.collect(wait=True)
        if not (clip.frames or clip.sound):
            return
        shown = self.workflow.outputs[int(output)]
        links = (clip.frames and shown.picture), (clip.sound and shown.sound)
        attempt.sources |= {link[0] for link in links if link}
        found = metrics.non_finite(clip.frames, clip.sound, self.workflow.graph.label(shown.node))
        trial.non_finite = sentences(trial.non_finite, *found)
        pairs = [(each, trial) for each in [judging.reference(trials)] if each]
        if trial.is_reference:
            pairs = [(trial, x) for x in trials.values() if x.state == "done" and not x.measures]

        def tick() -> None:
            show(next(counter), (1 + len(pairs)) * len(clip.frames))

        try:
            trial.footage[output] = self.search.frames.keep(trial.name, output, clip, tick)
        except OSError as error:
            attempt.unwritten = say("search.unwritten", cause=storage.cause(error))
            return
        for pair in pairs:
            measures = attempt.measures.setdefault(pair[1].name, {})
            try:
                measures[output] = self.search.frames.measure(pair, output, device, tick)
            except ValueError as error:
                measures[output] = said_by(error)

    def _run_gated(self, attempt: Attempt, is_fresh: bool) -> tuple[str, dict[str, Any]]:
        """Runs a prompt. The gate is removed only once that is known to be off the queue."""
        token, gate, ledger = attempt.prompt_id, self._gate, self.router.ledger
        nodes, captures = rewriting.prompt_for(self.workflow, attempt.trial, token, gate, is_fresh)
        for trial in self.search.trials.values():
            if trial.name != attempt.trial.name and judging.gains(trial, self.search.trials):
                nodes |= rewriting.kept_alive(self.workflow, trial)
        gate.install(token)
        try:
            comfy_queue.put(token, nodes, captures, self.search.saved)
        except Exception:
            gate.remove()
            raise
        ending = None
        while ending is None:
            if self.search.is_cancelled:
                comfy_queue.cancel(token)
            sleep(LOOK_EVERY)
            ending, run = comfy_queue.take_ending(token), ledger.current
            attempt.run = run if run.prompt_id == token else attempt.run
        gate.remove()
        return ending

    def _give_up(self, cause: Text) -> ValueError:
        """Leaves out the trials to come, which would all fail for the same cause."""
        self.search.end("running", say("search.impossible"))
        return ValueError(cause)

    def _why_nothing_came(self) -> ValueError:
        blocking = [each for each in self._gate.skipped.values() if each.blocks]
        if paid := [each.label for each in blocking if each.is_paid]:
            return self._give_up(say("search.needs_paid", nodes=paid))
        if blocking:
            return self._give_up(say("search.needs_saver", nodes=[x.label for x in blocking]))
        return ValueError(say("search.no_picture"))

    def _failure(self, trial: Trial, data: dict[str, Any]) -> ValueError:
        if self._gate.has_stopped:
            return self._why_nothing_came()
        node = self.workflow.graph.label(data["node_id"])
        if data["node_id"] not in self.workflow.nodes:
            node = say("search.measuring")
        words = f"{data['exception_type']}: {data['exception_message']}".strip()
        trial.is_oom = "OutOfMemory" in words or is_out_of_memory(RuntimeError(words))
        if trial.is_oom:
            return ValueError(say("search.out_of_memory", node=node))
        return ValueError(say("search.failed", node=node, error=words.splitlines()[0][:300]))

    def _render(self, trial: Trial, is_fresh: bool) -> tuple[Attempt, Run]:
        """Runs a trial's prompt, again if the gate or ComfyUI's cache calls for that."""
        attempt = self.attempt = Attempt(replace(trial, footage={}, measures={}, non_finite=""))
        if trial.name != NOW:  # or the gate would end a prompt for each, in order to mark it
            self._gate.to_mark |= self.workflow.shows_on_the_way
        marked = len(self._gate.to_mark)
        event, data = self._run_gated(attempt, is_fresh)
        samplers = [attempt.run.nodes[x] for x in self.workflow.samplers] if attempt.run else []
        self.search.renders += any(each.state == "ran" for each in samplers)
        if event == host.STOPPED:
            self.search.is_cancelled = True
            raise ValueError(say("search.cancelled"))
        if not self._gate.was_passed:
            raise self._give_up(say("search.no_gate"))
        if len(self._gate.to_mark) > marked:
            return self._render(trial, is_fresh)
        if event == host.FAILED:
            raise self._failure(trial, data)
        if attempt.unwritten:
            raise ValueError(attempt.unwritten)
        if not (attempt.run and attempt.sources):
            raise self._why_nothing_came()
        # A result from the cache counts only with the record of how it was made.
        is_known = all((x.state == "cached") == bool(x.earlier) for x in samplers)
        return (attempt, attempt.run) if is_known or is_fresh else self._render(trial, True)

    def _quality(self, row: Row) -> Quality:
        route, kernel = row.route, self.router.kernels.get(row.route.backend)
        if row.ran_sparse:
            return "sparse"
        if kernel:
            return "8-bit" if kernel.lossy else "exact"
        is_unknown = route.function and route.function.runs in ("other", "sparse")
        return "unknown" if is_unknown else "exact"

    def _note_what_is_beyond_reach(self, trial: Trial, rows: list[Row]) -> None:
        workflow, notes = self.workflow, self.search.notes
        if trial.name == NOW and workflow.in_the_way:
            return
        seen = {row.node[0] for row in rows} | workflow.trained_sparse  # those have a warning
        if unseen := set(workflow.samplers).intersection(trial.tried) - seen:
            notes[say("search.unseen", node=workflow.labels(unseen))] = "warning"
        for row in rows:
            route = row.route
            is_lost = bool(route.lost or route.untouched or route.caller.override)
            is_lost = is_lost or (trial.name == EXACT and self._quality(row) == "8-bit")
            if is_lost and row.node[0] not in (*workflow.trained_sparse, *workflow.left_out):
                who = route.caller.override or route.decided_by
                notes[say("search.outranked", node=row.label, who=who)] = "warning"

    def _tried(self, attempt: Attempt, run: Run) -> set[str]:
        """Finds the nodes that the outputs came from. The other side of a switch is not one."""

        def sources(node_id: str) -> list[str]:
            unused, links = run.as_made(node_id).unused, self.workflow.graph.links(node_id).items()
            return [x for name, (x, _) in links if name not in unused or run.as_made(x).is_looped]

        return self.workflow.needed.intersection(reached(attempt.sources, sources))

    def _take_figures(self, attempt: Attempt, run: Run) -> None:
        trial, workflow, tried = attempt.trial, self.workflow, self._tried(attempt, run)
        timed, trial.tried = workflow.timed & tried, sorted(tried)
        rows = [row for row in run.including_cached().rows if row.node[0] in timed]
        trial.seconds, trial.is_rough = schedule.steady_time(run, timed)
        as_made = Run(nodes={each: run.as_made(each) for each in workflow.rerun & tried})
        trial.peak_vram, trial.peak_vram_bound = as_made.peak_vram(as_made.nodes)
        if Estimates(self.router, rows, None).times().attention is not None:
            trial.attention_seconds = min(schedule.attention_seconds(rows), trial.seconds)
        sampled = [row for row in rows if row.node[0] in workflow.samplers]
        trial.backends = _shares(sampled, lambda row: row.route.ran_on)
        trial.skipping = sorted({str(row.node[0]) for row in sampled if row.ran_sparse})
        qualities = ["sparse"] if trial.skipping else _shares(sampled, self._quality)
        order: tuple[Quality, ...] = ("sparse", "unknown", "8-bit", "exact")
        trial.quality = next((each for each in order if each in qualities), "unknown")
        outranked = {row.node[0] for row in sampled if row.route.lost or row.route.untouched}
        decided = {x.node[0] for x in sampled if not (x.route.lost or x.route.untouched)}
        obeying = decided - (outranked - workflow.trained_sparse)
        trial.governed = [x for x in workflow.samplers if x in obeying and workflow.socket_of(x)]
        trial.remark = say("search.never_sparse") if trial.is_sparse and not trial.skipping else ""
        self._note_what_is_beyond_reach(trial, [x for x in rows if x.node[0] in workflow.rerun])
        if trial.is_reference and not sampled:
            raise ValueError(say("search.exact_unseen"))

    def _take_measures(self, attempt: Attempt) -> None:
        reference = judging.reference(self.search.trials)
        for name, measures in attempt.measures.items() if reference else ():
            trial = self.search.trials[name]
            causes = [each for each in measures.values() if not isinstance(each, Measure)]
            if reference and trial.footage.keys() != reference.footage.keys():
                causes.append(say("search.other_length"))
            trial.remark = causes[0] if causes else trial.remark
            trial.measures = {} if causes else cast("dict[str, Measure]", measures)
            self.search.frames.forget(name, only_lossless=True)

    def _try(self, trial: Trial, is_fresh: bool) -> None:
        trials, workflow = self.search.trials, self.workflow
        if trial.name == EXACT:
            trial.is_reference = not any(x.is_reference and x is not trial for x in trials.values())
        elif trial.name == AGAIN and trials[NOW].is_reference:
            trial.widgets = None
        attempt, run = self._render(trial, is_fresh or trial.name == AGAIN)
        was_known = workflow.learn_trained_sparse(run)
        if trial.widgets and not was_known:  # the trial took that attention from them, and none may
            attempt, run = self._render(trial, False)
        self._take_figures(attempt, run)
        has_cache = any(node.state == "cached" for node in run.nodes.values())
        if attempt.trial.is_rough and has_cache and trial.name not in (NOW, EXACT, AGAIN):
            attempt, run = self._render(trial, True)
            self._take_figures(attempt, run)
        trial = trials[trial.name] = replace(attempt.trial, state="done")
        self._take_measures(attempt)
        if trial.name == NOW and self.search.is_automatic and not is_fresh:
            self._learn_from(trial, run)

    def _learn_from(self, now: Trial, run: Run) -> None:
        """Prunes and estimates the other trials, by the calls that the workflow makes."""
        trials, workflow = self.search.trials, self.workflow
        schedule.estimate(self.router, trials, workflow, run)
        schedule.prune(self.router, trials, workflow, run)
        rows = schedule.sampler_rows(run, workflow)
        is_exact = bool(rows) and all(self._quality(row) == "exact" for row in rows)
        if is_exact and not workflow.in_the_way:
            now.is_reference = True
            trials[EXACT].leave_out(say("search.already_exact"))

    def _try_or_say_why_not(self, name: str, is_fresh: bool = False) -> None:
        trials, search = self.search.trials, self.search
        trial, before = trials[name], replace(trials[name])
        if trial.is_sparse and self.workflow.trained_sparse.issuperset(self.workflow.samplers):
            return trial.leave_out(say("search.already_sparse"))
        trial.state, trial.is_oom = "running", False
        try:
            return self._try(trial, is_fresh)
        except Exception as error:  # the rest go on
            if not isinstance(error, ValueError):
                log.exception("Attention Router: the trial %s failed", name)
            cause = said_by(error) if isinstance(error, ValueError) else brief(error)
            trial.state, trial.remark = "left out" if search.is_cancelled else "failed", cause
        if before.state == "done":  # it was only being timed again
            trials[name] = before
        else:
            trial.is_reference = False
            search.frames.forget(name)

    def _note_what_was_skipped(self) -> None:
        skipped, notes = self._gate.skipped.items(), self.search.notes
        notes |= dict.fromkeys(self.workflow.warnings(), "warning")
        unforeseen = (each for x, each in skipped if x not in self.workflow.paid)
        if paid := [each.label for each in unforeseen if each.is_paid]:
            notes[say("search.paid_after", nodes=paid)] = "warning"
        if savers := [each.label for _, each in skipped if not each.is_paid]:
            notes[say("search.not_saved", nodes=savers)] = "info"

    def _next(self) -> str | None:
        if self.search.by_hand:
            return self.search.by_hand.pop(0)
        found = self.search.is_automatic and schedule.next_trial(self.search.trials)
        return found.name if found else None

    def run(self) -> None:
        """Renders trials until none is left that is wanted."""
        search, trials, may_retime = self.search, self.search.trials, True
        while not search.is_cancelled and (name := self._next()):
            self._try_or_say_why_not(name)
            now, latest = trials[NOW], trials[name]
            is_doubtful = now.is_rough and not latest.is_rough and judging.gains(latest, trials)
            if may_retime and is_doubtful:
                may_retime = False
                self._try_or_say_why_not(NOW, is_fresh=True)  # or the gain may be only loading
            search.save()
        self._note_what_was_skipped()
