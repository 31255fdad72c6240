"""Follows ComfyUI from node to node, so that each call knows its node and its selector."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from typing import Any

from ....kernels.segments import BadOffsets
from ....messages.message import Text, said_by, say
from ...calls.choice import by_number
from ...calls.errors import UnsupportedAttention
from ...calls.scope import INSIDE_NODE
from ...routing.ledger.run import Node
from ...routing.router import Router
from ...system.findings import Finding, brief
from ...system.host import Host, is_cancellation
from ..base import Hook, restore
from . import node_failures, out_of_memory, pack_steps
from .graph import Deeds, Graph
from .node_scope import NodeScope
from .peak_vram import PeakVram
from .selection import Selection, Selectors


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
        self.schedules: dict[str, pack_steps.Lists] = {}  # of this prompt's nodes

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
            router.safety.after_node(left, error)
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
                found = node_failures.explain(scope, self.graph, error)
                if lack := node_failures.lack_of_memory(error, found):
                    found = out_of_memory.explain(
                        self.router, scope, self.graph, lack, found.detail
                    )
                yield found
            return
        try:
            self.router.safety.offsets.read(wait=True)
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
