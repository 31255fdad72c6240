"""One run of a node, whose selector is looked up only if the node makes an attention call."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from time import perf_counter
from typing import Any

from ...kernels.bounded import Bounded
from ...kernels.segments import BadOffsets
from ...messages.message import Text, in_every_language, said_by, say
from ..calls.call_site import calling_role
from ..calls.choice import Choice, by_number
from ..calls.errors import UnsupportedAttention
from ..calls.scope import INSIDE_NODE, SamplingStep, Scope
from ..patches.patch import Hook, rebind, restore
from ..routing.ledger.run import Node, Status, Work, on_canvas
from ..routing.router import Router
from ..system.findings import Finding, brief
from ..system.host import Host, is_cancellation
from . import failures, memory, overrides, steps
from .graph import Deeds, Graph
from .memory import PeakVram
from .overrides import OVERRIDE
from .selectors import Selection, Selectors

WHOLE_RUN = (0.0, 1.0)


@lru_cache(maxsize=16)  # the router compares choices by identity
def _outside_window(choice: Choice) -> Choice:
    start, end = choice.window
    reason = say("exact.window", start=start, end=end)
    return replace(choice, exact_because=reason)


def _for_step(choice: Choice | None, step: SamplingStep | None) -> Choice | None:
    if choice is None or step is None or choice.window == WHOLE_RUN:
        return choice
    done = step.index / step.count + 1e-9
    return choice if choice.window[0] <= done < choice.window[1] else _outside_window(choice)


class _ChoiceNow:
    """Where one choice holds for the whole step, it becomes a plain attribute."""

    def __get__(self, scope: NodeScope | None, owner: type) -> Any:
        if scope is None:
            return None
        selection = scope.selection
        if selection.by_role:
            role = calling_role(scope.node_type)
            scope.latest_choice = selection.by_role.get(role, selection.main)
            return _for_step(scope.latest_choice, scope.step)
        scope.latest_choice = selection.main
        choice = vars(scope)["choice"] = _for_step(selection.main, scope.step)
        return choice


class NodeScope(Scope):
    choice: Any = _ChoiceNow()
    latest_choice: Choice | None = None  # that a call was made under
    has_cores_sparse = False  # on its model, where some calls never reach the router

    def __init__(
        self,
        place: int,
        select: Callable[[NodeScope], Selection],
        schedule: steps.Lists,
        peak: PeakVram,
        **node: Any,
    ) -> None:
        """`place` is the item of a list that the node runs on."""
        super().__init__(**node)
        self.place, self._select, self._schedule = place, select, schedule
        self.peak = peak
        self.move_to(None)

    @cached_property
    def selection(self) -> Selection:
        return self._select(self)

    def move_to(self, step: SamplingStep | None) -> None:
        super().move_to(step)
        vars(self).pop("choice", None)

    def read_peak_vram(self) -> None:
        self.peak.read()

    def step_of_call(self) -> SamplingStep | None:
        return self.step or steps.current(self._schedule, self.place)

    def share_denoised(self, step: Any) -> float | None:
        return None if step is None else step.denoised

    def windows_without_steps(self) -> list[Choice]:
        """Selectors whose step range came to nothing, though attention ran under them."""
        selection = vars(self).get("selection")
        if selection is None or self.has_steps:
            return []
        choices = selection.main, *selection.by_role.values()
        return [choice for choice in choices if choice and choice.window != WHOLE_RUN]


def node_class(class_type: str) -> Any:
    return getattr(sys.modules.get("nodes"), "NODE_CLASS_MAPPINGS", {}).get(class_type)


def output_types(class_type: str) -> list[str]:
    return [str(kind) for kind in getattr(node_class(class_type), "RETURN_TYPES", None) or ()]


def _pack_of(class_type: str) -> str | None:
    folder, _, name = str(getattr(node_class(class_type), "RELATIVE_PYTHON_MODULE", "")).partition(
        "."
    )
    return name if folder == "custom_nodes" else None


def _selection_findings(scope: NodeScope, selection: Selection) -> Iterator[Finding]:
    for doubt in selection.doubts:
        summary = say("node.selector_unclear", node=scope.label, doubt=doubt)
        fix = say("node.selector_unclear.fix")
        yield Finding(f"selector-unclear:{scope.node_id}", "warning", summary, fix)
    for loser, winner in selection.lost.items():
        summary = say(
            "node.selector_lost",
            node=scope.label,
            loser=loser.source,
            lost=loser.backend,
            winner=winner.source,
            won=winner.backend,
        )
        yield Finding(f"selector-lost:{by_number(loser.source)}:{scope.node_id}", "info", summary)


class NodeContext(Hook):
    name = say("hook.running_node")
    needs = "comfy_execution.utils"

    def __init__(self, router: Router, recheck_hooks: Callable[[], None]) -> None:
        super().__init__(router)
        self.recheck_hooks = recheck_hooks
        self.graph: Graph | None = None
        self._selectors: Selectors
        self.sees_endings = False  # or no run could be said to be running
        self._remembered: dict[str, Deeds] = {}
        self.unchecked: dict[Text, Any] = {}  # as in Scope, for the node that ran last
        self.schedules: dict[str, steps.Lists] = {}  # of this prompt's nodes

    def reporting_faults(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Bookkeeping must never fail a user's node."""
        try:
            return action(*arguments)
        except Exception as error:
            summary, fix = say("node.lost_track", error=brief(error)), say("node.lost_track.fix")
            self.router.findings.note(Finding("node-tracking", "warning", summary, fix))
            return None

    def follow_prompt(self, prompt_id: str) -> Graph:
        prompt = self.progress().dynprompt
        if self.graph is None or self.graph.prompt is not prompt:
            if self.graph is not None:
                self.reporting_faults(self._selectors.settle)
            self.graph = Graph(prompt, self._remembered)
            self._selectors = Selectors(self.graph, output_types)
            self.schedules.clear()
            self.router.begin_prompt(prompt_id)
            graph, run = self.graph, self.router.ledger.current
            run.status = "running" if self.sees_endings else None
            queued = prompt.get_original_prompt()
            run.nodes = {each: Node(graph.class_of(each), graph.title_of(each)) for each in queued}
        return self.graph

    def _select(self, scope: NodeScope) -> Selection:
        found = self.reporting_faults(self._selectors.of, scope.node_id, scope.place)
        selection: Selection = found or Selection()
        for finding in _selection_findings(scope, selection):
            self.router.ledger.note(finding)
        return selection

    def note_widgets(self, widgets: Mapping[str, Any]) -> None:
        """From a selector as it runs, since links may have brought its values."""
        scope = INSIDE_NODE.get()
        if self.graph is not None and isinstance(scope, NodeScope) and scope.node_id:
            seen = self.graph.new_deeds(scope.node_id).widgets
            seen += [widgets] * (scope.place + 1 - len(seen))  # a blocked item does not run

    def _enter(self, manager: Any) -> None:
        context = manager.context
        if context.prompt_id != self.progress().prompt_id:
            return  # the server is validating a prompt that has yet to run
        graph, node_id = self.follow_prompt(context.prompt_id), str(context.node_id)
        self.recheck_hooks()
        self.router.ledger.current.note_progress()
        kind, title = graph.class_of(node_id), graph.title_of(node_id)
        node = {"node_id": node_id, "node_type": kind, "title": title, "pack": _pack_of(kind)}
        schedule = self.schedules.get(node_id, {})
        place, peak = context.list_index or 0, PeakVram(self.router.hardware)
        self.router.running = NodeScope(place, self._select, schedule, peak, **node)
        manager.attention_router_since = perf_counter()
        manager.attention_router_token = INSIDE_NODE.set(self.router.running)

    def _leave(self, manager: Any, error: BaseException | None) -> None:
        left, router = INSIDE_NODE.get(), self.router
        token = vars(manager).pop("attention_router_token", None)
        if isinstance(left, NodeScope) and token is not None:
            left.shares.clear()  # sparse's kept orders, in a scope that plans still refer to
            left.read_peak_vram()
            router.ledger.current.note_peak_vram(left.node_id, left.peak.least, left.peak.most)
            took = perf_counter() - manager.attention_router_since
            router.ledger.current.note_seconds(left.node_id, took)
            INSIDE_NODE.reset(token)
            router.running = INSIDE_NODE.get() or router.outside_nodes
            router.health.after_node(left, error)
            router.ledger.current.note_progress()
            router.ledger.current.collect()
            router.last_run.save_soon()
            if isinstance(error, UnsupportedAttention) and (choice := left.latest_choice):
                router.ledger.current.stopped_by = choice.source
            self.unchecked.update(left.unchecked)
            for finding in self._findings_after(left, error):
                router.ledger.note(finding)

    def _findings_after(self, scope: NodeScope, error: BaseException | None) -> Iterator[Finding]:
        if error is not None:
            if self.graph is not None and not is_cancellation(error):
                found = failures.explain(scope, self.graph, error)
                if lack := failures.lack_of_memory(error, found):
                    found = memory.explain(self.router, scope, self.graph, lack, found.detail)
                yield found
            return
        try:
            self.router.offsets.read(wait=True)
        except BadOffsets as late:
            summary = say("node.bad_offsets", node=scope.label, error=said_by(late))
            fix = say("node.bad_offsets.fix")
            yield Finding(f"bad-offsets:{scope.node_id}", "error", summary, fix)
        for choice in scope.windows_without_steps():
            start, end = choice.window
            summary = say(
                "node.no_steps",
                node=scope.label,
                selector=choice.source,
                backend=choice.backend,
                start=start,
                end=end,
            )
            name = f"selector-range:{by_number(choice.source)}:{scope.node_id}"
            yield Finding(name, "warning", summary, say("node.no_steps.fix"))
        if scope.lacked_steps:
            summary, fix = say("kinds.no_steps", node=scope.label), say("kinds.no_steps.fix")
            yield Finding(f"sparse:no-steps:{scope.node_id}", "warning", summary, fix)
        if scope.has_cores_sparse:
            summary = say("kinds.cores_sparse", node=scope.label)
            fix = say("kinds.cores_sparse.fix")
            yield Finding(f"unseen:{scope.node_id}:core-sparse", "info", summary, fix)
            self.unchecked[say("kinds.cores_node")] = None
        elif scope.has_steps and not self.router.ledger.current.has_calls_in(scope.node_id):
            summary = say("node.unseen", node=scope.label)
            yield Finding(f"unseen:{scope.node_id}", "info", summary, say("node.unseen.fix"))
            self.unchecked[say("node.own_kernels")] = None

    def install(self) -> None:
        self.progress = importlib.import_module("comfy_execution.progress").get_progress_state
        self.owner: Any = sys.modules[self.needs].CurrentNodeContext
        enter, leave = self.originals = self.owner.__enter__, self.owner.__exit__
        is_in_force = self.until_undone()

        def entering(manager: Any) -> Any:
            if is_in_force():
                self.reporting_faults(self._enter, manager)
            return enter(manager)

        def leaving(manager: Any, kind: Any, error: Any, traceback: Any) -> Any:
            self.reporting_faults(self._leave, manager, error)
            return leave(manager, kind, error, traceback)

        self.owner.__enter__, self.owner.__exit__ = self.ours = entering, leaving
        self.router.host.prompt = lambda: self.progress().dynprompt.get_original_prompt()

    def undo(self) -> None:
        restore(self.owner, "__enter__", self.ours[0], self.originals[0])
        restore(self.owner, "__exit__", self.ours[1], self.originals[1])
        self.graph, self.router.running = None, self.router.outside_nodes
        self.router.host.prompt = Host().prompt


NAME = "get_output_data"
PARAMETERS = ("prompt_id", "unique_id", "obj", "input_data_all")
Lists = Mapping[str, Sequence[Any]]


def _overrides(lists: Any) -> Iterator[Any]:
    for values in lists:
        for value in values:
            if "Patcher" in type(value).__name__:
                options = getattr(value, "model_options", {}).get("transformer_options", {})
                yield from filter(None, [options.get(OVERRIDE)])


class NodeOutputs(Hook):
    name = say("hook.node_results")
    needs = "comfy_execution.utils"

    def __init__(self, router: Router, nodes: NodeContext) -> None:
        super().__init__(router)
        self._nodes = nodes

    def _before(self, prompt_id: str, node_id: str, inputs: Lists) -> tuple[Graph, int]:
        graph = self._nodes.follow_prompt(prompt_id)
        self.router.ledger.current.enter(node_id)
        graph.note_inputs(node_id, inputs)
        self._nodes.schedules[node_id] = steps.schedule_in(inputs)
        self._nodes.unchecked.clear()
        return graph, self.router.health.non_finite_inputs

    def _after(self, before: tuple[Graph, int], node_id: str, inputs: Lists, result: Any) -> None:
        (graph, non_finite_before), (outputs, _, has_expanded, is_pending) = before, result[:4]
        if has_expanded:
            graph.note_expansion(node_id, outputs)
        if has_expanded or is_pending or not outputs:
            return
        graph.note_outputs(node_id, inputs, outputs)
        inherited = list(_overrides(inputs.values()))
        for override in _overrides(outputs):
            if override not in inherited:
                with suppress(TypeError):  # it cannot be referred to weakly
                    self.router.host.override_nodes[override] = graph.label(node_id)
        was_given_nan = self.router.health.non_finite_inputs > non_finite_before
        attention = failures.Attention(was_given_nan, self._nodes.unchecked)
        failures.report(self.router.ledger, graph, node_id, inputs, outputs, attention)

    def install(self) -> None:
        self._module = sys.modules.get("execution")
        if self._module is None or not self._nodes.active:
            self.detail = say("hook.no_server")
            return
        original = self._original = getattr(self._module, NAME)
        if tuple(inspect.signature(original).parameters)[:4] not in (
            PARAMETERS,
            ("args", "kwargs"),
        ):
            raise TypeError(f"{NAME} has other parameters than {', '.join(PARAMETERS)}")
        safely, is_in_force = self._nodes.reporting_faults, self.until_undone()

        @functools.wraps(original)
        async def get_output_data(*args: Any, **kwargs: Any) -> Any:
            if not is_in_force() or len(args) < len(PARAMETERS):
                return await original(*args, **kwargs)
            prompt_id, node_id, _, inputs = args[:4]
            before = safely(self._before, prompt_id, node_id, inputs)
            result = await original(*args, **kwargs)
            if before and self.active:
                safely(self._after, before, node_id, inputs, result)
            return result

        self._ours = get_output_data
        setattr(self._module, NAME, get_output_data)

    def undo(self) -> None:
        if self._module is not None and getattr(self._module, NAME) is vars(self).get("_ours"):
            setattr(self._module, NAME, self._original)


MOST_REMEMBERED = 256
BYPASSED = 4  # a node's mode in a saved workflow
ENDINGS: dict[str, Status] = {
    "execution_success": "finished",
    "execution_interrupted": "stopped",
    "execution_error": "failed",
}


def _workflow(server: Any, prompt_id: str) -> Mapping[str, Any]:
    """The frontend sends it along. A program need not, and may send anything in its place."""
    running = getattr(getattr(server, "prompt_queue", None), "currently_running", {})
    found = next((item[3] for item in list(running.values()) if item[1] == prompt_id), None)
    for key in ("extra_pnginfo", "workflow"):
        found = found.get(key) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else {}


def _listed(holder: object, key: str) -> list[dict[str, Any]]:
    found = holder.get(key) if isinstance(holder, dict) else None
    return [each for each in found if isinstance(each, dict)] if isinstance(found, list) else []


def _bypassed(
    graph: Mapping[str, Any], subgraphs: Mapping[str, Any], path: str = ""
) -> Iterator[tuple[str, str]]:
    """Each one's id and type. The frontend leaves them out of the prompt."""
    for node in _listed(graph, "nodes"):
        node_id, kind = f"{path}{node.get('id')}", str(node.get("type"))
        if node.get("mode") == BYPASSED:
            yield node_id, kind
        elif kind in subgraphs:
            others = {name: each for name, each in subgraphs.items() if name != kind}
            yield from _bypassed(subgraphs[kind], others, f"{node_id}:")


class PromptEvents(Hook):
    name = say("hook.prompt_events")
    needs = "comfy_execution.utils"

    def __init__(self, router: Router, nodes: NodeContext) -> None:
        super().__init__(router)
        self._nodes = nodes
        self._work: Bounded[str, Work] = Bounded(MOST_REMEMBERED)  # by all that is upstream
        self._executor: Any = None

    def _start(self, server: Any, prompt_id: str, cached: list[str]) -> None:
        graph, workflow = self._nodes.follow_prompt(prompt_id), _workflow(server, prompt_id)
        run = self.router.ledger.current
        run.workflow_id = str(workflow["id"]) if workflow.get("id") else None
        definitions = _listed(workflow.get("definitions"), "subgraphs")
        bypassed = _bypassed(workflow, {str(each.get("id")): each for each in definitions})
        run.nodes = {name: Node(kind, state="bypassed") for name, kind in bypassed} | run.nodes
        for node_id in cached:
            run.nodes[node_id].state = "cached"
            if self._work and (work := self._work.get(graph.digest(node_id))):
                run.reuse(node_id, work)

    def _end(self, prompt_id: str, status: Status, node_id: str | None) -> None:
        graph, run = self._nodes.follow_prompt(prompt_id), self.router.ledger.current
        run.status = "stopped" if run.stopped_by and status == "failed" else status
        run.at = on_canvas(node_id) or run.at
        for each, node in run.nodes.items():
            if node.state == "ran" and any(work := run.work_of(each)):
                self._work[graph.digest(each)] = work

    def _note(self, server: Any, event: str, data: Mapping[str, Any]) -> None:
        if event == "execution_cached":  # the first that comes once the prompt can be read
            self._start(server, data["prompt_id"], data["nodes"])
        elif event in ENDINGS:
            self._end(data["prompt_id"], ENDINGS[event], data.get("node_id"))

    def install(self) -> None:
        if "execution" not in sys.modules or not self._nodes.active:
            self.detail = say("hook.no_server")
            return
        owner = sys.modules["execution"].PromptExecutor
        original = self._original = owner.add_message
        is_in_force = self.until_undone()

        def add_message(executor: Any, event: str, data: Any, *args: Any, **kwargs: Any) -> Any:
            if is_in_force():
                self._nodes.reporting_faults(self._note, executor.server, event, data)
            return original(executor, event, data, *args, **kwargs)

        self._executor, self._ours, owner.add_message = owner, add_message, add_message
        self._nodes.sees_endings = True

    def undo(self) -> None:
        self._nodes.sees_endings = False
        if self._executor is not None and self._executor.add_message is self._ours:
            self._executor.add_message = self._original


STEP = "calc_cond_batch"
LEVELS = 1000  # of noise, as in ComfyUI's own tables


@dataclass
class SamplerStep:
    timestep: Any
    sigmas: Any
    model: Any

    @property
    def count(self) -> int:
        return max(1, len(self.sigmas) - 1)

    @cached_property
    def index(self) -> int:
        """A sampler may also evaluate the model inside a step."""
        sigma = float(self.timestep.flatten()[0]) * (1 - 1e-4)
        return min(self.count - 1, sum(later >= sigma for later in self.sigmas.tolist()[1:]))

    def _share_at(self, sigma: float) -> float:
        """The inverse of the model's percent_to_sigma."""
        to_sigma = self.model.model_sampling.percent_to_sigma
        return bisect_left(range(LEVELS), -sigma, key=lambda n: -to_sigma(n / LEVELS)) / LEVELS

    @cached_property
    def denoised(self) -> float:
        """The share of the whole denoising that is done. A sampler's first and last noise place it
        in a chain, however the workflow split the steps, and whichever part is cached."""
        try:
            start, end = (self._share_at(float(self.sigmas[at])) for at in (0, -1))
        except (AttributeError, TypeError):  # a pack's model, with no such table
            start, end = 0.0, 1.0
        whole = round(self.count / (end - start)) if end > start else 0
        return (round(start * whole) + self.index) / whole if whole else start


class SamplingSteps(Hook):
    name = say("hook.sampling_steps")
    needs = "comfy.samplers"

    def __init__(self, router: Router, recheck_hooks: Callable[[], None]) -> None:
        super().__init__(router)
        self.recheck_hooks = recheck_hooks

    def install(self) -> None:
        original = self.original = getattr(sys.modules[self.needs], STEP)
        code = getattr(original, "__code__", None)
        if (
            code
            and code.co_argcount >= 5
            and code.co_varnames[3:5] != ("timestep", "model_options")
        ):
            raise TypeError(f"{STEP} has other parameters than timestep and model_options")
        is_in_force = self.until_undone()

        def calc_cond_batch(
            model: Any,
            conds: Any,
            x_in: Any,
            timestep: Any,
            model_options: Any,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            if not is_in_force():
                return original(model, conds, x_in, timestep, model_options, *args, **kwargs)
            self.recheck_hooks()  # some packs patch attention as sampling starts
            scope = self.router.scope
            options = model_options.get("transformer_options", {})
            sigmas, before = options.get("sample_sigmas"), scope.step
            if isinstance(scope, NodeScope) and overrides.runs_past_the_router(options):
                scope.has_cores_sparse = True
            scope.move_to(None if sigmas is None else SamplerStep(timestep, sigmas, model))
            try:
                return original(model, conds, x_in, timestep, model_options, *args, **kwargs)
            finally:
                scope.move_to(before)

        self.ours = calc_cond_batch
        rebind(STEP, original, self.ours)

    def undo(self) -> None:
        rebind(STEP, self.ours, self.original)


BACKEND_OF_FLAG = {
    "use_sage_attention": "sage",
    "use_flash_attention": "flash",
    "use_ck_attention": "kitchen",
    "use_pytorch_cross_attention": "sdpa",
    "use_split_cross_attention": "comfy",
    "use_quad_cross_attention": "comfy",
}
FILLED_IN = (
    "launch_flag",
    "launch_backend",
    "raise_if_cancelled",
    "show_progress",
    "is_recording",
    "unrecorded",
    "makes_room",
)


def _raise_if_cancelled() -> None:
    # Raising clears ComfyUI's flag, which only the running node may do.
    if INSIDE_NODE.get():
        sys.modules["comfy.model_management"].throw_exception_if_processing_interrupted()


def _has_dynamic_vram() -> bool:
    return bool(getattr(sys.modules.get("comfy.memory_management"), "aimdo_enabled", False))


class _MallocGraph(threading.local):
    """Newer ComfyUI's record of a model's allocations. Its pauses do not nest, so ours must."""

    paused = False

    def is_recording(self) -> bool:
        graphs = getattr(sys.modules.get("comfy.model_prefetch"), "MALLOC_GRAPHS", {})
        return not self.paused and getattr(
            graphs.get(threading.get_ident()), "_comfy_active", False
        )

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        pause = getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", None)
        if pause is None or self.paused:
            yield
            return
        self.paused = True
        try:
            with pause():
                yield
        finally:
            self.paused = False


class ComfyServices(Hook):
    name = say("hook.services")
    needs = "comfy.model_management"

    def _show_progress(self, text: Text) -> None:
        """Not as ComfyUI's own progress text, which has one language for every browser."""
        server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
        if server is not None and (node_id := self.router.scope.node_id):
            prompt_id = self.router.ledger.current.prompt_id
            wait = {"prompt_id": prompt_id, "node_id": node_id, "text": text}
            server.send_sync("attention_router.wait", in_every_language(wait))

    def install(self) -> None:
        host, graph = self.router.host, _MallocGraph()
        arguments = importlib.import_module("comfy.cli_args").args
        for flag, backend in BACKEND_OF_FLAG.items():
            if getattr(arguments, flag, False):
                host.launch_flag, host.launch_backend = f"--{flag.replace('_', '-')}", backend
        host.raise_if_cancelled, host.show_progress = _raise_if_cancelled, self._show_progress
        host.is_recording, host.unrecorded = graph.is_recording, graph.unrecorded
        host.makes_room = _has_dynamic_vram
        self.detail = host.launch_flag or say("hook.no_flag")

    def undo(self) -> None:
        for name in FILLED_IN:
            setattr(self.router.host, name, getattr(Host(), name))
