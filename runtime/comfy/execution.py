"""Follows ComfyUI through each prompt, node and step, so that a call knows its selector."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from time import perf_counter
from typing import Any

import torch

from ...kernels.bounded import Bounded
from ...kernels.segments import BadOffsets
from ...messages.message import Text, in_every_language, said_by, say
from ..calls.call_site import calling_role
from ..calls.choice import Choice
from ..calls.errors import UnsupportedAttention
from ..calls.scope import INSIDE_NODE, SamplingStep, Scope
from ..patches.libraries import KITCHENS_SPARSE
from ..patches.patch import After, Arguments, Hook, Watcher, note_misfit
from ..routing.ledger.run import Node, Run, Status, Work
from ..routing.router import Router
from ..system.findings import Finding, Severity
from ..system.host import is_cancellation
from . import attention_nodes, failures, host, memory, steps
from .attention_nodes import AttentionNode
from .graph import Graph, NodeRecord, output_types, pack_of
from .host import Misfit, Name
from .overrides import is_cores_sparse
from .remembered import MARK, ModelsFile, Remembered
from .selectors import SAMPLED, Selection, Selectors

WHOLE_RUN = (0.0, 1.0)
MOST_REMEMBERED = 256
BYPASSED = 4  # a node's mode in a saved workflow
ENDINGS: dict[str, Status] = {
    host.FINISHED: "finished",
    host.STOPPED: "stopped",
    host.FAILED: "failed",
}


@lru_cache(maxsize=16)  # the router compares choices by identity
def _outside_window(choice: Choice) -> Choice:
    start, end = choice.window
    reason = say("exact.window", start=start, end=end)
    return replace(choice, exact_because=reason)


def _for_step(choice: Choice, step: SamplingStep | None) -> Choice:
    if step is None or choice.window == WHOLE_RUN:
        return choice
    done = step.index / step.count + 1e-9
    return choice if choice.window[0] <= done < choice.window[1] else _outside_window(choice)


class NodeScope(Scope):
    """One run of a node. Its `node_id` is that of the node on the canvas."""

    latest_choice: Choice | None = None  # that a call was made under

    def __init__(self, execution: Execution, graph: Graph, run_id: str, place: int) -> None:
        """`run_id` may be that of an expansion's node. `place` is its item of a list."""
        shown, kind = graph.display_id(run_id), graph.class_of(run_id)
        super().__init__(shown, kind, graph.title_of(shown), pack_of(kind))
        self.run_id, self.place, self._execution = run_id, place, execution
        self.outer, self.since = INSIDE_NODE.get(), perf_counter()
        self.step_times: list[float] = []  # when each evaluation of the model began
        self.last_step: SamplingStep | None = None
        self.peak = memory.PeakVram(execution.router.hardware)
        self._schedule = execution.schedules.get(run_id, {})

    @cached_property
    def selection(self) -> Selection:
        """Its selectors, which are looked up only if it makes an attention call."""
        return self._execution.selection_for(self)

    @property
    def choice(self) -> Choice | None:
        """The selector's choice for the call that is being made."""
        selection = self.selection
        choice = selection.main
        if selection.by_role:
            choice = selection.by_role.get(calling_role(self.node_type), choice)
        self.latest_choice = choice
        return choice and _for_step(choice, self.step)

    @choice.setter
    def choice(self, _: Choice | None) -> None:
        """Ignores Scope's default: only the wires decide."""

    def read_peak_vram(self) -> None:
        """Takes a reading for the node's peak."""
        self.peak.read()

    def step_of_call(self) -> SamplingStep | None:
        """Returns the step of ComfyUI's sampler, or else of a pack's own."""
        return self.step or steps.pack_step(self._schedule, self.place)

    def share_denoised(self, step: Any) -> float | None:
        """Returns how much of a whole chain of samplers is done."""
        return None if step is None else step.denoised

    def add_times_to(self, node: Node, is_whole: bool) -> None:
        """Adds this run's times to the node's record, as it ends."""
        times = [self.since, *self.step_times, perf_counter()]
        node.seconds += times[-1] - self.since
        node.planning += self.planning
        if self.step_times and not node.steps:
            node.before_steps, *node.steps = (end - start for start, end in pairwise(times))
        if is_whole and self.last_step:
            node.denoised = self.share_denoised(self.last_step)
        self.last_step = None  # it holds the model

    def windows_without_steps(self) -> list[Choice]:
        """Returns the selectors whose range of steps came to nothing, though attention ran."""
        selection = vars(self).get("selection")
        if selection is None or self.has_steps:
            return []
        choices = selection.main, *selection.by_role.values()
        return [choice for choice in choices if choice and choice.window != WHOLE_RUN]


def _selection_findings(scope: NodeScope, selection: Selection) -> Iterator[Finding]:
    name, node = scope.node_id, scope.label
    for doubt in selection.doubts:
        yield Finding.of(
            "node.selector_unclear", "warning", "selector-unclear", name, node=node, doubt=doubt
        )
    for loser, winner in selection.lost.items():
        summary = say(
            "node.selector_lost",
            node=node,
            loser=loser.source,
            lost=loser.backend,
            winner=winner.source,
            won=winner.backend,
        )
        yield Finding("selector-lost", "info", summary, subject=(loser.source, name))


def _listed(holder: object, key: str) -> list[dict[str, Any]]:
    found = holder.get(key) if isinstance(holder, dict) else None
    return [each for each in found if isinstance(each, dict)] if isinstance(found, list) else []


def _bypassed(
    graph: Mapping[str, Any], subgraphs: Mapping[str, Any], path: str = ""
) -> Iterator[tuple[str, str]]:
    """Yields each bypassed node's id and type. The frontend leaves them out of the prompt."""
    for node in _listed(graph, "nodes"):
        node_id, kind = f"{path}{node.get('id')}", str(node.get("type"))
        if node.get("mode") == BYPASSED:
            yield node_id, kind
        elif kind in subgraphs:
            others = {name: each for name, each in subgraphs.items() if name != kind}
            yield from _bypassed(subgraphs[kind], others, f"{node_id}:")


def _gives_a_model(graph: Graph, node_id: str) -> bool:
    return any(map(SAMPLED.fullmatch, output_types(graph.class_of(node_id))))


def _loads_a_model(graph: Graph, node_id: str) -> bool:
    is_given_one = any(_gives_a_model(graph, each) for each in graph.sources(node_id))
    return _gives_a_model(graph, node_id) and not is_given_one


def _is_unknown_joint_model(run: Run, scope: Scope) -> bool:
    """Says whether sparse marked nothing, in a model that has no cross-attention to read text."""
    rows = [row for row in run.rows() if row.node[0] == scope.node_id]
    layers = [each for each in run.sparse_layers.values() if each.node_id == scope.node_id]
    if not any(row.ran_sparse for row in rows) or any(each.protected for each in layers):
        return False
    return not any(row.signature.kv_len < row.signature.q_len for row in rows)


class Watching(Hook):
    """A hook that only keeps books on some of ComfyUI's functions."""

    is_comfyuis = True

    def __init__(self, router: Router, watchers: Mapping[Name, Watcher], *needs: Text) -> None:
        super().__init__(router)
        self.name, self._watchers = next(iter(watchers)).feature, watchers
        self.needs = self.name, *needs

    def install(self) -> None:
        for name, watcher in self._watchers.items():
            if name.needs_server and not (name.find() or host.has_server()):
                self.detail = say("hook.no_server")
                return
            lasts = name is host.LEAVE_NODE  # a node may undo the hooks, and must still be left
            self.patches.watch(name.owner(), name.attribute, watcher, name.reads.split(), lasts)


class Execution(Watching):
    """Knows the prompt and the node that are running. Its `companions` see more of them."""

    def __init__(self, router: Router, recheck_hooks: Callable[[], None]) -> None:
        super().__init__(router, {host.ENTER_NODE: self._on_enter, host.LEAVE_NODE: self._on_leave})
        self._events = Watching(
            router, {host.RUN_PROMPT: self._on_prompt, host.ADD_MESSAGE: self._on_event}, self.name
        )
        self._results = Watching(router, {host.RUN_NODE: self._on_node}, self.name)
        self.companions = (
            Watching(router, {host.SAMPLE_STEP: self._on_step}),
            self._results,
            self._events,
        )
        self._recheck_hooks = recheck_hooks
        self.graph: Graph | None = None
        self.schedules: dict[str, steps.Lists] = {}  # of this prompt's nodes
        self._selectors: Selectors
        self._records: dict[str, NodeRecord] = {}
        self._work: Bounded[str, Work] = Bounded(MOST_REMEMBERED)  # by all that is upstream
        self._ran: Bounded[str, Node] = Bounded(16 * MOST_REMEMBERED)  # likewise
        self.models_file, self._remembered = ModelsFile(router.home), Remembered()
        self._entered: dict[int, NodeScope] = {}  # by ComfyUI's context manager
        self._unchecked: dict[Text, Any] = {}  # as in Scope, for the node that ran last
        self.attention_nodes: list[AttentionNode] = []  # on the model that this node runs
        self._workflow: Mapping[str, Any] = {}
        self._latest_node = ""
        self._was_called: set[Name | str] = set()

    def install(self) -> None:
        super().install()
        self.patches.add("", self._forget)
        if host.has_server():
            crashes = self.router.health.crashes
            crashes.recall_deaths()
            crashes.breadcrumb.open()
            self.patches.add("", crashes.breadcrumb.close)

    def _forget(self) -> None:
        self.graph, self.router.running = None, self.router.outside_nodes

    def _follow(self, prompt_id: str) -> Graph:
        """Returns the running prompt's graph, and begins its run in the ledger if it is new."""
        _, prompt = host.running_prompt()
        if self.graph is None or self.graph.prompt is not prompt:
            if self.graph is not None:
                self.patches.safely(self._selectors.settle)
            graph = self.graph = Graph(prompt, self._records)
            self._selectors = Selectors(graph, output_types)
            self.schedules.clear()
            self.router.begin_prompt(prompt_id)
            run = self.router.ledger.current
            run.status = "running" if self._events.patches.listed() else None
            run.nodes = {x: Node(graph.class_of(x), graph.title_of(x)) for x in graph.in_order()}
        return self.graph

    def selection_for(self, scope: NodeScope) -> Selection:
        """Finds the selectors that govern a node, and reports those that cannot."""
        found = self.patches.safely(self._selectors.of, scope.run_id, scope.place)
        selection: Selection = found or Selection()
        selection.main = self._remembered.choice_for(selection)
        for finding in _selection_findings(scope, selection):
            self.router.ledger.note(finding)
        return selection

    def note_widgets(self, widgets: Mapping[str, Any]) -> None:
        """Records a selector's values as it runs, since links may have brought them."""
        scope = INSIDE_NODE.get()
        if self.graph is not None and isinstance(scope, NodeScope):
            seen = self.graph.new_record(scope.run_id).widgets
            seen += [widgets] * (scope.place + 1 - len(seen))  # a blocked item does not run

    # A prompt

    def _on_prompt(self, given: Arguments) -> After:
        # The frontend sends its workflow along. A program may send anything in its place.
        found = given.get("extra_data")
        for key in (host.PNG_INFO, "workflow"):
            found = found.get(key) if isinstance(found, dict) else None
        self._workflow = found if isinstance(found, dict) else {}
        self._was_called.discard(host.CACHED_EVENT)
        self._remembered = self.models_file.read()
        self._remembered.mark(given["prompt"], self.router.settings_file.peek().precision)
        return self._report_what_never_came

    def _report_what_never_came(self, *_: object) -> None:
        """Notices a function that ComfyUI no longer calls, or an event that it no longer sends."""
        if not self.active:
            return
        run = self.router.ledger.current
        expected: list[tuple[Text, Name | str]] = [(host.EVENTS, host.CACHED_EVENT)]
        if run.status == "running":
            run.status = None
            expected.append((host.EVENTS, " / ".join(ENDINGS)))
        elif run.status == "finished" and any(x.state == "ran" for x in run.nodes.values()):
            expected += [(each.feature, each) for each in (host.ENTER_NODE, host.RUN_NODE)]
        for feature, name in expected:
            if name not in self._was_called:
                error = Misfit(say("hook.name_missing", name=str(name)))
                note_misfit(self.router.findings, feature, error)

    def _on_event(self, given: Arguments) -> None:
        event, data = given["event"], given["data"]
        if event == host.CACHED_EVENT:  # the first that comes once the prompt can be read
            self._was_called.add(event)
            self._begin(data["prompt_id"], data["nodes"])
        elif event in ENDINGS:
            self._end(data["prompt_id"], ENDINGS[event], data.get("node_id"))

    def _begin(self, prompt_id: str, cached: list[str]) -> None:
        graph, workflow = self._follow(prompt_id), self._workflow
        run = self.router.ledger.current
        run.workflow_id = str(workflow["id"]) if workflow.get("id") else None
        definitions = _listed(workflow.get("definitions"), "subgraphs")
        bypassed = _bypassed(workflow, {str(each.get("id")): each for each in definitions})
        run.nodes = {name: Node(kind, state="bypassed") for name, kind in bypassed} | run.nodes
        for node_id in graph.queued() if self._ran else ():
            earlier = self._ran.get(graph.digest(node_id))
            if earlier and earlier.settings == self.router.settings:
                run.nodes[node_id].earlier = earlier
        for node_id in cached:
            run.nodes[node_id].state = "cached"
            if self._work and (work := self._work.get(graph.digest(node_id))):
                run.reuse(node_id, work)

    def _end(self, prompt_id: str, status: Status, node_id: str | None) -> None:
        graph, run = self._follow(prompt_id), self.router.ledger.current
        run.status = "stopped" if run.stopped_by and status == "failed" else status
        # ComfyUI lays a failure inside a loop on the loop's first node.
        if node_id and not (run.at and graph.real_id(self._latest_node) == node_id):
            run.at = graph.display_id(node_id)
        ran = {each: node for each, node in run.nodes.items() if node.state == "ran"}
        is_cold = any(_loads_a_model(graph, each) for each in ran)
        for each, node in ran.items():
            node.earlier, node.settings, node.is_cold = None, self.router.settings, is_cold
            node.unused = graph.fresh.get(each, NodeRecord()).skipped
            self._ran[graph.digest(each)] = node
            if any(work := run.work_of(each)):
                self._work[graph.digest(each)] = work

    # A node, with all the items of its lists

    def _start_node(self, graph: Graph, node_id: str) -> None:
        self._latest_node, self.attention_nodes = node_id, []
        run, shown = self.router.ledger.current, graph.display_id(node_id)
        run.enter(shown)
        if shown in run.nodes and shown != graph.real_id(node_id):
            run.nodes[shown].is_looped = True

    def _on_node(self, given: Arguments) -> After:
        self._was_called.add(host.RUN_NODE)
        graph, node_id, inputs = (
            self._follow(given["prompt_id"]),
            given["unique_id"],
            given["input_data_all"],
        )
        self._start_node(graph, node_id)
        inputs.pop(MARK, None)  # some nodes take every input that they are given
        graph.note_inputs(node_id, inputs)
        self.schedules[node_id] = steps.schedule_in(inputs)
        self._unchecked.clear()
        if not _gives_a_model(graph, node_id):
            owners = self.router.host.override_nodes
            self.attention_nodes = attention_nodes.on_models(owners, inputs.values())
        return partial(
            self._after_node, graph, node_id, inputs, self.router.health.non_finite_inputs
        )

    def _after_node(
        self,
        graph: Graph,
        node_id: str,
        inputs: steps.Lists,
        nans_before: int,
        result: Any,
        error: object,
    ) -> None:
        if error is not None or not self.active:
            return
        outputs, has_expanded, is_pending = host.node_result(result)
        if has_expanded:
            graph.note_expansion(node_id, outputs)
        if has_expanded or is_pending or not outputs:
            return
        graph.note_outputs(node_id, inputs, outputs)
        owners = self.router.host.override_nodes
        attention_nodes.note_patches(owners, graph.label(node_id), inputs.values(), outputs)
        was_given_nan = self.router.health.non_finite_inputs > nans_before
        attention = failures.Attention(was_given_nan, self._unchecked, self.attention_nodes)
        failures.report_nan(self.router.ledger, graph, node_id, inputs, outputs, attention)

    # One run of a node's function

    def _on_enter(self, given: Arguments) -> After:
        manager = id(next(iter(given.values())))
        return lambda _, error: None if error else self._enter(manager)

    def _enter(self, manager: int) -> None:
        prompt_id, node_id, place = host.running_node()
        if prompt_id != host.running_prompt()[0]:
            return  # the server is validating a prompt that has yet to run
        self._was_called.add(host.ENTER_NODE)
        graph = self._follow(prompt_id)
        if host.CACHED_EVENT in self._was_called and host.RUN_NODE not in self._was_called:
            self._start_node(graph, node_id)  # in place of a hook that is off, or passed by
        self._recheck_hooks()
        self.router.ledger.current.note_progress()
        scope = self._entered[manager] = NodeScope(self, graph, node_id, place)
        self.router.running = scope
        INSIDE_NODE.set(scope)
        ways_round = {each.label: each.way_round for each in self.attention_nodes}
        self.router.health.crashes.enter_node(graph.label(node_id), ways_round)

    def _on_leave(self, given: Arguments) -> None:
        manager, *others = given.values()
        if (left := self._entered.pop(id(manager), None)) is None:
            return
        router, run = self.router, self.router.ledger.current
        self.patches.safely(left.read_peak_vram)
        INSIDE_NODE.set(left.outer)  # now, so that no error below leaves its selector in force
        router.running = left.outer or router.outside_nodes
        router.health.crashes.enter_node(None, {})
        error = next((each for each in others if isinstance(each, BaseException)), None)
        run.note_peak_vram(left.node_id, left.peak.least, left.peak.most)
        if node := run.nodes.get(left.node_id or ""):
            left.add_times_to(node, is_whole=error is None)
        router.health.after_node(left, error)
        run.note_progress()
        run.collect()
        router.last_run.save_soon()
        if isinstance(error, UnsupportedAttention) and (choice := left.latest_choice):
            run.stopped_by = choice.source
        self._unchecked.update(left.unchecked)
        if error is None:
            router.health.crashes.forget_death(left.label)
            for finding in self._findings_after(left):
                router.ledger.note(finding)
        elif self.graph is not None and not is_cancellation(error):
            router.ledger.note(
                failures.explain(router, left, self.graph, error, self.attention_nodes)
            )

    def _findings_after(self, scope: NodeScope) -> Iterator[Finding]:
        name, node, run = scope.node_id, scope.label, self.router.ledger.current
        try:
            self.router.offsets.read(wait=True)
        except BadOffsets as late:
            why = said_by(late)
            yield Finding.of("node.bad_offsets", "error", "bad-offsets", name, node=node, error=why)
        for choice in scope.windows_without_steps():
            (start, end), by, backend = choice.window, choice.source, choice.backend
            summary = say(
                "node.no_steps", node=node, selector=by, backend=backend, start=start, end=end
            )
            fix = say("node.no_steps.fix")
            yield Finding("selector-range", "warning", summary, fix, subject=(by, name))
        if scope.lacked_steps:
            level: Severity = (
                "warning" if scope.choice and scope.choice.sparse.dense_percent else "info"
            )
            yield Finding.of("kinds.no_steps", level, "sparse", "no-steps", name, node=node)
        if _is_unknown_joint_model(run, scope):
            subject = "unknown-model", name
            yield Finding.of("kinds.unknown_model", "warning", "sparse", *subject, node=node)
        rows = [row for row in run.rows() if row.node[0] == name]
        patches = self.attention_nodes if rows or scope.has_steps else []
        for each in patches:
            done = each.what_it_did(node, rows)
            yield Finding("attention-node", "info", done, subject=(name, each.label))
        if any(x.has_own_code and any(map(is_cores_sparse, x.functions)) for x in patches):
            if KITCHENS_SPARSE not in scope.unchecked:  # whose own finding says that it ran
                about = name, "core-sparse"
                yield Finding.of("kinds.cores_sparse", "info", "unseen", *about, node=node)
        elif scope.has_steps and not rows:
            yield Finding.of("node.unseen", "info", "unseen", name, node=node)
            self._unchecked[say("node.own_kernels")] = None

    # A step of a sampler

    def _on_step(self, given: Arguments) -> After:
        self._recheck_hooks()  # some packs patch attention as sampling starts
        scope, options = self.router.scope, given[host.MODEL_OPTIONS].get(host.OPTIONS, {})
        before, step = scope.step, None
        if (sigmas := options.get(host.SIGMAS)) is not None:
            # They are read during an attention call, where nothing may go wrong.
            timestep, sigmas = torch.as_tensor(given["timestep"]), torch.as_tensor(sigmas)
            step = steps.SamplerStep(timestep, sigmas.flatten(), given.get("model"))
        scope.move_to(step)
        if isinstance(scope, NodeScope):
            scope.step_times.append(perf_counter())
            scope.last_step = step

        def after(*_: object) -> None:
            scope.move_to(before)
            scope.read_peak_vram()  # the malloc graph may be gone by the node's end

        return after


class Services(Hook):
    """Tells the router ComfyUI's launch flag, and lends it Cancel, progress and memory."""

    name, is_comfyuis = host.SERVICES, True

    def install(self) -> None:
        graph = memory.MallocGraph(self.patches.safely)
        services: dict[str, Any] = {
            "raise_if_cancelled": partial(self.patches.safely, _raise_if_cancelled),
            "show_progress": partial(self.patches.safely, self._show_progress),
            "is_recording": graph.is_recording,
            "unrecorded": graph.paused,
            "makes_room": lambda: bool(host.DYNAMIC_VRAM.find()),
        }
        for flag, backend in host.BACKEND_OF_FLAG.items():
            if flag.find():
                services["launch_flag"] = f"--{flag.attribute.replace('_', '-')}"
                services["launch_backend"] = backend
        for name, service in services.items():
            self.patches.replace(self.router.host, name, service)
        self.detail = self.router.host.launch_flag or say("hook.no_flag")

    def _show_progress(self, text: Text) -> None:
        """Sends the page our own event, since ComfyUI's has one language for every browser."""
        if node_id := self.router.scope.node_id:
            prompt_id = self.router.ledger.current.prompt_id
            wait = {"prompt_id": prompt_id, "node_id": node_id, "text": text}
            host.send("attention_router.wait", in_every_language(wait))


def _raise_if_cancelled() -> None:
    # Raising clears ComfyUI's flag, which only the running node may do.
    if INSIDE_NODE.get() and (check := host.RAISE_IF_CANCELLED.find()):
        check()
