"""Reads a selector's widgets, and finds the selectors that govern each node, by their wires."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...messages.message import Message, Text, say
from ..calls.call_site import TEXT_ENCODER, VAE
from ..calls.choice import USUAL_OPTIONS, Choice, number_from, parse_options, selector_source
from ..system import settings
from ..system.settings import ON_UNSUPPORTED, SELECTOR_ID
from .graph import Graph, Item, at, bottom_up, is_link
from .host import SWITCHES

WIDGETS = {
    "backend": "auto",
    "on_unsupported": "fallback",
    "start_percent": 0.0,
    "end_percent": 1.0,
    **USUAL_OPTIONS._asdict(),
}


def parse_choice(values: Mapping[str, Any], source: Message) -> Choice:
    """Reads a selector's widgets, or raises ValueError. A link can bring any value."""
    given = {name: values.get(name, usual) for name, usual in WIDGETS.items()}
    if (on_unsupported := given["on_unsupported"]) not in ON_UNSUPPORTED:
        raise ValueError(say("widget.on_unsupported", value=f"{on_unsupported!r:.60}"))
    start, end = (number_from(0, name, given[name]) for name in ("start_percent", "end_percent"))
    if start > end:
        raise ValueError(say("widget.backward", start=start, end=end))
    backend = settings.parse("backend", given["backend"])
    sparse = parse_options(given) if backend == "sparse" else USUAL_OPTIONS
    return Choice(backend, source, on_unsupported == "error", (start, end), sparse=sparse)


WILDCARDS, MEDIA = ("*", "COMFY_MATCHTYPE_V3"), ("IMAGE", "VIDEO", "AUDIO")
CARRIERS = ("CLIP", "CLIP_VISION", "GUIDER", "CONTROL_NET", "AUDIO_ENCODER")
# A sampler's model, or a bundle that holds it.
SAMPLED = re.compile(r"(?!.*UPSCALE_MODEL).*MODEL|GUIDER|SEEDVR2_DIT|.*PIPE.*")
_MODEL_FILES = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pth", ".bin")


def carries_model(kind: str) -> bool:
    """Says whether a wire of this type takes a selector's choice along."""
    return kind in CARRIERS or kind.startswith("SEEDVR2_") or kind.endswith(("MODEL", "VAE"))


def model_file(graph: Graph, loader: str) -> str:
    """Returns the file that a loader names, or nothing."""
    texts = {name: x for name, x in graph.inputs(loader).items() if isinstance(x, str)}
    named = [x for name, x in texts.items() if name in ("unet_name", "ckpt_name", "model_name")]
    return next(iter(named or [x for x in texts.values() if x.lower().endswith(_MODEL_FILES)]), "")


def _role(kind: str) -> str:
    return VAE if kind.endswith("VAE") else TEXT_ENCODER if kind == "CLIP" else ""


class Carried(NamedTuple):
    """What one value on a link brings with it."""

    kind: str
    choice: Choice | None = None
    distance: int = 0  # in nodes, from the selector
    replaced: Choice | None = None  # the selector before that one, on the same wire
    doubt: Text = ""  # why a selector upstream cannot apply, if so
    models: frozenset[str] = frozenset()  # the files that it was loaded from; "" for one unknown


@dataclass
class Selection:
    """What governs one run of a node."""

    main: Choice | None = None
    by_role: dict[str, Choice] = field(default_factory=dict)  # where they differ from `main`
    lost: dict[Choice, Choice] = field(default_factory=dict)  # each to a nearer one
    doubts: list[Text] = field(default_factory=list)
    models: frozenset[str] = frozenset()  # as in Carried, of all that it samples with


def _models_in(found: Sequence[Carried]) -> frozenset[str]:
    return frozenset(model for each in found for model in each.models)


def _nearest(found: Sequence[Carried]) -> Carried | None:
    chosen = (each for each in found if each.choice)
    return min(chosen, key=lambda each: (each.distance, not carries_model(each.kind)), default=None)


def _selection(wired: list[Carried]) -> Selection:
    """Weighs a node's inputs. Beside a model, a selector on a VAE or CLIP governs that alone."""
    found = [each for each in wired if carries_model(each.kind) or not each.distance]
    has_model = any(carries_model(each.kind) and not _role(each.kind) for each in found)
    main = _nearest([each for each in found if not (has_model and _role(each.kind))])
    selection = Selection(main and main.choice, doubts=[each.doubt for each in found if each.doubt])
    selection.models = _models_in(wired)
    for role in (VAE, TEXT_ENCODER):
        own = _nearest([each for each in found if _role(each.kind) == role])
        if own and own.choice and own.choice is not selection.main:
            selection.by_role[role] = own.choice
    in_force = [selection.main, *selection.by_role.values()]
    for each in found:
        winner = selection.by_role.get(_role(each.kind), selection.main)
        for choice in (each.choice, each.replaced):
            if choice and winner and choice not in in_force and choice.backend != winner.backend:
                selection.lost[choice] = winner
    return selection


class Selectors:
    """Follows the wires of one graph back to their selectors."""

    def __init__(self, graph: Graph, output_types: Callable[[str], Sequence[str]]) -> None:
        self._graph, self._output_types = graph, output_types
        self._carried: dict[Item, Carried] = {}

    def _evaluated(self, node_id: str, place: int) -> dict[str, Item]:
        record, links = self._graph.record_of(node_id), self._graph.links(node_id)
        skipped = record.skipped if record else ()
        return {name: Item(*link, place) for name, link in links.items() if name not in skipped}

    def _returned(self, item: Item) -> Item | Carried | None:
        record = self._graph.record_of(item.node)
        values = record.returned.get(item.slot) if record else None
        return at(values, item.place) if values else None

    def _passed(self, item: Item) -> list[tuple[str, int]]:
        """Returns the inputs that are known to have become this output."""
        graph, record = self._graph, self._graph.record_of(item.node)
        if graph.class_of(item.node) == SELECTOR_ID:
            return [("value", item.place)]
        if record and record.passed.get(item.slot):
            return at(record.passed[item.slot], item.place)
        switch = graph.inputs(item.node).get("switch")
        if graph.class_of(item.node) == SWITCHES[0] and isinstance(switch, bool):
            return [("on_true" if switch else "on_false", item.place)]
        return []

    def _sources(self, item: Item) -> list[Item]:
        if returned := self._returned(item):
            return [returned] if isinstance(returned, Item) else []
        inputs = self._evaluated(item.node, item.place)
        if passed := self._passed(item):
            return [inputs[name]._replace(place=n) for name, n in passed if name in inputs]
        return list(inputs.values())

    def _from_selector(self, item: Item, kind: str, before: Choice | None) -> Carried:
        values, record = self._graph.inputs(item.node), self._graph.record_of(item.node)
        if record and record.widgets:
            values = dict(at(record.widgets, item.place))
        shown = self._graph.display_id(item.node)
        source = selector_source(shown, self._graph.title_of(shown))
        if any(is_link(values.get(name)) for name in WIDGETS):
            return Carried(kind, doubt=say("selection.unknown_values", selector=source))
        return Carried(kind, parse_choice(values, source), 0, before)

    def _carried_by(self, item: Item, inner: list[Carried]) -> Carried:
        graph = self._graph
        kinds = self._output_types(graph.class_of(item.node))
        kind = kinds[item.slot] if 0 <= item.slot < len(kinds) else ""
        carriers = [each for each in inner if carries_model(each.kind)]
        if kind in WILDCARDS:  # a switch or a selector gives what it was given
            kind = next((x.kind for x in carriers or [x for x in inner if x.kind in MEDIA]), kind)
        if graph.class_of(item.node) == SELECTOR_ID:
            return self._from_selector(item, kind, carriers[0].choice if carriers else None)
        if not carries_model(kind):
            return Carried(kind)
        # A LoRA loader's MODEL comes from its MODEL input, not from its CLIP.
        carriers = [each for each in carriers if each.kind == kind] or carriers
        picks_one = graph.class_of(item.node) in SWITCHES or self._passed(item)
        if picks_one and len({each.choice for each in carriers}) > 1:
            return Carried(kind, doubt=say("selection.unknown_side", switch=graph.label(item.node)))
        if nearest := _nearest(carriers):
            return nearest._replace(kind=kind, distance=nearest.distance + 1)
        return Carried(kind, doubt=next((each.doubt for each in carriers if each.doubt), ""))

    def _with_models(self, item: Item) -> Carried:
        inner = [self._carried[each] for each in self._sources(item) if each in self._carried]
        if returned := self._returned(item):
            return returned if isinstance(returned, Carried) else inner[0]
        if not SAMPLED.fullmatch((carried := self._carried_by(item, inner)).kind):
            return carried
        if same := [each for each in inner if each.kind == carried.kind]:  # as in a LoRA loader
            return carried._replace(models=_models_in(same))
        file = model_file(self._graph, item.node)
        held = frozenset[str]() if file else _models_in(inner)  # as by a guider
        return carried._replace(models=held or frozenset([file]))

    def on(self, item: Item) -> Carried:
        """Returns what a value carries. Raises ValueError for a selector with bad widgets."""
        return bottom_up(item, self._carried, self._sources, self._with_models)

    def of(self, node_id: str, place: int = 0) -> Selection:
        """Returns what governs a node. One with no selector takes that of its parent."""
        models = frozenset[str]()
        while True:
            selection = _selection(list(map(self.on, self._evaluated(node_id, place).values())))
            models = selection.models = models or selection.models
            parent, shown = self._graph.parent_id(node_id), self._graph.display_id
            if selection.main or selection.by_role or selection.doubts or parent is None:
                return selection
            if shown(parent) != shown(node_id):  # a loop's copy of a node, with that node's wires
                return selection
            run = node_id.removeprefix(f"{parent}.").partition(".")[0]  # as GraphBuilder names it
            node_id, place = parent, int(run) if run.isdecimal() else 0

    def settle(self) -> None:
        """Resolves each expansion at the end of a prompt, since the next one lacks its nodes."""
        for record in self._graph.fresh.values():
            for values in record.returned.values():
                values[:] = [self.on(each) if isinstance(each, Item) else each for each in values]
