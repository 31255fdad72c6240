"""The queued graph, and what its nodes did that the graph alone does not show."""

from __future__ import annotations

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from ...messages.message import Message, say
from ..calls.scope import node_label
from ..system.settings import SELECTOR_ID
from . import host
from .host import SWITCHES

MOST_REMEMBERED = 16384
MOST_NODES_SEARCHED = 200
Key = TypeVar("Key")
Value = TypeVar("Value")


class Item(NamedTuple):
    """One value on a link. ComfyUI runs a node once for each item of a list."""

    node: str
    slot: int
    place: int


@dataclass
class NodeRecord:
    """What a node did when it last ran. A cached node does not run again to tell."""

    widgets: list[Mapping[str, Any]] = field(default_factory=list)  # a selector's, by item
    skipped: frozenset[str] = frozenset()  # lazy inputs that it did not ask for
    # By output slot and item: the inputs, with their places, that came out as they went in.
    passed: dict[int, list[list[tuple[str, int]]]] = field(default_factory=dict)
    # The same for a node that expanded: the item of its subgraph, and later what that carried.
    returned: dict[int, list[Any]] = field(default_factory=dict)


def is_link(value: object) -> bool:
    """Says whether an input's value names another node's output."""
    if not isinstance(value, list) or len(value) != 2:
        return False
    return isinstance(value[0], str) and isinstance(value[1], int | float)


def at(items: Sequence[Value], place: int) -> Value:
    """Returns an item of a list. As in ComfyUI, a short list repeats its last."""
    return items[min(place, len(items) - 1)]


def bottom_up(
    start: Key,
    known: dict[Key, Value],
    needs: Callable[[Key], Iterable[Key]],
    make: Callable[[Key], Value],
) -> Value:
    """Makes each value once, after those that it needs. Chains outgrow Python's recursion."""
    stack, opened = [start], set()
    while stack:
        key = stack[-1]
        if key not in known and key not in opened:
            opened.add(key)
            stack += (inner for inner in needs(key) if inner not in known and inner not in opened)
        elif stack.pop() not in known:
            known[key] = make(key)
    return known[start]


def reached(start: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> Iterator[str]:
    """Yields these nodes and all that their neighbours lead to, the nearest first."""
    seen = set(waiting := list(dict.fromkeys(start)))
    for node_id in waiting:
        yield node_id
        waiting += (fresh := [x for x in dict.fromkeys(neighbours(node_id)) if x not in seen])
        seen.update(fresh)


def node_class(class_type: str) -> Any:
    """Returns the class that ComfyUI has for a type of node, if any."""
    return host.NODE_CLASSES.find({}).get(class_type)


def _declared_inputs(class_type: str) -> dict[str, Any]:
    inputs: Any = getattr(node_class(class_type), "INPUT_TYPES", dict)()
    return {**inputs.get("required", {}), **inputs.get("optional", {})}


def input_types(class_type: str) -> dict[str, str]:
    """Returns the type of each input of a node."""
    return {name: str(each[0]) for name, each in _declared_inputs(class_type).items()}


def output_types(class_type: str) -> list[str]:
    """Returns the type of each output of a node."""
    return [str(kind) for kind in getattr(node_class(class_type), "RETURN_TYPES", None) or ()]


def pack_of(class_type: str) -> str | None:
    """Returns the node pack that a type of node comes from, or None for ComfyUI's own."""
    folder, _, name = str(getattr(node_class(class_type), host.NODES_MODULE, "")).partition(".")
    return name if folder == "custom_nodes" else None


class Graph:
    """A prompt's nodes and links: as they were queued, or as ComfyUI expands them."""

    def __init__(self, prompt: Any, remembered: dict[str, NodeRecord]) -> None:
        """`remembered` outlives the graph. Its keys, like ComfyUI's cache's, cover all upstream."""
        self.prompt, self._remembered = prompt, remembered
        self._is_running = not isinstance(prompt, dict)
        self.fresh: dict[str, NodeRecord] = {}  # of the nodes that ran in this prompt
        self._digests: dict[str, str] = {}

    def _ask(self, method: host.Name, *arguments: str, otherwise: Any) -> Any:
        return getattr(self.prompt, method.attribute)(*arguments) if self._is_running else otherwise

    def queued(self) -> dict[str, Any]:
        """Returns the nodes as they were queued."""
        return self._ask(host.QUEUED, otherwise=self.prompt)

    def node(self, node_id: str) -> dict[str, Any]:
        """Returns a node, which is empty if there is none."""
        if not self._is_running:
            return self.prompt.get(node_id, {})
        is_known = self._ask(host.HAS_NODE, node_id, otherwise=False)
        return self._ask(host.GET_NODE, node_id, otherwise={}) if is_known else {}

    def display_id(self, node_id: str) -> str:
        """Returns the node on the canvas that stands for this one, such as a loop's copy of it."""
        return str(self._ask(host.DISPLAY_ID, node_id, otherwise=node_id))

    def parent_id(self, node_id: str) -> str | None:
        """Returns the node that expanded into this one, if any did."""
        return self._ask(host.PARENT_ID, node_id, otherwise=None)

    def real_id(self, node_id: str) -> str:
        """Returns the queued node that this one was expanded from, or else the node itself."""
        return str(self._ask(host.REAL_ID, node_id, otherwise=node_id))

    def class_of(self, node_id: str) -> str:
        """Returns a node's type."""
        return str(self.node(node_id).get("class_type", ""))

    def _own_title(self, node_id: str) -> str | None:
        meta = self.node(node_id).get("_meta")
        title = meta.get("title") if isinstance(meta, dict) else None
        return title[:100] if isinstance(title, str) else None

    def _name(self, node_id: str) -> str:
        kind = self.class_of(node_id)
        return self._own_title(node_id) or str(host.NODE_TITLES.find({}).get(kind, kind))

    @cached_property
    def _names(self) -> Counter[str]:
        return Counter(map(self._name, self.queued()))

    def title_of(self, node_id: str) -> str | None:
        """Returns the title that the page sent with a node, with its id if others share that."""
        name = self._name(node_id)
        return f"{name} #{node_id}" if self._names[name] > 1 else self._own_title(node_id)

    def label(self, node_id: str) -> Message:
        """Names a node as the canvas does. With no title, it gets a new node's."""
        shown = self.display_id(node_id)
        return node_label(shown, self.class_of(shown), self.title_of(shown) or self._name(shown))

    def inputs(self, node_id: str) -> dict[str, Any]:
        """Returns a node's values and links, by name."""
        return self.node(node_id).get("inputs", {})

    def links(self, node_id: str) -> dict[str, tuple[str, int]]:
        """Returns the node and the slot behind each linked input."""
        pairs = self.inputs(node_id).items()
        return {name: (value[0], int(value[1])) for name, value in pairs if is_link(value)}

    def sources(self, node_id: str) -> list[str]:
        """Returns the nodes that are wired into this one."""
        return [source for source, _ in self.links(node_id).values()]

    def in_order(self) -> list[str]:
        """Returns the queued nodes, each after those that it needs, whether cached or not."""
        done: dict[str, str] = {}
        for node_id in (queued := self.queued()):
            bottom_up(node_id, done, self.sources, str)
        return [node_id for node_id in done if node_id in queued]

    def upstream(self, node_id: str) -> list[str]:
        """Returns the node and those before it, the nearest first, up to a limit."""
        return list(islice(reached([node_id], self.sources), MOST_NODES_SEARCHED))

    def _digest_from_known(self, node_id: str) -> str:
        inputs = {
            name: [self._digests.get(value[0]), value[1]] if is_link(value) else value
            for name, value in sorted(self.inputs(node_id).items())
        }
        kind = self.class_of(node_id)
        own = node_id if kind == SELECTOR_ID else None  # its id is in its cache key
        # An expansion may put any object in a graph, and printing a tensor is slow.
        text = json.dumps([kind, own, inputs], default=id, skipkeys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def digest(self, node_id: str) -> str:
        """Returns a key that, like ComfyUI's cache key, covers the node and all upstream."""
        return bottom_up(node_id, self._digests, self.sources, self._digest_from_known)

    def record_of(self, node_id: str) -> NodeRecord | None:
        """Returns what a node did, in this prompt or in the one whose result is cached."""
        if node_id in self.fresh or not self._remembered:
            return self.fresh.get(node_id)
        if record := self._remembered.pop(digest := self.digest(node_id), None):
            self._remembered[digest] = record  # the last to be forgotten
        return record

    def new_record(self, node_id: str) -> NodeRecord:
        """Returns the record of this prompt's run of the node."""
        if node_id not in self.fresh:
            if len(self._remembered) >= MOST_REMEMBERED:
                del self._remembered[next(iter(self._remembered))]
            self.fresh[node_id] = self._remembered[self.digest(node_id)] = NodeRecord()
        return self.fresh[node_id]

    def note_inputs(self, node_id: str, inputs: Mapping[str, Sequence[Any]]) -> None:
        """Records the lazy inputs that were never evaluated, which come as tuples."""
        skipped = [name for name in self.links(node_id) if type(inputs.get(name)) is tuple]
        if skipped:
            self.new_record(node_id).skipped = frozenset(skipped)

    def note_outputs(
        self, node_id: str, inputs: Mapping[str, Sequence[Any]], outputs: Sequence[Sequence[Any]]
    ) -> None:
        """Records which inputs came out as they went in, as any pack's switch shows its side."""
        linked = {name: inputs[name] for name in self.links(node_id) if inputs.get(name)}
        if self.class_of(node_id) in SWITCHES and inputs.get("switch"):
            # Both sides may hold one model, behind two selectors.
            sides = ["on_true" if switch else "on_false" for switch in inputs["switch"]]
            taken = [[(at(sides, place), place)] for place in range(len(outputs[0]))]
            if all(side in linked and linked[side][0] is not None for side in sides):
                self.new_record(node_id).passed = {0: taken}
                return
        if len(linked) < 2:
            return
        origins: dict[int, dict[str, int]] = {}
        for name, values in linked.items():
            for place, value in enumerate(values):
                if value is not None:
                    origins.setdefault(id(value), {}).setdefault(name, place)
        for slot, values in enumerate(outputs):
            found = [
                [
                    (name, place if at(linked[name], place) is value else first)
                    for name, first in origins.get(id(value), {}).items()
                ]
                for place, value in enumerate(values)
            ]
            if any(found):
                self.new_record(node_id).passed[slot] = found

    def note_expansion(self, node_id: str, results: Sequence[tuple[Any, Any]]) -> None:
        """Records the inner node behind each output of a node that has expanded."""
        returned = self.new_record(node_id).returned
        for subgraph, values in results:
            for slot, value in enumerate(values or ()):
                is_inner = subgraph is not None and is_link(value)
                item = Item(value[0], int(value[1]), 0) if is_inner else None
                returned.setdefault(slot, []).append(item)


LIBRARIES = "sage|flash|xformers|sparge"
# The best first. KJNodes has "disabled", and the Wan and SeedVR2 wrappers have "sdpa".
OFF = (r"sdpa", r"disabled?|off|none", r"(pytorch|torch|native|comfy)([ _]attention)?", r"eager")


def choices_of(class_type: str, name: str) -> Sequence[Any]:
    """Returns what a node's combo widget offers."""
    try:
        kind, *more = _declared_inputs(class_type)[name]
        return list(more[0]["options"] if kind == "COMBO" else kind)
    except Exception:  # it is another pack's code
        return ()


def _off_among(choices: Sequence[Any]) -> str | None:
    found = (each for off in OFF for each in choices if re.fullmatch(off, str(each), re.I))
    return next(found, None)


def how_to_turn_off(graph: Graph, node_id: str, libraries: str = LIBRARIES) -> Message:
    """Says how to turn off the nearest widget, on this node or before it, that chose a library."""
    for each in graph.upstream(node_id):
        for name, value in graph.inputs(each).items():
            if not isinstance(value, str) or not re.search("att(n|ention)", name, re.I):
                continue
            # The library may be in the name alone, as in sage_attention: auto.
            if re.search(libraries, f"{name} {value}", re.I) and not _off_among([value]):
                node = graph.label(each)
                if off := _off_among(choices_of(graph.class_of(each), name)):
                    return say("pack_option.set", name=name, node=node, value=off)
                return say("pack_option.turn_off", name=name, node=node)
    return say("pack_option.not_found")
