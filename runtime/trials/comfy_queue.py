"""ComfyUI's queue, as the trials use it. They take their turn like any other prompt."""

from __future__ import annotations

import asyncio
import copy
import sys
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from ...messages.message import say
from .workflow import Nodes

# No browser has this id, so none draws a trial's previews or errors on the user's nodes.
CLIENT = "attention-router-trials"


class Ending(NamedTuple):
    event: str  # as ComfyUI names it, or "removed" for a prompt that was taken off the queue
    data: dict[str, Any]


def _server() -> Any:
    return sys.modules["server"].PromptServer.instance


def temp_folder() -> Path:
    return Path(sys.modules["folder_paths"].get_temp_directory())


def validated(nodes: Nodes, only: list[str] | None = None) -> tuple[Nodes, list[str]]:
    """A copy as ComfyUI would run it, and its valid outputs. Raises ValueError with the cause."""
    nodes = copy.deepcopy(nodes)
    work = sys.modules["execution"].validate_prompt(str(uuid.uuid4()), nodes, only)
    _, error, outputs, by_node = asyncio.run_coroutine_threadsafe(work, _server().loop).result()
    if error:
        details = [
            f"{node['class_type']}: {each['message']} ({each['details']})"[:300]
            for node in (by_node or {}).values()
            for each in node["errors"]
        ]
        raise ValueError(say("search.invalid", errors=details[:3] or [error["message"]]))
    return nodes, outputs


def put(prompt_id: str, nodes: Nodes, outputs: list[str], saved: dict[str, Any]) -> None:
    """`saved` is the workflow as the page has it, which some nodes read. No sign-in goes along."""
    server, (nodes, outputs) = _server(), validated(nodes, outputs)
    extra = {"client_id": CLIENT, "create_time": int(time.time() * 1000)}
    extra["extra_pnginfo"] = {"workflow": {"nodes": [], "links": [], **saved, "id": None}}
    number, server.number = server.number, server.number + 1
    server.prompt_queue.put((number, prompt_id, nodes, extra, outputs, {}))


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
