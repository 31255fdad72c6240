"""A trial is the user's prompt with the very edits that Use this would make to the workflow.

So ComfyUI's cache decides what runs again, and no other prompt can be touched by a trial.
"""

from __future__ import annotations

import copy
from typing import Any

from ..comfy.graph import is_link
from ..system.names import CAPTURE_ID, SELECTOR_ID
from .trial import Trial
from .workflow import Nodes, Workflow

PREFIX = "attention-router-"
# An input that a node does not declare is kept from it, but is part of its key in the cache.
RERUN = "attention_router_trial"


def selector_id(sampler: str) -> str:
    return f"{PREFIX}selector-{sampler}"


def _bypass(nodes: Nodes, workflow: Workflow, bypassed: list[str]) -> None:
    ways = {each: workflow.way_round(each) or {} for each in bypassed}
    for inputs in (node.get("inputs", {}) for node in nodes.values()):
        for name in inputs:
            while is_link(link := inputs[name]) and link[1] in ways.get(link[0], ()):
                inputs[name] = list(ways[link[0]][link[1]])


def prompt_for(workflow: Workflow, trial: Trial, token: str) -> tuple[Nodes, list[str]]:
    """And its captures, which are the only output nodes to be run. `token` is new for each run."""
    nodes, captures = copy.deepcopy(workflow.nodes), []
    for number, output in enumerate(workflow.outputs):
        links = {"picture": output.picture, "sound": output.sound, "fps": output.fps}
        inputs = {name: list(x) if isinstance(x, tuple) else x for name, x in links.items() if x}
        captures.append(f"{PREFIX}capture-{number}")
        inputs |= {"token": token, "number": number}
        nodes[captures[-1]] = {"class_type": CAPTURE_ID, "inputs": inputs}
    for sampler in workflow.samplers:
        inputs = nodes[sampler].setdefault("inputs", {})
        inputs[RERUN] = token
        if trial.widgets and (socket := workflow.socket_of(sampler)):
            widgets = {"value": inputs[socket], **trial.widgets}
            nodes[selector_id(sampler)] = {"class_type": SELECTOR_ID, "inputs": widgets}
            inputs[socket] = [selector_id(sampler), 0]
    for node_id, name, value in workflow.options if trial.widgets else ():
        nodes[node_id]["inputs"][name] = value
    _bypass(nodes, workflow, workflow.savers + (workflow.patches if trial.widgets else []))
    return nodes, captures


def edits_for(workflow: Workflow, trial: Trial) -> dict[str, Any] | None:
    """For the page. A sampler's own selector is set, if it has one, and otherwise one goes in."""

    def node(node_id: str, **more: Any) -> dict[str, Any]:
        return {"id": node_id, "type": workflow.graph.class_of(node_id), **more}

    def selector_of(sampler: str) -> str | None:
        choice = workflow.selections[sampler].main
        found = choice.source.values["node_id"] if choice else None
        return None if found in workflow.patches else found

    if trial.widgets is None or not trial.governed:
        return None
    return {
        "widgets": trial.widgets,
        "samplers": [
            node(each, input=workflow.socket_of(each), selector=selector_of(each))
            for each in workflow.samplers
            if each in trial.governed
        ],
        "bypass": [node(each) for each in workflow.patches],
        "options": [node(each, widget=name, value=x) for each, name, x in workflow.options],
    }
