"""Follows ComfyUI from node to node, so that each call knows its node and its selector."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ....kernels.segments import BadOffsets
from ...calls.scope import INSIDE_NODE
from ...routing.router import Router
from ...system.findings import Finding, brief
from ...system.host import Host, is_cancellation
from ...system.names import SELECTOR_ID
from ..base import Hook
from . import node_failures
from .graph import Deeds, Graph
from .node_scope import NodeScope
from .selection import Selection, Selectors


def _node_class(class_type: str) -> Any:
    return getattr(sys.modules.get("nodes"), "NODE_CLASS_MAPPINGS", {}).get(class_type)


def _output_types(class_type: str) -> list[str]:
    return [str(kind) for kind in getattr(_node_class(class_type), "RETURN_TYPES", None) or ()]


def _pack_of(class_type: str) -> str | None:
    folder, _, name = str(getattr(_node_class(class_type), "RELATIVE_PYTHON_MODULE", "")).partition(
        "."
    )
    return name if folder == "custom_nodes" else None


def _selection_findings(scope: NodeScope, selection: Selection) -> Iterator[Finding]:
    for doubt in selection.doubts:
        summary = f"A selector before {scope.label} was not applied, as {doubt}."
        fix = "Put the selector directly before that node, and run the workflow again."
        yield Finding(f"selector-unclear:{scope.node_id}", "warning", summary, fix)
    for loser, winner in selection.lost.items():
        summary = (
            f"In {scope.label}, {loser.source} ({loser.backend}) lost to "
            f"{winner.source} ({winner.backend}), which is nearer."
        )
        yield Finding(f"selector-lost:{loser.source}:{scope.node_id}", "info", summary)


class NodeContext(Hook):
    name = "ComfyUI's running node"
    needs = "comfy_execution.utils"

    def __init__(self, router: Router, recheck_hooks: Callable[[], None]) -> None:
        super().__init__(router)
        self.recheck_hooks = recheck_hooks
        self.graph: Graph | None = None
        self._selectors: Selectors
        self._remembered: dict[str, Deeds] = {}
        self.unchecked: dict[str, Any] = {}  # as in Scope, for the node that ran last

    def reporting_faults(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Bookkeeping must never fail a user's node."""
        try:
            return action(*arguments)
        except Exception as error:
            summary = (
                f"The router lost track of a node, so its selector may not apply: {brief(error)}."
            )
            fix = "Update Attention Router."
            self.router.findings.note(Finding("node-tracking", "warning", summary, fix))
            return None

    def follow_prompt(self, prompt_id: str) -> Graph:
        prompt = self.progress().dynprompt
        if self.graph is None or self.graph.prompt is not prompt:
            if self.graph is not None:
                self.reporting_faults(self._selectors.settle)
            self.graph = Graph(prompt, self._remembered)
            self._selectors = Selectors(self.graph, _output_types)
            self.router.begin_prompt(prompt_id)
            kinds = ((node_id, self.graph.class_of(node_id)) for node_id in prompt.all_node_ids())
            self.router.ledger.current.selectors = tuple(n for n, k in kinds if k == SELECTOR_ID)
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
        self.router.running = NodeScope(context.list_index or 0, self._select, **node)
        manager.attention_router_token = INSIDE_NODE.set(self.router.running)

    def _leave(self, manager: Any, error: BaseException | None) -> None:
        left, router = INSIDE_NODE.get(), self.router
        if isinstance(left, NodeScope) and hasattr(manager, "attention_router_token"):
            INSIDE_NODE.reset(manager.attention_router_token)
            router.running = INSIDE_NODE.get() or router.outside_nodes
            router.safety.after_node(left, error)
            router.ledger.current.note_progress()
            router.ledger.current.collect()
            router.last_run.save_soon()
            self.unchecked.update(left.unchecked)
            for finding in self._findings_after(left, error):
                router.ledger.note(finding)

    def _findings_after(self, scope: NodeScope, error: BaseException | None) -> Iterator[Finding]:
        if error is not None:
            if self.graph is not None and not is_cancellation(error):
                yield node_failures.explain(scope, self.graph, error)
            return
        try:
            self.router.safety.offsets.read(wait=True)
        except BadOffsets as late:
            summary = f"{scope.label} made a variable-length call with bad offsets. {late}."
            yield Finding(
                f"bad-offsets:{scope.node_id}", "error", summary, "Report it to its pack."
            )
        for choice in scope.windows_without_steps():
            summary = (
                f"{scope.label} does not use ComfyUI's sampling steps, so {choice.source} ran "
                f"{choice.backend} throughout, and not from {choice.window[0]:g} to "
                f"{choice.window[1]:g} of the run."
            )
            fix = "Set start_percent to 0 and end_percent to 1, or split the run between two nodes."
            yield Finding(
                f"selector-range:{choice.source}:{scope.node_id}", "warning", summary, fix
            )
        if scope.has_steps and not self.router.ledger.current.has_calls_in(scope.node_id):
            summary = f"{scope.label} sampled a model whose attention never reached the router."
            fix = "That model runs kernels of its own, where no guard or selector applies."
            yield Finding(f"unseen:{scope.node_id}", "info", summary, fix)
            self.unchecked["the model's own kernels"] = None

    def install(self) -> None:
        self.progress = importlib.import_module("comfy_execution.progress").get_progress_state
        self.owner: Any = sys.modules[self.needs].CurrentNodeContext
        enter, leave = self.originals = self.owner.__enter__, self.owner.__exit__

        def entering(manager: Any) -> Any:
            self.reporting_faults(self._enter, manager)
            return enter(manager)

        def leaving(manager: Any, kind: Any, error: Any, traceback: Any) -> Any:
            self.reporting_faults(self._leave, manager, error)
            return leave(manager, kind, error, traceback)

        self.owner.__enter__, self.owner.__exit__ = entering, leaving
        self.router.host.prompt_id = lambda: self.progress().prompt_id or None
        self.router.host.prompt = lambda: self.progress().dynprompt.get_original_prompt()

    def undo(self) -> None:
        self.owner.__enter__, self.owner.__exit__ = self.originals
        self.graph, self.router.running = None, self.router.outside_nodes
        self.router.host.prompt_id, self.router.host.prompt = Host().prompt_id, Host().prompt
