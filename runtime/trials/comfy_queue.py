"""Runs a trial's prompt through ComfyUI's queue, where it takes its turn like any other.

A gate keeps it from running a paid node or saving a file. Its patches are there only while a trial
is queued or running, and other prompts pass through.
"""

from __future__ import annotations

import asyncio
import builtins
import copy
import inspect
import io
import json
import mimetypes
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from ...messages.message import Message, Text, said_by, say
from ..comfy import host
from ..comfy.graph import Graph, input_types, output_types, reached
from ..comfy.selectors import SAMPLED, WILDCARDS
from ..patches.patch import Patches, parameters_of
from ..system.findings import brief
from ..system.settings import CAPTURE_ID, COMPARE_ID
from .workflow import FILE_INPUTS, RENDERED, Nodes, is_paid

# No browser has this id, so none draws a trial's previews or errors on the user's nodes.
CLIENT = "attention-router-trials"


def _prompt_route() -> Any:
    routes = (each for each in host.ROUTES.get() if getattr(each, "method", "") == "POST")
    return next((each.handler for each in routes if each.path == "/prompt"), None)


def check_fit() -> None:
    """Raises ValueError if this ComfyUI lacks something that a search would need later."""
    function = host.RUN_NODE.find()
    names = function and tuple(parameters_of(function)[: len(_PARAMETERS)])
    is_known = names == _PARAMETERS and inspect.iscoroutinefunction(inspect.unwrap(function))
    is_hidden = names == ()  # by another pack's wrapper
    if not (is_known or is_hidden):
        raise ValueError(say("search.no_gate"))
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


# An input that no node declares. It is part of a node's key in ComfyUI's cache, and of the keys of
# all that follow, so the user's own runs never get what a marked node gave.
MARK = "attention_router_trial"
PROBE = -1  # the number of the capture that only the gate can answer for
_PARAMETERS = tuple(host.RUN_NODE.reads.split())
_SAVES = re.compile("save|export|write", re.I)
_Outputs = dict[int, list[Any]]  # by slot. ComfyUI holds each input and output as a list


class Skipped(NamedTuple):
    label: Message
    is_paid: bool
    blocks: bool  # it could not hand on its inputs, so what needs its results did not run


@dataclass
class _Running:
    """A node of a trial, while it executes."""

    may_locate_output: bool  # a loader asks for the output folder in order to read it
    tried_to_write: bool = False


_RUNNING: ContextVar[_Running | None] = ContextVar("trial_node", default=None)


def _is_saving(path: Any) -> bool:
    """Tells a user's file from a temporary one, a compiler's cache or a downloaded model."""
    if not isinstance(path, str | bytes | os.PathLike):
        return False
    file = Path(os.fsdecode(path)).resolve()

    def is_in(*places: str) -> bool:
        return any(file.is_relative_to(Path(each).resolve()) for each in places)

    if is_in(host.TEMP_FOLDER.get()()):
        return False
    if is_in(host.OUTPUT_FOLDER.get(), host.INPUT_FOLDER.get()):
        return True
    kind = mimetypes.guess_type(file.name)[0] or ""
    return kind.startswith(("image", "video", "audio")) and not is_in(tempfile.gettempdir())


def _refusing(saves: Callable[..., object]) -> Callable[..., Any]:
    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (node := _RUNNING.get()) and saves(node, *args, **kwargs):
            node.tried_to_write = True
            raise PermissionError(say("search.no_saving"))
        return original(*args, **kwargs)

    return wrapper


def _guard_files(patches: Patches) -> None:
    """Encoders write from native code, so asking ComfyUI where to save counts as saving."""

    def opens(_: _Running, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> object:
        return {*mode} & {*"wax+"} and _is_saving(file)

    def opens_raw(_: _Running, path: Any, flags: int, *args: Any, **kwargs: Any) -> object:
        return flags & (os.O_WRONLY | os.O_RDWR) and _is_saving(path)

    def moves(_: _Running, src: Any, dst: Any, **kwargs: Any) -> bool:
        return _is_saving(dst)

    def names_a_file(_: _Running, filename_prefix: Any, output_dir: Any, *a: Any, **k: Any) -> bool:
        return _is_saving(Path(output_dir, "picture.png"))

    folders = host.NAME_A_FILE.owner()
    for owner, name, saves in (
        (builtins, "open", opens),
        (io, "open", opens),
        (os, "open", opens_raw),
        (os, "rename", moves),
        (os, "replace", moves),
        (folders, host.NAME_A_FILE.path, names_a_file),
        (folders, host.LOCATE_OUTPUT.path, lambda node: not node.may_locate_output),
    ):
        patches.wrap(owner, name, _refusing(saves))


def _is_marked(graph: Graph, node_id: str, samplers: Collection[str] = ()) -> bool:
    """Says whether a node follows a marked one, or a sampler. An expansion is marked whole."""
    before = reached([graph.real_id(node_id)], graph.sources)
    return any(each in samplers or MARK in graph.inputs(each) for each in before)


class Gate:
    """Decides which nodes may execute in the trials of one search."""

    def __init__(self, samplers: Collection[str]) -> None:
        self.id, self._samplers = uuid.uuid4().hex, samplers
        self.skipped: dict[str, Skipped] = {}  # by the node on the canvas
        self.to_mark: set[str] = set()  # each ended a trial, which can go on once it is marked
        self.was_passed = False  # the latest trial's prompt came through the gate
        self.has_stopped = False  # the gate ended that prompt, at a paid node
        self._prompt_id: str | None = None
        self._patches = Patches()

    def install(self, prompt_id: str) -> None:
        """Gates this prompt until `remove`. Raises ValueError if it cannot."""
        check_fit()
        self._prompt_id, self.was_passed, self.has_stopped = prompt_id, False, False
        self._patches.wrap(host.RUN_NODE.owner(), host.RUN_NODE.path, self._get_output_data)
        _guard_files(self._patches)

    def remove(self) -> None:
        self._prompt_id = None
        self._patches.undo()

    async def _get_output_data(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
        if self._prompt_id is None or given.get(_PARAMETERS[0]) != self._prompt_id:
            return await original(*args, **kwargs)
        entry, (_, node_id, node, inputs) = host.RUN_NODE.get(), map(given.get, _PARAMETERS)
        result = await self._execute(node_id, node, inputs, lambda: original(*args, **kwargs))
        if host.RUN_NODE.get() is not entry:  # the next node might get past us
            raise RuntimeError(say("search.no_gate"))
        return result

    async def _execute(self, node_id: Any, node: Any, inputs: Any, run: Callable[[], Any]) -> Any:
        graph = Graph(host.running_prompt()[1], {})
        kind = graph.class_of(node_id)
        inputs.pop(MARK, None)  # some nodes take every input that they are given
        if kind == CAPTURE_ID:
            if inputs["number"] == [PROBE]:
                self.was_passed = True
                return host.as_node_result([inputs["token"]])
            for name, values in inputs.items():  # a picture counts even if its sound is paid for
                inputs[name] = [x for x in values if not isinstance(x, host.BLOCKER.get())]
            return await run()
        if is_paid(kind, inputs):
            return self._skip(graph, node_id, None)

        declared = input_types(kind)
        takes = {x: declared.get(x, "") for x in graph.inputs(node_id) if x not in FILE_INPUTS}
        kinds, gives = {*takes.values()}, {*output_types(kind)}
        samples = node_id in self._samplers or (
            any(map(SAMPLED.fullmatch, kinds)) and gives & RENDERED
        )
        processes = not samples and kinds & {*RENDERED, *WILDCARDS}
        # An output node before the samplers may shape the result, as a crop with a preview does.
        shows = getattr(node, "OUTPUT_NODE", False) and kinds & RENDERED and kind != COMPARE_ID
        shows = shows and _is_marked(graph, node_id, self._samplers)
        saves = processes and (shows or _SAVES.search(kind) or hasattr(node, "output_dir"))
        to_hand_on = {} if samples else _handed_on(graph, node_id, takes, inputs)
        if saves or (not samples and inputs.keys() & FILE_INPUTS):
            return self._skip(graph, node_id, to_hand_on)

        running = _Running(may_locate_output=not processes)
        token = _RUNNING.set(running)
        try:
            result = await run()
            outputs, _, is_pending = host.node_result(result)
            if is_pending:  # an async node must end here too, for us to see what it did
                values = [await x if isinstance(x, asyncio.Task) else x for x in outputs]
                result = *host.MERGE_RETURNS.get()(values, node), False
        except Exception:
            if not running.tried_to_write:
                raise
            result = None
        finally:
            _RUNNING.reset(token)
        if running.tried_to_write:
            result = self._skip(graph, node_id, to_hand_on, result)
        outputs, has_expanded, _ = host.node_result(result)
        if has_expanded and _is_marked(graph, node_id):
            for expansion, _ in outputs:
                for inner in (expansion or {}).values():
                    inner["inputs"][MARK] = self._prompt_id
        return result

    def _skip(self, graph: Graph, node_id: str, handed_on: _Outputs | None, own: Any = None) -> Any:
        """Gives ComfyUI a result, unless the node has its `own`. A paid one hands on None."""
        slots, is_paid = range(len(output_types(graph.class_of(node_id)))), handed_on is None
        shown_as, handed_on = graph.display_id(node_id), handed_on or {}
        blocks = not own and len(handed_on) < len(slots)
        if is_paid or not (shown_as in self.skipped and self.skipped[shown_as].is_paid):
            self.skipped[shown_as] = Skipped(graph.label(shown_as), is_paid, blocks)
        if not _is_marked(graph, node_id):
            self.to_mark.add(graph.real_id(node_id))
            raise PermissionError(say("search.once_marked"))  # so that nothing is cached
        # A loop waits for ever for a body that is blocked.
        is_in_loop = shown_as not in (node_id, graph.real_id(node_id))
        if is_in_loop and is_paid:
            self.has_stopped = True
            raise PermissionError(say("search.needs_paid", nodes=[graph.label(shown_as)]))
        missing = None if is_in_loop else host.BLOCKER.get()(None)
        return own or host.as_node_result([handed_on.get(slot, [missing]) for slot in slots])


def _handed_on(graph: Graph, node_id: str, kinds: Mapping[str, str], inputs: Any) -> _Outputs:
    """Finds the input that takes each output's place, as in a bypass."""
    links, found = graph.links(node_id), {}
    wired = {name: x for name, x in kinds.items() if name in links or x in RENDERED}
    for slot, gives in enumerate(output_types(graph.class_of(node_id))):
        alike = [name for name, kind in wired.items() if kind == gives]
        if not alike and gives in WILDCARDS:
            alike = list(wired)
        if alike and alike[0] in inputs:
            found[slot] = list(inputs[alike[0]])
    return found
