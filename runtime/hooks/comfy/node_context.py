"""Follows ComfyUI from node to node, so that each call knows its node and its selector."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

from ...calls.scope import INSIDE_NODE, Scope
from ...routing.router import Router
from ...system.findings import Finding, brief
from ...system.host import Host
from ..base import Hook
from .selection import Graph

MOST_SCOPES = 512  # a loop can expand into any number of nodes


def _output_types(class_type: str) -> list[str]:
    node_class = getattr(sys.modules.get("nodes"), "NODE_CLASS_MAPPINGS", {}).get(class_type)
    return [str(kind) for kind in getattr(node_class, "RETURN_TYPES", None) or ()]


class NodeContext(Hook):
    name = "ComfyUI's running node"
    needs = "comfy_execution.utils"

    def __init__(self, router: Router, recheck_hooks: Callable[[], None]) -> None:
        super().__init__(router)
        self.recheck_hooks = recheck_hooks
        self.graph: Graph | None = None
        self.scopes: dict[str, Scope] = {}
        # Values that reached a selector by link. A cached selector does not run to tell again.
        self.linked_values: dict[str, dict[str, Any]] = {}

    def _reporting_faults(self, action: Callable[..., None], *arguments: Any) -> None:
        """Bookkeeping must never fail a user's node."""
        try:
            action(*arguments)
        except Exception as error:
            summary = (
                f"The router lost track of a node, so its selector may not apply: {brief(error)}."
            )
            fix = "Update Attention Router."
            self.router.findings.note(Finding("node-tracking", "warning", summary, fix))

    def _enter(self, manager: Any) -> None:
        prompt, node_id = self.progress().dynprompt, str(manager.context.node_id)
        if self.graph is None or self.graph.prompt is not prompt:
            self.scopes, self.graph = {}, Graph(prompt, _output_types, self.linked_values)
            self.router.begin_prompt(manager.context.prompt_id)
        self.recheck_hooks()
        if node_id not in self.scopes:
            if len(self.scopes) >= MOST_SCOPES:
                self.scopes.clear()
            choice = self.graph.choice_for(node_id)
            self.scopes[node_id] = Scope(node_id, self.graph.class_of(node_id), choice, choice)
        self.router.running = self.scopes[node_id]
        manager.attention_router_token = INSIDE_NODE.set(self.router.running)

    def _leave(self, manager: Any, error: BaseException | None) -> None:
        left, router = INSIDE_NODE.get(), self.router
        if left is not None and hasattr(manager, "attention_router_token"):
            INSIDE_NODE.reset(manager.attention_router_token)
            router.running = INSIDE_NODE.get() or router.outside_nodes
            router.safety.after_node(left, error)
            router.last_run.save_soon()

    def install(self) -> None:
        self.progress = importlib.import_module("comfy_execution.progress").get_progress_state
        self.owner: Any = sys.modules[self.needs].CurrentNodeContext
        enter, leave = self.originals = self.owner.__enter__, self.owner.__exit__

        def entering(manager: Any) -> Any:
            self._reporting_faults(self._enter, manager)
            return enter(manager)

        def leaving(manager: Any, kind: Any, error: Any, traceback: Any) -> Any:
            self._reporting_faults(self._leave, manager, error)
            return leave(manager, kind, error, traceback)

        self.owner.__enter__, self.owner.__exit__ = entering, leaving
        self.router.host.prompt_id = lambda: self.progress().prompt_id or None

    def undo(self) -> None:
        self.owner.__enter__, self.owner.__exit__ = self.originals
        self.graph, self.router.running = None, self.router.outside_nodes
        self.router.host.prompt_id = Host().prompt_id
