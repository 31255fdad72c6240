"""A trial is the user's prompt with the very edits that Use this would make to the workflow.

So ComfyUI's cache decides what runs again, and still has the result when the user runs it after.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Collection
from typing import Any

from ...messages.message import say
from ..comfy import remembered
from ..comfy.graph import is_link, reached
from ..comfy.selectors import WIDGETS, model_file, parse_choice
from ..system.settings import CAPTURE_ID, SELECTOR_ID
from .comfy_queue import MARK, PROBE, Gate
from .trial import NAMES, NOW, Trial, Trials
from .workflow import Nodes, Workflow

PREFIX = "attention-router-"
SEEDS = re.compile(r"(.*[_.])?seed")
# These change neither the calls nor their sizes.
FREE_INPUTS = re.compile(rf"{SEEDS.pattern}|.*prompt|text(_.)?|clip_[lg]|t5xxl|caption|tags|lyrics")
Edits = dict[str, Any]  # as web/search/use_setting.js reads them


def _bypass(nodes: Nodes, workflow: Workflow, bypassed: Collection[str]) -> None:
    ways = {each: workflow.bypass_map(each) or {} for each in bypassed}
    for inputs in (node["inputs"] for node in nodes.values()):
        for name in inputs:
            while is_link(link := inputs[name]) and link[1] in ways.get(link[0], ()):
                inputs[name] = list(ways[link[0]][link[1]])


def _node(workflow: Workflow, node_id: str, **more: Any) -> dict[str, Any]:
    return {"id": node_id, "type": workflow.graph.class_of(node_id), **more}


def _edits(searched: Workflow, trial: Trial, workflow: Workflow) -> Edits:
    """Lists a trial's edits: all of them beforehand, and afterwards those that it did try."""
    is_done = trial.state == "done"
    tried = trial.tried if is_done else searched.nodes
    samplers = trial.governed if is_done else list(filter(searched.socket_of, searched.samplers))
    patches = [each for each in searched.patches if each in tried and each in workflow.nodes]

    def wired(sampler: str) -> dict[str, Any]:
        """Its selector is set if only these samplers use that, and otherwise a new one goes in."""
        socket = searched.socket_of(sampler) or ""
        source, _ = workflow.graph.links(sampler)[socket]
        is_own = workflow.graph.class_of(source) == SELECTOR_ID and source not in patches
        is_own = is_own and workflow.users_of(source) <= {*samplers}
        is_own = is_own and workflow.graph.links(source).keys().isdisjoint(WIDGETS)
        new_id = searched.selector_id(sampler, NAMES.index(trial.name))
        own = source if is_own else None
        return _node(workflow, sampler, input=socket, selector=own, new_id=new_id)

    options = [each for each in searched.options if each[0] in tried]
    return {
        "widgets": trial.widgets,
        "samplers": [wired(each) for each in samplers],
        "bypass": [_node(workflow, each) for each in patches],
        "options": [_node(workflow, each, widget=name, value=x) for each, name, x in options],
    }


def edited_prompt(workflow: Workflow, trial: Trial) -> Nodes:
    """Gives the prompt with a trial's setting, as the page would send it after Use this."""
    nodes = copy.deepcopy(workflow.nodes)
    if trial.widgets is None:
        return nodes
    edits = _edits(workflow, trial, workflow)
    for each in edits["samplers"]:
        inputs, selector = nodes[each["id"]]["inputs"], each["selector"] or each["new_id"]
        usual = {"class_type": SELECTOR_ID, "inputs": {"value": inputs[each["input"]]}}
        nodes.setdefault(selector, usual)["inputs"] |= trial.widgets
        inputs[each["input"]] = [selector, 0]
    for each in edits["options"]:
        nodes[each["id"]]["inputs"][each["widget"]] = each["value"]
    _bypass(nodes, workflow, bypassed := [each["id"] for each in edits["bypass"]])
    return {node_id: node for node_id, node in nodes.items() if node_id not in bypassed}


def prompt_for(
    workflow: Workflow, trial: Trial, token: str, gate: Gate, is_fresh: bool
) -> tuple[Nodes, list[str]]:
    """Gives a trial's prompt, and its captures: the only output nodes to be run.

    `token` is new for each run. A capture asks for its inputs only once the gate has answered for
    the probe, so no node of the user's runs in a prompt that the gate does not see. With
    `is_fresh`, the samplers run even if ComfyUI has their results.
    """
    nodes, captures, probe = edited_prompt(workflow, trial), [], f"{PREFIX}probe"
    nodes[probe] = {"class_type": CAPTURE_ID, "inputs": {"token": token, "number": PROBE}}
    for number, output in enumerate(workflow.outputs):
        links = {"picture": output.picture, "sound": output.sound, "fps": output.fps}
        inputs = {name: list(x) if isinstance(x, tuple) else x for name, x in links.items() if x}
        captures.append(f"{PREFIX}capture-{number}")
        inputs |= {"token": [probe, 0], "number": number}
        nodes[captures[-1]] = {"class_type": CAPTURE_ID, "inputs": inputs}
    for node_id in gate.to_mark & nodes.keys():
        nodes[node_id]["inputs"][MARK] = gate.id
    for sampler in workflow.samplers if is_fresh else ():
        nodes[sampler]["inputs"][MARK] = token
    return nodes, captures


def kept_alive(workflow: Workflow, trial: Trial) -> Nodes:
    """Gives copies of a finished trial's samplers, which feed no output and so never run.

    By default ComfyUI drops every result that the present prompt does not name.
    """
    edits = _edits(workflow, trial, workflow)
    if workflow.looped or any(each["selector"] for each in edits["samplers"]):
        return {}  # a selector's id is in the key, so it can stand for only one setting
    nodes, selectors = edited_prompt(workflow, trial), [x["new_id"] for x in edits["samplers"]]
    copied = workflow.rerun & workflow.upstream(workflow.samplers) & nodes.keys()
    ids = {x: f"{PREFIX}{trial.name}-{x}" for x in copied} | {x: x for x in selectors}
    for inputs in (nodes[each]["inputs"] for each in ids):
        inputs |= {name: [ids.get(x[0], x[0]), x[1]] for name, x in inputs.items() if is_link(x)}
    return {new: nodes[old] for old, new in ids.items()}


def outline(nodes: Nodes, ends: Collection[str], free: re.Pattern[str]) -> Nodes:
    """Gives all that these nodes' results depend on, less the free inputs."""

    def inputs(node_id: str) -> dict[str, Any]:
        given = nodes.get(node_id, {}).get("inputs", {}).items()
        return {x: value for x, value in given if x != remembered.MARK and not free.fullmatch(x)}

    def sources(node_id: str) -> list[str]:
        return [each[0] for each in inputs(node_id).values() if is_link(each)]

    found = reached(ends, sources)
    return {x: {"class_type": nodes.get(x, {}).get("class_type"), **inputs(x)} for x in found}


def seed_edits(nodes: Nodes, wanted: Nodes, ends: Collection[str]) -> list[dict[str, Any]] | None:
    """Lists the values that would make a prompt the wanted one, if only its seeds differ.

    A seed may come from a node of its own, whose widget has any name.
    """
    if outline(nodes, ends, SEEDS) != outline(wanted, ends, SEEDS):
        return None
    ours, theirs = (outline(each, ends, re.compile("")) for each in (nodes, wanted))
    changes = [
        {"id": node_id, "type": node["class_type"], "widget": name, "value": value}
        for node_id, node in theirs.items()
        for name, value in node.items()
        if ours.get(node_id, {}).get(name) != value
    ]
    is_plain = all(type(each["value"]) is int and each["id"] in ours for each in changes)
    return changes if is_plain else None


def _without_attention(workflow: Workflow, searched: Workflow) -> Nodes:
    """Gives the prompt less all that a trial of the search sets."""
    nodes = copy.deepcopy(workflow.nodes)
    for node_id, name, value in searched.options:
        nodes.get(node_id, {}).get("inputs", {})[name] = value
    selectors = [each for each in nodes if workflow.graph.class_of(each) == SELECTOR_ID]
    on_models = [x for x in selectors if not workflow.kinds(x).get("value", "").endswith("VAE")]
    _bypass(nodes, workflow, [*on_models, *(each for each in searched.patches if each in nodes)])
    return nodes


def _ends(searched: Workflow, tried: Collection[str]) -> set[str]:
    ends = searched.rerun.intersection(tried).difference(searched.patches)
    return {each for each in ends if searched.graph.class_of(each) != SELECTOR_ID}


def require_unchanged(searched: Workflow, workflow: Workflow, tried: Collection[str]) -> None:
    """Raises ValueError if a workflow differs in more than its seeds, text and attention."""
    prompts = (_without_attention(each, searched) for each in (searched, workflow))
    then, now = (outline(each, _ends(searched, tried), FREE_INPUTS) for each in prompts)
    if changed := {each for each in then | now if then.get(each) != now.get(each)}:
        labels = workflow.labels(changed) or searched.labels(changed)
        raise ValueError(say("search.changed", nodes=labels))


def edits_for(searched: Workflow, trial: Trial, workflow: Workflow) -> Edits:
    """Lists what Use this changes in `workflow`, which is the searched one as it stands now.

    Raises ValueError if the trial does not hold for it, or a node that was not tried would change.
    """
    seeds = None
    if workflow is not searched:
        require_unchanged(searched, workflow, trial.tried)
        now, then = (_without_attention(each, searched) for each in (workflow, searched))
        seeds = seed_edits(now, then, _ends(searched, trial.tried))
    edits = _edits(searched, trial, workflow)
    changed = [each["id"] for kind in ("samplers", "bypass", "options") for each in edits[kind]]
    for node_id in changed:
        if others := workflow.users_of_model(node_id).difference(trial.tried):
            shared = workflow.labels([node_id])
            raise ValueError(say("search.shared", shared=shared, nodes=workflow.labels(others)))
    done = say("search.used", nodes=workflow.labels(trial.governed), trial=trial.title)
    return edits | {"seeds": seeds, "done": done}


def edits_back(searched: Workflow, workflow: Workflow) -> Edits:
    """Lists the edits that undo Use this. Raises ValueError if more has changed since."""
    require_unchanged(searched, workflow, searched.nodes)
    options = [(node_id, name) for node_id, name, _ in searched.options]
    added = []
    for sampler in filter(searched.socket_of, searched.samplers):
        source, _ = workflow.graph.links(sampler)[searched.socket_of(sampler) or ""]
        if workflow.graph.class_of(source) == searched.graph.class_of(source) == SELECTOR_ID:
            options += [(source, name) for name in WIDGETS]
        elif workflow.graph.class_of(source) == SELECTOR_ID:
            added.append(source)
    then = [(x, name, searched.graph.inputs(x).get(name, WIDGETS.get(name))) for x, name in options]
    return {
        "remove": [_node(workflow, each) for each in dict.fromkeys(added)],
        "enable": [_node(searched, x) for x in searched.patches if x not in workflow.nodes],
        "options": [
            _node(workflow, x, widget=name, value=y) for x, name, y in then if not is_link(y)
        ],
        "done": say("search.restored"),
    }


def in_use(searched: Workflow, trials: Trials, workflow: Workflow) -> str | None:
    """Names the trial whose setting the workflow has, as it stands now."""

    def attention(each: Workflow) -> object:
        options = [each.graph.inputs(node_id).get(name) for node_id, name, _ in searched.options]
        patches = [node_id for node_id in searched.patches if node_id in each.nodes]
        return options, patches, [each.terms.get(sampler) for sampler in searched.samplers]

    if attention(workflow) == attention(searched):
        return NOW
    for trial in (each for each in trials.values() if each.can_be_used):
        edits, inputs = _edits(searched, trial, workflow), workflow.graph.inputs
        terms = [*parse_choice(edits["widgets"], trial.title).terms]
        is_set = all(inputs(x["id"]).get(x["widget"]) == x["value"] for x in edits["options"])
        if is_set and not edits["bypass"]:
            if all(workflow.terms.get(each) == terms for each in trial.governed):
                return trial.name
    return None


def entries_for(workflow: Workflow, trial: Trial) -> dict[str, dict[str, Any]]:
    """Gives the entries of models.json that remember a trial. Raises ValueError if none can."""
    samplers = [x for x in trial.governed if x in trial.skipping or not trial.is_sparse]
    if not samplers:
        raise ValueError(say("search.never_sparse"))
    loaded = {model_file(workflow.graph, each) for each in trial.tried}
    models = {model for each in samplers for model in workflow.selectors.of(each).models} & loaded
    if "" in models or not all(workflow.selectors.of(each).models for each in samplers):
        raise ValueError(say("search.no_model_file", nodes=workflow.labels(samplers)))
    others = {x: workflow.selectors.of(x) for x in workflow.stages if x not in trial.governed}
    if sharing := [x for x, each in others.items() if each.models & models and not each.main]:
        raise ValueError(say("search.model_shared", nodes=workflow.labels(sharing)))
    always = ("backend", "error_budget") if trial.is_sparse else ("backend",)
    entry = {x: y for x, y in (trial.widgets or {}).items() if x in always or y != WIDGETS[x]}
    return dict.fromkeys(sorted(models), entry)
