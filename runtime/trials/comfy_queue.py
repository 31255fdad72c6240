"""ComfyUI's queue, as the trials use it. They take their turn like any other prompt."""

from __future__ import annotations

import asyncio
import copy
import json
import sys
import uuid
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from ...messages.message import say
from ..system.findings import brief
from .workflow import Nodes

# No browser has this id, so none draws a trial's previews or errors on the user's nodes.
CLIENT = "attention-router-trials"
_OF_QUEUE = "mutex", "queue", "currently_running", "history", "delete_queue_item"


class Ending(NamedTuple):
    event: str  # as ComfyUI names it, or "removed" for a prompt that was taken off the queue
    data: dict[str, Any]


def _server() -> Any:
    return sys.modules["server"].PromptServer.instance


def temp_folder() -> Path:
    return Path(sys.modules["folder_paths"].get_temp_directory())


def _prompt_route() -> Any:
    routes = (each for each in _server().routes if getattr(each, "method", "") == "POST")
    return next(each.handler for each in routes if each.path == "/prompt")


def check_fit() -> None:
    """Raises ValueError if this ComfyUI lacks something that a search would need later."""
    try:
        _prompt_route()
        attrgetter(*_OF_QUEUE)(_server().prompt_queue)
        attrgetter("loop", "queue_updated")(_server())
        attrgetter("validate_prompt")(sys.modules["execution"])
        attrgetter("interrupt_processing")(sys.modules["nodes"])
    except (AttributeError, KeyError, StopIteration) as error:
        raise ValueError(say("search.no_queue", error=brief(error))) from error


def _in_servers_loop(function: Any, *arguments: Any) -> Any:
    try:
        return asyncio.run_coroutine_threadsafe(function(*arguments), _server().loop).result()
    except (AttributeError, TypeError) as error:
        raise ValueError(say("search.no_queue", error=brief(error))) from error


def _invalid(error: Any, by_node: Any) -> ValueError:
    details = [
        f"{node['class_type']}: {each['message']} ({each['details']})"[:300]
        for node in (by_node or {}).values()
        for each in node["errors"]
    ]
    return ValueError(say("search.invalid", errors=details[:3] or [error["message"]]))


def with_replacements(nodes: Nodes) -> Nodes:
    """Gives a copy in which each retired node is its successor, as when a prompt is queued."""
    nodes = copy.deepcopy(nodes)
    if manager := getattr(_server(), "node_replace_manager", None):
        for node in nodes.values():
            node.setdefault("_meta", {})  # ComfyUI expects it of a node that it replaces
        manager.apply_replacements(nodes)
    return nodes


def validated(nodes: Nodes) -> tuple[Nodes, list[str]]:
    """Gives a copy as ComfyUI would run it, and its valid outputs. Raises ValueError if none is."""
    nodes, validate = copy.deepcopy(nodes), sys.modules["execution"].validate_prompt
    _, error, outputs, by_node = _in_servers_loop(validate, str(uuid.uuid4()), nodes, None)[:4]
    if error:
        raise _invalid(error, by_node)
    return nodes, outputs


def put(prompt_id: str, nodes: Nodes, outputs: list[str], saved: dict[str, Any]) -> None:
    """Queues a prompt through ComfyUI's own route, or raises ValueError with the cause.

    `saved` is the workflow as the page has it, which some nodes read. No sign-in goes along.
    """
    workflow = {"nodes": [], "links": [], **copy.deepcopy(saved), "id": None}
    body = {
        "prompt_id": prompt_id,
        "client_id": CLIENT,
        "prompt": nodes,
        "partial_execution_targets": outputs,
        "extra_data": {"extra_pnginfo": {"workflow": workflow}},
    }

    async def read_body() -> dict[str, Any]:
        return body

    response = _in_servers_loop(_prompt_route(), SimpleNamespace(json=read_body, headers={}))
    answer = json.loads(response.text)
    if "error" in answer:
        raise _invalid(answer["error"], answer.get("node_errors"))


def take_ending(prompt_id: str) -> Ending | None:
    """None while it waits or runs. It then leaves the history, which is the user's own."""
    queue = _server().prompt_queue
    with queue.mutex:
        if any(item[1] == prompt_id for item in (*queue.currently_running.values(), *queue.queue)):
            return None
        if (entry := queue.history.pop(prompt_id, None)) is None:
            return Ending("removed", {})
    _server().queue_updated()
    return Ending(*entry["status"]["messages"][-1])


def cancel(prompt_id: str) -> None:
    queue = _server().prompt_queue
    with queue.mutex:  # or the interruption could land on the next prompt
        queue.delete_queue_item(lambda item: item[1] == prompt_id)
        if any(item[1] == prompt_id for item in queue.currently_running.values()):
            sys.modules["nodes"].interrupt_processing()


def earlier_prompt(prompt_id: str | None) -> Nodes | None:
    entry = _server().prompt_queue.history.get(prompt_id)
    return entry["prompt"][2] if entry else None


def steps_done(prompt_id: str) -> tuple[float, float] | None:
    """Of the node that is running, if it counts any."""
    progress = sys.modules["comfy_execution.progress"].get_progress_state()
    for state in list(progress.nodes.values()) if progress.prompt_id == prompt_id else ():
        if state["state"].value == "running" and state["max"] > 1:
            return state["value"], state["max"]
    return None
