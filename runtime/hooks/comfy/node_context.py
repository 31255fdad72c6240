"""Follows ComfyUI from node to node, so that each call knows its node and its selector."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

from ...calls import scope
from ...calls.scope import PROCESS, Scope, inside_node
from ...guards import guard
from ...routing import last_run, ledger
from ...system import settings
from ...system.findings import Finding, brief, note, withdraw
from ...system.host import HOST
from ..base import Hook
from .selection import Graph

MOST_SCOPES = 512  # a loop can expand into any number of nodes


def _output_types(class_type: str) -> list[str]:
    node_class = getattr(sys.modules.get("nodes"), "NODE_CLASS_MAPPINGS", {}).get(class_type)
    return [str(kind) for kind in getattr(node_class, "RETURN_TYPES", None) or ()]


def _reporting_faults(action: Callable[..., None], *arguments: Any) -> None:
    """Bookkeeping must never fail a user's node."""
    try:
        action(*arguments)
    except Exception as error:
        summary = f"The router lost track of a node, so its selector may not apply: {brief(error)}."
        note(Finding("node-tracking", "warning", summary, "Update Attention Router."))


class NodeContext(Hook):
    name = "ComfyUI's running node"
    needs = "comfy_execution.utils"

    def __init__(self, recheck_hooks: Callable[[], None]) -> None:
        self.recheck_hooks = recheck_hooks
        self.graph: Graph | None = None
        self.scopes: dict[str, Scope] = {}
        self.running = PROCESS

    def _locate(self) -> Scope:
        # Threads that a node starts do not inherit its context.
        return inside_node.get() or self.running

    def _begin_prompt(self, prompt_id: str, prompt: Any) -> Graph:
        self.scopes = {}
        withdraw("non-finite-inputs")
        settings.refresh()
        ledger.begin(prompt_id)
        return Graph(prompt, _output_types)

    def _enter(self, manager: Any) -> None:
        prompt, node_id = self.progress().dynprompt, str(manager.context.node_id)
        if self.graph is None or self.graph.prompt is not prompt:
            self.graph = self._begin_prompt(manager.context.prompt_id, prompt)
        self.recheck_hooks()
        if node_id not in self.scopes:
            if len(self.scopes) >= MOST_SCOPES:
                self.scopes.clear()
            choice = self.graph.choice_for(node_id)
            self.scopes[node_id] = Scope(node_id, self.graph.class_of(node_id), choice, choice)
        self.running = self.scopes[node_id]
        manager.attention_router_token = inside_node.set(self.running)

    def _leave(self, manager: Any, error: BaseException | None) -> None:
        left = inside_node.get()
        if left is not None and hasattr(manager, "attention_router_token"):
            inside_node.reset(manager.attention_router_token)
            self.running = inside_node.get() or PROCESS
            guard.after_node(left, error)
            last_run.save_soon()

    def install(self) -> None:
        self.progress = importlib.import_module("comfy_execution.progress").get_progress_state
        self.owner: Any = sys.modules[self.needs].CurrentNodeContext
        enter, leave = self.originals = self.owner.__enter__, self.owner.__exit__

        def entering(manager: Any) -> Any:
            _reporting_faults(self._enter, manager)
            return enter(manager)

        def leaving(manager: Any, kind: Any, error: Any, traceback: Any) -> Any:
            _reporting_faults(self._leave, manager, error)
            return leave(manager, kind, error, traceback)

        self.owner.__enter__, self.owner.__exit__ = entering, leaving
        scope.locate = self._locate
        HOST.prompt_id = lambda: self.progress().prompt_id or None

    def undo(self) -> None:
        self.owner.__enter__, self.owner.__exit__ = self.originals
        scope.locate, self.graph, self.running = scope.whole_process, None, PROCESS
