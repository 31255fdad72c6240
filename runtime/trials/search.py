"""Runs the trials of one workflow, each as a prompt of its own, and takes their figures."""

from __future__ import annotations

import itertools
import math
import threading
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter, sleep
from typing import Any, Literal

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
from ..system.findings import brief, log
from . import comfy_queue, judging, metrics, pruning, rewriting, stalls
from .frame_store import Clip, FrameStore
from .gate import Gate
from .trial import AGAIN, EXACT, NOW, Measure, Quality, Trial
from .workflow import Workflow

LOOK_EVERY = 0.025  # seconds
# One-time work is taken off a trial's time. That is too rough beyond this share of it, or in a
# run shorter than this, and the trial is then run again.
MOST_STALLED, SHORT_RUN = 0.2, 10.0
NOTABLE = 0.05  # of a run's arithmetic


class _Cancelled(Exception):
    pass


class _Failed(Exception):
    pass


class _OutOfMemory(_Failed):
    pass


class _Impossible(_Failed):
    """No other trial could run either."""


@dataclass
class Attempt:
    """One prompt of a trial."""

    trial: Trial
    is_repeat: bool
    prompt_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    run: Run | None = None  # once a capture has been reached
    waits: defaultdict[stalls.Cause, float] = field(default_factory=lambda: defaultdict(float))
    measures: dict[int, Measure] = field(default_factory=dict)
    sources: set[str] = field(default_factory=set)  # of the pictures and sounds that came
    non_finite: dict[Text, None] = field(default_factory=dict)
    incomparable: Text = ""
    unwritten: Text = ""


def _shares(rows: list[Row], key: Callable[[Row], Any]) -> list[Any]:
    """Those that did a notable part of the arithmetic, the largest first."""
    work: Counter[Any] = Counter()
    for row in rows:
        work[key(row)] += row.count * row.signature.flops
    return [name for name, done in work.most_common() if done >= NOTABLE * work.total()]


class Search:
    def __init__(
        self, router: Router, workflow: Workflow, saved: dict[str, Any], trials: dict[str, Trial]
    ) -> None:
        self.router, self.workflow, self.saved, self.trials = router, workflow, saved, trials
        self.id = uuid.uuid4().hex
        self.state: Literal["running", "finished", "cancelled"] = "running"
        self.attempt: Attempt | None = None
        self.notes: dict[Text, None] = {}  # of what the trials could not reach
        folder = f"attention-router-{self.id}"
        self.frames = FrameStore(comfy_queue.temp_folder(), folder, len(workflow.outputs))
        self.gate = Gate(workflow.samplers)
        self.cancelled = threading.Event()
        self._usual_loading = math.inf  # until the second exact run shows it

    def capture(
        self, number: int, clip: Clip, device: torch.device, show: Callable[[int, int], object]
    ) -> None:
        """In the prompt's thread, in place of one of the workflow's output nodes."""
        attempt = self.attempt
        assert attempt is not None
        attempt.run, counter = self.router.ledger.current, itertools.count()
        attempt.run.collect(wait=True)

        def tick() -> None:
            show(next(counter), 2 * len(clip.frames))

        if not (clip.frames or clip.sound):
            return
        output = self.workflow.outputs[number]
        links = (clip.frames and output.picture), (clip.sound and output.sound)
        attempt.sources |= {link[0] for link in links if link}
        label = self.workflow.graph.label(output.node)
        attempt.non_finite |= dict.fromkeys(metrics.non_finite(clip.frames, clip.sound, label))
        try:
            self.frames.show(attempt.trial.name, number, clip, tick)
            if attempt.trial.name == EXACT:
                attempt.measures[number] = self.frames.keep_reference(number, clip, tick)
            else:
                attempt.measures[number] = self.frames.measure(number, clip, device, tick)
        except ValueError as error:
            attempt.incomparable = said_by(error)
        except OSError as error:
            attempt.unwritten = say("search.unwritten", cause=storage.cause(error))

    def _wait_for(self, attempt: Attempt) -> comfy_queue.Ending:
        before = perf_counter()
        while (ending := comfy_queue.take_ending(attempt.prompt_id)) is None:
            if self.cancelled.is_set():
                comfy_queue.cancel(attempt.prompt_id)
            sleep(LOOK_EVERY)
            run, now = self.router.ledger.current, perf_counter()
            is_timed = run.prompt_id == attempt.prompt_id and run.at in self.workflow.rerun
            if is_timed:
                attempt.waits[stalls.cause()] += now - before
            before = now
        return ending

    def _run_gated(self, attempt: Attempt) -> comfy_queue.Ending:
        """The gate is removed only once the prompt is known to be off the queue."""
        token = attempt.prompt_id
        nodes, captures = rewriting.prompt_for(self.workflow, attempt.trial, token, self.gate)
        self.gate.install(token)
        try:
            comfy_queue.put(token, nodes, captures, self.saved)
        except Exception:
            self.gate.remove()
            raise
        ending = self._wait_for(attempt)
        self.gate.remove()
        return ending

    def _why_nothing_came(self) -> _Failed:
        blocking = [each for each in self.gate.skipped.values() if each.blocks]
        if paid := [each.label for each in blocking if each.is_paid]:
            return _Impossible(say("search.needs_paid", nodes=paid))
        if blocking:
            return _Impossible(say("search.needs_saver", nodes=[each.label for each in blocking]))
        return _Failed(say("search.no_picture"))

    def _render(self, trial: Trial, is_repeat: bool = False) -> tuple[Attempt, Run]:
        attempt, marked = Attempt(trial, is_repeat), len(self.gate.to_mark)
        self.attempt = attempt
        event, data = self._run_gated(attempt)
        if event in ("removed", host.STOPPED):
            raise _Cancelled
        if not self.gate.was_passed:
            raise _Impossible(say("search.no_gate"))
        if len(self.gate.to_mark) > marked:
            return self._render(trial, is_repeat)
        if event == host.FAILED and self.gate.has_stopped:
            raise self._why_nothing_came()
        if event == host.FAILED:
            node = self.workflow.graph.label(data["node_id"])
            if data["node_id"] not in self.workflow.nodes:
                node = say("search.measuring")
            words = f"{data['exception_type']}: {data['exception_message']}".strip()
            if "OutOfMemory" in words or is_out_of_memory(RuntimeError(words)):
                raise _OutOfMemory(say("search.out_of_memory", node=node))
            raise _Failed(say("search.failed", node=node, error=words.splitlines()[0][:300]))
        if attempt.unwritten:
            raise _Failed(attempt.unwritten)
        if not (attempt.run and attempt.sources):
            raise self._why_nothing_came()
        return attempt, attempt.run

    def _stalled(self, attempt: Attempt) -> float:
        """Bypassing a patch before a LoRA, or another's prompt in between, loads a model anew."""
        extra = attempt.waits["loading"] - self._usual_loading
        return attempt.waits["once"] + (extra if extra > 4 * LOOK_EVERY else 0.0)

    def _seconds(self, attempt: Attempt, run: Run) -> float:
        return max(
            0.0, sum(run.nodes[x].seconds for x in self.workflow.rerun) - self._stalled(attempt)
        )

    def _was_disturbed(self, attempt: Attempt, run: Run) -> bool:
        seconds, states = self._seconds(attempt, run), {x: n.state for x, n in run.nodes.items()}
        if self._stalled(attempt) > (MOST_STALLED * seconds if seconds > SHORT_RUN else 0):
            return True
        # Dynamic VRAM reads a new model during its first step. With no cache, that is each time.
        loaders = filter(self.workflow.loads_a_model, self.workflow.needed - self.workflow.rerun)
        return "cached" in states.values() and any(states[each] == "ran" for each in loaders)

    def _quality(self, row: Row) -> Quality:
        route, kernel = row.route, self.router.kernels.get(row.route.backend)
        if route.sparse:
            return "sparse"
        if kernel:
            return "8-bit" if kernel.lossy else "exact"
        is_unknown = route.function and route.function.runs in ("other", "sparse")
        return "unknown" if is_unknown else "exact"

    def _note_what_is_beyond_reach(self, trial: Trial, run: Run) -> None:
        trained = self.workflow.trained_sparse  # which have a warning of their own
        for node_id in self.workflow.rerun - trained:
            work = run.work_of(node_id)
            if node_id in self.workflow.samplers and node_id in trial.tried and not work.rows:
                self.notes[say("search.unseen", node=run.label_of(node_id))] = None
            for row in work.rows:
                is_lost = row.route.lost or row.route.untouched
                if is_lost or (trial.name == EXACT and self._quality(row) == "8-bit"):
                    who = row.route.caller.override or row.route.decided_by
                    self.notes[say("search.outranked", node=row.label, who=who)] = None

    def _obeying(self, rows: list[Row]) -> set[str]:
        """Finds the samplers whose calls the trial's selector decided."""
        decided, outranked = set[str](), set[str]()
        for row in rows:
            node_id = str(row.node[0])
            (outranked if row.route.lost or row.route.untouched else decided).add(node_id)
        return decided - (outranked - self.workflow.trained_sparse)

    def _take_figures(self, attempt: Attempt, run: Run) -> None:
        trial, rerun = attempt.trial, self.workflow.rerun
        rows = [row for row in run.rows() if row.node[0] in rerun]
        trial.seconds = self._seconds(attempt, run)
        trial.peak_vram, trial.peak_vram_bound = run.peak_vram(rerun)
        if Estimates(self.router, rows, None).times().attention is not None:
            # A row's first call may have waited for a compiler.
            meters = [row.meter for row in rows]
            steady = ((x.usual_seconds() or 0) * x.calls or x.seconds() or 0 for x in meters)
            trial.attention_seconds = min(sum(steady), trial.seconds)
        sampled = [row for row in rows if row.node[0] in self.workflow.samplers]
        trial.backends = _shares(sampled, lambda row: row.route.backend)
        qualities = _shares(sampled, self._quality)
        if any(row.ran_sparse for row in rows):
            qualities.append("sparse")
        order: tuple[Quality, ...] = ("sparse", "unknown", "8-bit", "exact")
        trial.quality = next((each for each in order if each in qualities), "unknown")
        idle = {each for each in rerun if run.nodes[each].state not in ("ran", "cached")}
        sources = self.workflow.graph.sources
        # The side that a switch did not take was not tried. What was passed over is on the way.
        passed = self.workflow.needed - idle.difference(self.workflow.patches, self.gate.skipped)
        trial.tried = passed & {
            *reached(attempt.sources, lambda x: sources(x) if x in passed else ())
        }
        trial.governed = set(filter(self.workflow.socket_of, self._obeying(sampled) & trial.tried))
        trial.remark = attempt.incomparable
        if trial.name != EXACT and attempt.measures.keys() != self.trials[EXACT].measures.keys():
            trial.remark = trial.remark or say("search.other_length")
        trial.measures = {} if trial.remark else attempt.measures
        if attempt.non_finite:
            trial.non_finite = say("system.sentences", parts=list(attempt.non_finite))
        if trial.widgets and trial.widgets["backend"] == "sparse" and trial.quality != "sparse":
            trial.remark = trial.remark or say("search.never_sparse")
        if trial.name != NOW:
            self._note_what_is_beyond_reach(trial, run)

    def _try(self, trial: Trial) -> None:
        attempt, run = self._render(trial)
        known = self.workflow.learnt.trained_sparse
        if trained := pruning.trained_sparse_in(run.rows()) & {*self.workflow.samplers} - known:
            known |= trained  # the trial took that attention from them, and none may
            attempt, run = self._render(trial)
        if trial.name not in (EXACT, AGAIN) and self._was_disturbed(attempt, run):
            if self.cancelled.is_set():
                raise _Cancelled
            attempt, run = self._render(trial, is_repeat=True)
        self._take_figures(attempt, run)
        exact = self.trials[EXACT]
        if trial is exact:
            exact.remark = say("search.cold")
            calls = pruning.seen_in(run.rows(), self.workflow)
            pruning.prune_trials(self.router, self.trials.values(), self.workflow, calls)
        elif trial.name == AGAIN:
            self._usual_loading = attempt.waits["loading"]
            exact.seconds, exact.attention_seconds = trial.seconds, trial.attention_seconds
            exact.remark = ""
            if trial.peak_vram_bound == "exact":
                exact.peak_vram, exact.peak_vram_bound = trial.peak_vram, "exact"
            if judging.is_identical(trial):
                self.frames.forget(AGAIN)

    def _try_or_say_why_not(self, trial: Trial) -> None:
        trial.state = "running"
        try:
            self._try(trial)
        except _Cancelled:
            self.cancelled.set()
            trial.leave_out(say("search.cancelled"))
        except Exception as error:  # the rest go on
            if not isinstance(error, _Failed | ValueError):
                log.exception("Attention Router: the trial %s failed", trial.name)
            is_said = isinstance(error, _Failed | ValueError)
            trial.state, trial.remark = "failed", said_by(error) if is_said else brief(error)
            trial.is_oom = isinstance(error, _OutOfMemory)
            for other in self.trials.values() if isinstance(error, _Impossible) else ():
                if other.state == "waiting":
                    other.leave_out(say("search.impossible"))
        else:
            trial.state = "done"
            return
        self.frames.forget(trial.name)
        if trial.name == EXACT and self.trials[AGAIN].state == "waiting":
            is_stopped = self.cancelled.is_set()
            self.trials[AGAIN].leave_out(trial.remark if is_stopped else say("search.no_reference"))

    def run(self) -> None:
        try:
            for trial in self.trials.values():
                if trial.state == "waiting" and self.cancelled.is_set():
                    trial.leave_out(say("search.cancelled"))
                elif trial.state == "waiting":
                    self._try_or_say_why_not(trial)
            self.frames.forget_references()
        finally:
            self.attempt = None
            self.state = "cancelled" if self.cancelled.is_set() else "finished"
