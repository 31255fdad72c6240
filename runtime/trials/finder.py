"""What the page's Find the fastest setting asks of the server. There is one search at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ...messages.message import Message, in_every_language, said_by, say
from ..comfy import host
from ..lifecycle import Hooks
from ..reporting import run_findings
from ..routing.autotune.timings import SMALLEST_TIMED_FLOPS
from ..routing.ledger.run import Run
from ..system.sync import Lock
from . import comfy_queue, gate, pruning, rewriting, views
from .frame_store import Clip
from .search import Search
from .trial import EXACT, Trial, every_trial
from .workflow import Learnt, Nodes, Workflow, but_for_seeds

Payload = dict[str, Any]


class _Preparation(NamedTuple):
    workflow: Workflow
    trials: dict[str, Trial]
    seconds: float | None  # of one trial, going by an earlier run


def _prompt_in(body: Mapping[str, Any]) -> Nodes:
    def is_node(node: object) -> bool:
        if not isinstance(node, dict) or not isinstance(node.get("inputs"), dict):
            return False
        return isinstance(node.get("class_type", ""), str)

    prompt = body.get("prompt")
    if not (isinstance(prompt, dict) and all(map(is_node, prompt.values()))):
        raise ValueError(say("search.no_prompt"))
    return comfy_queue.with_replacements(prompt)


def _learnt_from(runs: list[Run], nodes: Nodes) -> Learnt:
    learnt = Learnt(set(), set(), set())
    for run in runs:
        same = {
            x for x, node in run.nodes.items() if nodes.get(x, {}).get("class_type") == node.kind
        }
        for row in run.including_cached().rows:
            caller, patch = row.route.caller, run_findings.patch_of(row)
            is_open = not caller.exact_because
            if is_open and row.signature.flops >= SMALLEST_TIMED_FLOPS:
                learnt.attending.update(same & {row.node[0]})
            if isinstance(patch, Message):
                learnt.patching.update(same & {patch.values.get("node_id")})
    return learnt


class Finder:
    def __init__(self, hooks: Hooks) -> None:
        self._hooks, self._router = hooks, hooks.router
        self._search: Search | None = None
        self._lock = Lock()

    def _prepare(self, body: Mapping[str, Any]) -> _Preparation:
        if not self._hooks.nodes.active:
            raise ValueError(say("search.switched_off"))
        comfy_queue.check_fit()
        gate.check_fit()
        nodes = _prompt_in(body)
        runs = [run for run in self._router.ledger.remembered() if run.status == "finished"]
        as_run, endings = comfy_queue.validated(nodes)
        looped = {each for node in as_run.values() for each in node.get(host.LOOP_BODY, ())}
        workflow = Workflow(nodes, endings, _learnt_from(runs, nodes), looped)
        trials = every_trial()
        if not workflow.outputs:
            raise ValueError(say("search.nothing_to_try"))
        shape = but_for_seeds(as_run)
        alike = [
            run
            for run in runs
            if but_for_seeds(comfy_queue.earlier_prompt(run.prompt_id) or {}) == shape
            and all(run.nodes[each].state == "ran" for each in workflow.samplers)
        ]
        calls = seconds = None
        if alike:
            workflow.learnt.trained_sparse.update(pruning.trained_sparse_in(alike[0].rows()))
            seconds = sum(alike[0].nodes[each].seconds for each in workflow.rerun)
        if alike and not (workflow.patches or workflow.options):  # which may hide calls from us
            calls = pruning.seen_in(alike[0].rows(), workflow)
        if self._router.ledger.current.status != "running":
            self._router.apply_settings()
        pruning.prune_trials(self._router, trials.values(), workflow, calls)
        return _Preparation(workflow, trials, seconds)

    def plan(self, body: Mapping[str, Any]) -> Payload:
        """What would run. It queues nothing."""
        workflow, trials, seconds = self._prepare(body)
        in_the_way = {*workflow.patches, *(node for node, *_ in workflow.options)}
        said = [say("search.will_rerun", nodes=workflow.labels(workflow.samplers))]
        said.append(say("search.will_not"))
        if in_the_way:
            said.append(say("search.will_bypass", nodes=workflow.labels(in_the_way)))
        shown: Payload = in_every_language(
            {
                "trials": [views.listed(each) for each in trials.values()],
                "seconds": seconds,
                "about": said,
                "warnings": list(workflow.warnings()),
            }
        )
        return shown

    def start(self, body: Mapping[str, Any]) -> Payload:
        """`trials` names those to run, and by default all that can."""
        workflow, trials, _ = self._prepare(body)
        wanted, saved = body.get("trials", list(trials)), body.get("workflow")
        if not isinstance(wanted, list) or any(each not in list(trials) for each in wanted):
            raise ValueError(say("search.bad_trials", trials=list(trials)))
        for trial in trials.values():
            if trial.name not in (EXACT, *wanted) and trial.state == "waiting":
                trial.leave_out(say("search.unticked"))
        with self._lock:
            self.discard()
            search = Search(
                self._router, workflow, saved if isinstance(saved, dict) else {}, trials
            )
            self._search = search
            threading.Thread(target=search.run, name="attention trials", daemon=True).start()
        return self.state()

    def use(self, body: Mapping[str, Any]) -> Payload:
        """Gives the edits of Use this for the workflow as it is now, or raises ValueError."""
        search = self._search
        trial = search and search.id == body.get("id") and search.trials.get(str(body.get("trial")))
        if not (search and trial and trial.widgets and trial.governed):
            raise ValueError(say("search.no_such_trial"))
        try:
            endings = comfy_queue.validated(nodes := _prompt_in(body))[1]
        except ValueError as error:
            raise ValueError(say("search.not_used", cause=said_by(error))) from error
        workflow = Workflow(nodes, endings, search.workflow.learnt)
        edits: Payload = in_every_language(rewriting.edits_for(search.workflow, trial, workflow))
        return edits

    def cancel(self) -> Payload:
        if search := self._search:
            search.cancelled.set()
        return self.state()

    def discard(self) -> Payload:
        with self._lock:
            if search := self._search:
                if search.state == "running":
                    raise ValueError(say("search.is_running"))
                search.frames.remove()
            self._search = None
        return self.state()

    def state(self) -> Payload:
        search = self._search
        return {"search": search and in_every_language(views.of_search(search))}

    def capture(
        self,
        token: str,
        number: int,
        clip: Clip,
        device: torch.device,
        show_progress: Callable[[int, int], object],
    ) -> None:
        search = self._search
        attempt = search and search.attempt
        if number == gate.PROBE or not (search and attempt and attempt.prompt_id == token):
            raise ValueError(say("search.not_a_trial"))
        search.capture(number, clip, device, show_progress)
