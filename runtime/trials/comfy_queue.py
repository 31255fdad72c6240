"""ComfyUI's queue, as the trials use it. They take their turn like any other prompt."""

from __future__ import annotations

import asyncio
import copy
import json
import uuid
from types import SimpleNamespace
from typing import Any

from ...messages.message import Message, Text, said_by, say
from ..comfy import host
from ..system.findings import brief
from .workflow import Nodes

# No browser has this id, so none draws a trial's previews or errors on the user's nodes.
CLIENT = "attention-router-trials"


def _prompt_route() -> Any:
    routes = (each for each in host.ROUTES.get() if getattr(each, "method", "") == "POST")
    return next((each.handler for each in routes if each.path == "/prompt"), None)


def check_fit() -> None:
    """Raises ValueError if this ComfyUI lacks something that a search would need later."""
    for name, error in host.misfits():
        if name.feature in (host.SEARCH, host.PAGE):
            raise ValueError(say("search.no_queue", error=said_by(error)))
    if _prompt_route() is None:
        raise ValueError(say("search.no_queue", error=say("hook.name_missing", name="/prompt")))


def _in_servers_loop(function: Any, *arguments: Any) -> Any:
    try:
        loop = host.SERVER_LOOP.get()
        return asyncio.run_coroutine_threadsafe(function(*arguments), loop).result()
    except (AttributeError, TypeError) as error:
        raise ValueError(say("search.no_queue", error=brief(error))) from error


def _invalid(error: Any, by_node: Any) -> Message:
    details = [
        f"{node['class_type']}: {each['message']} ({each['details']})"[:300]
        for node in (by_node or {}).values()
        for each in node["errors"]
    ]
    return say("search.invalid", errors=details[:3] or [error["message"]])


def with_replacements(nodes: Nodes) -> Nodes:
    """Gives a copy in which each retired node is its successor, as when a prompt is queued."""
    nodes = copy.deepcopy(nodes)
    if replace_nodes := host.REPLACE_NODES.find():
        for node in nodes.values():
            node.setdefault("_meta", {})  # ComfyUI expects it of a node that it replaces
        replace_nodes(nodes)
    return nodes


def validated(nodes: Nodes) -> tuple[Nodes, list[str], Text]:
    """Gives a copy as ComfyUI would run it, its valid outputs, and what is wrong with any others.

    Raises ValueError if no output is valid.
    """
    nodes, validate = copy.deepcopy(nodes), host.VALIDATE.get()
    _, error, outputs, by_node = _in_servers_loop(validate, str(uuid.uuid4()), nodes, None)[:4]
    if error:
        raise ValueError(_invalid(error, by_node))
    return nodes, outputs, _invalid(None, by_node) if by_node else ""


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
        "extra_data": {host.PNG_INFO: {"workflow": workflow}},
    }
    request = SimpleNamespace(json=lambda: asyncio.sleep(0, body), headers={})
    answer = json.loads(_in_servers_loop(_prompt_route(), request).text)
    if "error" in answer:
        raise ValueError(_invalid(answer["error"], answer.get("node_errors")))


def take_ending(prompt_id: str) -> tuple[str, dict[str, Any]] | None:
    """Takes a prompt that has ended out of the user's history, and gives its last event."""
    with host.QUEUE_LOCK.get():
        items = *host.RUNNING.get().values(), *host.WAITING.get()
        if any(host.holds(item, prompt_id) for item in items):
            return None
        if (entry := host.HISTORY.get().pop(prompt_id, None)) is None:
            return host.STOPPED, {}  # it was taken off the queue
    host.QUEUE_UPDATED.get()()
    return host.read_history(entry)[1:]


def cancel(prompt_id: str) -> None:
    """Takes a prompt off the queue, or stops it."""
    with host.QUEUE_LOCK.get():  # or the interruption could land on the next prompt
        host.UNQUEUE.get()(lambda item: host.holds(item, prompt_id))
        if any(host.holds(item, prompt_id) for item in host.RUNNING.get().values()):
            host.INTERRUPT.get()()


def earlier_prompt(prompt_id: str | None) -> Nodes:
    """Returns the nodes of one of the user's runs, or none once it has left the history."""
    entry = host.HISTORY.get().get(prompt_id)
    return host.read_history(entry)[0] if entry else {}
