"""A trial is the user's prompt with the very edits that Use this would make to the workflow.

So ComfyUI's cache decides what runs again, and no other prompt can be touched by a trial.
"""

from __future__ import annotations

import copy
import re
from typing import Any

from ...messages.message import say
from ..comfy.graph import is_link, reached
from ..system.settings import CAPTURE_ID, SELECTOR_ID
from .gate import MARK, PROBE, Gate
from .trial import Trial
from .workflow import Nodes, Workflow

PREFIX = "attention-router-"
FREE_INPUTS = re.compile(".*seed.*|text|prompt")  # they change neither the calls nor their sizes


def selector_id(sampler: str) -> str:
    return f"{PREFIX}selector-{sampler}"


def _bypass(nodes: Nodes, workflow: Workflow, bypassed: list[str]) -> None:
    ways = {each: workflow.bypass_map(each) or {} for each in bypassed}
    for inputs in (node.get("inputs", {}) for node in nodes.values()):
        for name in inputs:
            while is_link(link := inputs[name]) and link[1] in ways.get(link[0], ()):
                inputs[name] = list(ways[link[0]][link[1]])


def prompt_for(workflow: Workflow, trial: Trial, token: str, gate: Gate) -> tuple[Nodes, list[str]]:
    """Gives a trial's prompt, and its captures: the only output nodes to be run.

    `token` is new for each run. A capture asks for its inputs only once the gate has answered for
    the probe, so no node of the user's runs in a prompt that the gate does not see.
    """
    nodes, captures, probe = copy.deepcopy(workflow.nodes), [], f"{PREFIX}probe"
    nodes[probe] = {"class_type": CAPTURE_ID, "inputs": {"token": token, "number": PROBE}}
    for number, output in enumerate(workflow.outputs):
        links = {"picture": output.picture, "sound": output.sound, "fps": output.fps}
        inputs = {name: list(x) if isinstance(x, tuple) else x for name, x in links.items() if x}
        captures.append(f"{PREFIX}capture-{number}")
        inputs |= {"token": [probe, 0], "number": number}
        nodes[captures[-1]] = {"class_type": CAPTURE_ID, "inputs": inputs}
    for node_id in gate.to_mark & nodes.keys():
        nodes[node_id]["inputs"][MARK] = gate.id
    for sampler in workflow.samplers:
        inputs = nodes[sampler]["inputs"]
        inputs[MARK] = token
        if trial.widgets and (socket := workflow.socket_of(sampler)):
            widgets = {"value": inputs[socket], **trial.widgets}
            nodes[selector_id(sampler)] = {"class_type": SELECTOR_ID, "inputs": widgets}
            inputs[socket] = [selector_id(sampler), 0]
    if trial.widgets:
        _switch_off(nodes, workflow, workflow)
    return nodes, captures


def _switch_off(nodes: Nodes, workflow: Workflow, searched: Workflow) -> None:
    """Takes out the patches and loaders' options that the search did."""
    for node_id, name, value in searched.options:
        if node_id in nodes:
            nodes[node_id]["inputs"][name] = value
    _bypass(nodes, workflow, [each for each in searched.patches if each in nodes])


def _as_tried(workflow: Workflow, searched: Workflow, trial: Trial) -> Nodes:
    """Gives all that the trial's result depends on, less what Use this sets or may differ."""
    nodes = copy.deepcopy(workflow.nodes)
    _switch_off(nodes, workflow, searched)
    selectors = [each for each in nodes if workflow.graph.class_of(each) == SELECTOR_ID]
    on_models = [x for x in selectors if not workflow.kinds(x).get("value", "").endswith("VAE")]
    _bypass(nodes, workflow, on_models)
    _switch_off(nodes, workflow, searched)  # a selector may have stood behind a patch

    def inputs(node_id: str) -> dict[str, Any]:
        given = nodes.get(node_id, {}).get("inputs", {})
        return {name: x for name, x in given.items() if not FREE_INPUTS.fullmatch(name)}

    def sources(node_id: str) -> list[str]:
        return [each[0] for each in inputs(node_id).values() if is_link(each)]

    ends = trial.tried.intersection(searched.rerun).difference(searched.patches)
    ends = {each for each in ends if searched.graph.class_of(each) != SELECTOR_ID}
    return {x: {"type": workflow.graph.class_of(x), **inputs(x)} for x in reached(ends, sources)}


def edits_for(searched: Workflow, trial: Trial, workflow: Workflow) -> dict[str, Any]:
    """Lists what Use this changes in `workflow`, which is the searched one as it stands now.

    Raises ValueError if the trial does not hold for it, or a node that was not tried would change.
    """
    if workflow is not searched:
        then, now = (_as_tried(each, searched, trial) for each in (searched, workflow))
        if changed := {each for each in then | now if then.get(each) != now.get(each)}:
            labels = workflow.labels(changed) or searched.labels(changed)
            raise ValueError(say("search.changed", nodes=labels))

    samplers = [each for each in searched.samplers if each in trial.governed]
    patches = [x for x in searched.patches if x in workflow.nodes and x in trial.tried]
    options = [each for each in searched.options if each[0] in trial.tried]
    for node_id in (*samplers, *patches, *(each for each, *_ in options)):
        if others := workflow.users_of_model(node_id) - trial.tried:
            shared = workflow.labels([node_id])
            raise ValueError(say("search.shared", shared=shared, nodes=workflow.labels(others)))

    def node(node_id: str, **more: Any) -> dict[str, Any]:
        return {"id": node_id, "type": workflow.graph.class_of(node_id), **more}

    def wired(sampler: str) -> dict[str, Any]:
        """Its selector is set if only tried samplers use that, and otherwise a new one goes in."""
        socket = searched.socket_of(sampler) or ""
        source, _ = workflow.graph.links(sampler)[socket]
        is_own = workflow.users_of(source) <= trial.governed and source not in patches
        is_own = is_own and workflow.graph.class_of(source) == SELECTOR_ID
        return node(sampler, input=socket, selector=source if is_own else None)

    return {
        "widgets": trial.widgets,
        "samplers": [wired(each) for each in samplers],
        "bypass": [node(each) for each in patches],
        "options": [node(each, widget=name, value=x) for each, name, x in options],
        "done": say("search.used", nodes=workflow.labels(samplers), trial=trial.title),
    }
