"""Follows a prompt from start to end: its workflow, its cached nodes and how it ended."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ....kernels.bounded import Bounded
from ....messages.message import say
from ...routing.ledger.run import Node, Status, Work, on_canvas
from ...routing.router import Router
from ..base import Hook
from .node_context import NodeContext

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
