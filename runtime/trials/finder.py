"""Answers the routes of Find the fastest setting. Searches take their turn, one at a time."""

from __future__ import annotations

import math
import threading
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...messages.message import Message, Text, in_every_language, said_by, say
from ..comfy import host
from ..comfy.graph import is_link
from ..lifecycle import Hooks
from ..reporting import run_findings
from ..routing.autotune.timings import SMALLEST_TIMED_FLOPS
from ..routing.ledger.run import Run
from ..system.findings import brief, log, sentences
from ..system.sync import Lock
from . import comfy_queue, rewriting, schedule, views
from .runner import Runner
from .search import Results, Search, machine_of
from .trial import EXACT, NOW, Trial, every_trial
from .workflow import Learnt, Nodes, Workflow

Payload = dict[str, Any]
Body = Mapping[str, Any]
FIELDS = "prompt", "name", "leave_out", "trials", "keep_seeds", "workflow"
_OF_COMFYUI = "client_id", "extra_data"  # which a program may send as it does to /prompt


class UnknownSearch(ValueError, LookupError):
    """No search has that id."""


def _prompt_in(body: Body) -> Nodes:
    def is_node(node: object) -> bool:
        if not isinstance(node, dict) or not isinstance(node.get("inputs"), dict):
            return False
        links = filter(is_link, node["inputs"].values())
        are_sound = all(math.isfinite(slot) for _, slot in links)
        return are_sound and isinstance(node.get("class_type", ""), str)

    prompt = body.get("prompt")
    if not (isinstance(prompt, dict) and all(map(is_node, prompt.values()))):
        raise ValueError(say("search.no_prompt"))
    return comfy_queue.with_replacements(prompt)


def _field(body: Body, name: str, default: Any, expected: Message) -> Any:
    if not isinstance(value := body.get(name, default), type(default)):
        raise ValueError(say("search.bad_field", name=name, expected=expected))
    return value


def _names_in(body: Body, name: str, allowed: Collection[str], least: int = 0) -> list[str]:
    """Reads a list of some of the allowed names, and gives them in that order."""
    expected = say("search.some_of", allowed=list(allowed))
    given = _field(body, name, [], expected)
    if len(given) < least or any(each not in list(allowed) for each in given):
        raise ValueError(say("search.bad_field", name=name, expected=expected))
    return [each for each in allowed if each in given]


def _learnt_from(runs: list[Run], nodes: Nodes) -> Learnt:
    learnt = Learnt(set(), set(), set())
    kinds = {node_id: node.get("class_type") for node_id, node in nodes.items()}
    for run in runs:
        same = {node_id for node_id, node in run.nodes.items() if kinds.get(node_id) == node.kind}
        for row in run.including_cached().rows:
            if not row.route.caller.exact_because and row.signature.flops >= SMALLEST_TIMED_FLOPS:
                learnt.attending.update(same & {row.node[0]})
            if isinstance(patch := run_findings.patch_of(row), Message):
                learnt.patching.update(same & {patch.values.get("node_id")})
    return learnt


class Finder:
    """Plans, queues and keeps searches. A ValueError is a refusal, with its cause."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks, self._router, self._lock = hooks, hooks.router, Lock()
        self._models = hooks.nodes.models_file
        self._results = Results(self._router.home.folder / "searches")
        self._runner: Runner | None = None
        self._is_working = False

    def _prepare(self, body: Body) -> tuple[Search, bool]:
        """Gives a search before it starts, and whether ComfyUI is likely to have its result."""
        if not self._hooks.nodes.active:
            raise ValueError(say("search.switched_off"))
        comfy_queue.check_fit()
        if unknown := [name[:60] for name in body if name not in (*FIELDS, *_OF_COMFYUI)]:
            raise ValueError(say("search.unknown_field", names=unknown[:5], fields=FIELDS))
        nodes, saved = _prompt_in(body), _field(body, "workflow", {}, say("search.an_object"))
        runs = [run for run in self._router.ledger.remembered() if run.status == "finished"]
        as_run, endings, broken = comfy_queue.validated(nodes)
        looped = [each for node in as_run.values() for each in node.get(host.LOOP_BODY, ())]
        given = nodes, endings, _learnt_from(runs, nodes), looped, saved.get("last_node_id")
        workflow = Workflow(*given)
        if left_out := _names_in(body, "leave_out", workflow.stages):
            workflow = Workflow(*given, left_out)
        workflow.require_searchable(broken)
        notes: dict[Text, str] = {say("search.broken", cause=broken): "warning"} if broken else {}

        def outline(prompt: Nodes) -> Nodes:
            return rewriting.outline(prompt, workflow.rerun, rewriting.FREE_INPUTS)

        earlier = [(run, comfy_queue.earlier_prompt(run.prompt_id)) for run in runs]
        present = outline(as_run)
        alike = [(run, prompt) for run, prompt in earlier if outline(prompt) == present]
        edits = (rewriting.seed_edits(as_run, prompt, workflow.rerun) for _, prompt in alike)
        keeps_seeds = _field(body, "keep_seeds", False, say("setting.switch"))
        seeds = next((x for x in edits if x is not None and not (x and keeps_seeds)), None)
        for each in seeds or ():
            nodes[each["id"]]["inputs"][each["widget"]] = each["value"]
            notes[say("search.earlier_seeds")] = "info"
        if self._router.ledger.current.status != "running":
            self._router.apply_settings()
        trials, run = every_trial(), alike[0][0] if alike else None
        workflow.note_choices(self._models.read())
        if run:
            workflow.learn_trained_sparse(run)
            schedule.estimate(self._router, trials, workflow, run)
        schedule.prune(self._router, trials, workflow, run)
        notes |= dict.fromkeys(workflow.warnings(), "warning")
        outputs: list[Text] = [workflow.graph.label(each.node) for each in workflow.outputs]
        name = _field(body, "name", "", say("search.a_text"))[:200]
        made_on = machine_of(self._router), asdict(self._router.settings_file.peek())
        search = Search(Path(), workflow, trials, name, *made_on, saved, outputs, notes)
        return search, seeds is not None and run is self._router.ledger.current

    def plan(self, body: Body) -> Payload:
        """Says what a search would do. It queues nothing."""
        search, has_result = self._prepare(body)
        workflow, trials, notes = search.workflow, search.trials, search.notes
        coming = [x for x in schedule.expected(trials) if not (x.name == NOW and has_result)]
        times = [each.estimate for each in coming if each.estimate]
        said: list[Text] = [say("search.will_rerun", nodes=workflow.labels(workflow.samplers))]
        if workflow.in_the_way:
            said.append(say("search.will_bypass", nodes=workflow.labels(workflow.in_the_way)))
        said += [text for text, severity in notes.items() if severity == "info"]
        stages = zip(workflow.stages, workflow.labels(workflow.stages), strict=True)
        plan = {
            "trials": [views.listed(each) for each in trials.values()],
            "expected": [each.name for each in coming],
            "has_result": has_result,
            "seconds": sum(times) or None,
            "stages": [{"id": node_id, "label": label} for node_id, label in stages],
            "about": [*said, say("search.will_not")],
            "warnings": [text for text, severity in notes.items() if severity == "warning"],
        }
        return in_every_language(plan)

    def start(self, body: Body) -> Payload:
        """Queues a search. With `trials`, it renders just those and Exact."""
        search, _ = self._prepare(body)
        search.is_automatic = "trials" not in body
        wanted = [] if search.is_automatic else [EXACT, *_names_in(body, "trials", search.trials)]
        with self._lock:
            search.folder = self._results.new_folder()
            self._results.searches.append(search)
            self._queue(search, [each for each in search.trials if each in wanted])
        return {"id": search.id}

    def add_trials(self, body: Body) -> Payload:
        """Renders more trials of a search, which may have ended."""
        search = self._search(body)
        names = _names_in(body, "trials", search.trials, least=1)
        if cause := search.out_of_date(self._router):
            raise ValueError(cause)
        comfy_queue.check_fit()
        with self._lock:
            self._queue(search, names)
        return {"id": search.id}

    def _queue(self, search: Search, names: list[str]) -> None:
        for trial in (search.trials[name] for name in names):
            if trial.state not in ("running", "done") and trial.name not in search.by_hand:
                trial.state, trial.remark = "waiting", ""
                search.by_hand.append(trial.name)
        if search.is_over:
            search.state, search.is_cancelled = "queued", False
        search.save()
        if not self._is_working:
            self._is_working = True
            threading.Thread(target=self._work, name="attention trials", daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                search = next((each for each in self._results.searches if not each.is_over), None)
                if search is None:
                    self._runner, self._is_working = None, False
                    return
                search.state, self._runner = "running", Runner(self._router, search)
            try:
                self._runner.run()
            except Exception as error:  # the next search goes on
                log.exception("Attention Router: a search failed")
                search.notes[brief(error)] = "warning"
                search.end("failed", say("search.not_reached"))
            with self._lock:
                self._end(search)

    def _end(self, search: Search) -> None:
        states = {each.state for each in search.trials.values()}
        if search.is_cancelled:
            search.end("cancelled", say("search.cancelled"))
        elif not (search.by_hand or search.is_over):
            has_failed = "failed" in states and "done" not in states
            reason = say("search.not_needed") if search.is_automatic else say("search.unticked")
            search.end("failed" if has_failed else "finished", reason)
        search.save()
        self._results.trim()
        host.send("attention_router.trials", {})

    def _search(self, body: Body) -> Search:
        """Finds the search that has the body's `id`, by default the latest."""
        found = [each for each in self._results.searches if body.get("id") in (None, each.id)]
        if not found:
            raise UnknownSearch(say("search.unknown"))
        return found[-1]

    def listed(self) -> list[Payload]:
        """Lists the searches, the latest first."""
        return [views.summary(each) for each in reversed(self._results.searches)]

    def read(self, body: Body) -> Payload:
        """Describes one search for a program."""
        search = self._search(body)
        return views.with_prompts(views.of_search(search, self._router, self._runner), search)

    def state(self, body: Body) -> Payload:
        """Describes one search for the page, and lists them all."""
        searches = self._results.searches
        found = [each for each in searches if each.id == body.get("id")] or searches
        shown = views.of_search(found[-1], self._router, self._runner) if found else None
        return {"search": in_every_language(shown), "searches": self.listed()}

    def file(self, body: Body) -> Path:
        """Returns the path of a frame or a sound. The route admits only such names."""
        return self._search(body).frames.shown.joinpath(body["trial"], body["output"], body["file"])

    def _as_it_stands(self, search: Search, body: Body) -> Workflow:
        endings = comfy_queue.validated(nodes := _prompt_in(body))[1]
        workflow = Workflow(nodes, endings, search.workflow.learnt)
        workflow.note_choices(self._models.read())
        return workflow

    def check(self, body: Body) -> Payload:
        """Says whether a result holds for the open workflow, and which row that has in use."""
        search = self._search(body)
        try:
            workflow = self._as_it_stands(search, body)
            rewriting.require_unchanged(search.workflow, workflow, search.workflow.nodes)
        except ValueError as error:
            return {"changed": in_every_language(said_by(error)), "in_use": None}
        in_use = rewriting.in_use(search.workflow, search.trials, workflow)
        return {"changed": None, "in_use": in_use}

    def _trial(self, body: Body) -> tuple[Search, Trial]:
        search = self._search(body)
        trial = search.trials.get(str(body.get("trial")))
        if not (trial and (trial.name == NOW or trial.can_be_used)):
            raise ValueError(say("search.no_such_trial"))
        return search, trial

    def use(self, body: Body) -> Payload:
        """Gives the edits of Use this, for the workflow as it stands now."""
        search, trial = self._trial(body)
        try:
            workflow = self._as_it_stands(search, body)
            if trial.widgets is None:
                edits = rewriting.edits_back(search.workflow, workflow)
            else:
                edits = rewriting.edits_for(search.workflow, trial, workflow)
        except ValueError as error:
            raise ValueError(say("search.not_used", cause=said_by(error))) from error
        return in_every_language(edits)

    def remember(self, body: Body) -> Payload:
        """Stores a trial's setting for the files of its models."""
        search, trial = self._trial(body)
        if trial.widgets is None:
            raise ValueError(say("search.no_such_trial"))
        workflow = self._as_it_stands(search, body) if "prompt" in body else search.workflow
        self._models.save(entries := rewriting.entries_for(search.workflow, trial))
        said = [say("search.remembered", trial=trial.title, models=list(entries))]
        if outranking := workflow.outranking(entries):
            said.append(say("search.remembered_outranked", nodes=workflow.labels(outranking)))
        if is_exact := self._router.settings_file.peek().precision == "exact":
            said.append(say("search.remembered_exact"))
        tone = "warning" if outranking or is_exact else "ok"
        return in_every_language({"tone": tone, "done": sentences(*said)})

    def cancel(self, body: Body) -> Payload:
        """Stops a search, and keeps the trials that have finished."""
        with self._lock:
            for search in [self._search(body)] if "id" in body else self._results.searches:
                search.is_cancelled = True
                if search.state == "queued":
                    self._end(search)
        return {"id": body.get("id")}

    def discard(self, body: Body) -> Payload:
        """Removes a search that has ended, with its files."""
        with self._lock:
            if "id" in body or self._results.searches:
                if not (search := self._search(body)).is_over:
                    raise ValueError(say("search.is_running"))
                self._results.remove(search.folder)
        return {}

    def runner_of(self, token: str, number: int) -> Runner:
        """Returns the runner that waits for a capture's output, or raises ValueError."""
        attempt = (runner := self._runner) and runner.attempt
        if number == comfy_queue.PROBE or not (runner and attempt and attempt.prompt_id == token):
            raise ValueError(say("search.not_a_trial"))
        return runner
