"""Finds the selector that governs a node, from the queued graph alone."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...calls.scope import Choice
from ...system import settings
from ...system.names import ON_UNSUPPORTED, SELECTOR_ID

WIDGETS = {
    "backend": "auto",
    "on_unsupported": "fallback",
    "start_percent": 0.0,
    "end_percent": 1.0,
}
WILDCARDS = ("*", "COMFY_MATCHTYPE_V3")
CARRIERS = ("CLIP", "CLIP_VISION", "GUIDER", "CONTROL_NET", "AUDIO_ENCODER")
MOST_REMEMBERED = 1024

Link = tuple[str, int]


def carries_model(kind: str) -> bool:
    return kind in CARRIERS or kind.startswith("SEEDVR2_") or kind.endswith(("MODEL", "VAE"))


def parse_choice(values: Mapping[str, Any], source: str) -> Choice:
    """Raises ValueError with the cause."""
    backend, on_unsupported, start, end = (
        values.get(name, usual) for name, usual in WIDGETS.items()
    )
    if on_unsupported not in ON_UNSUPPORTED:
        raise ValueError(f"on_unsupported is {on_unsupported!r:.60}, but must be fallback or error")
    if not 0 <= float(start) <= float(end) <= 1:
        raise ValueError(f"start_percent {start} and end_percent {end} must rise, within 0 to 1")
    window = (float(start), float(end))
    return Choice(settings.parse("backend", backend), source, on_unsupported == "error", window)


def _is_link(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)


class Graph:
    def __init__(
        self,
        prompt: Any,
        output_types: Callable[[str], Sequence[str]],
        linked_values: dict[str, dict[str, Any]],
    ) -> None:
        """`linked_values` outlives the graph, and remember() adds to it."""
        self._linked_values = linked_values
        self.prompt, self.output_types = prompt, output_types
        self._types: dict[Link, str] = {}
        self._digests: dict[str, str] = {}

    def _node(self, node_id: str) -> dict[str, Any]:
        return self.prompt.get_node(node_id) if self.prompt.has_node(node_id) else {}

    def class_of(self, node_id: str) -> str | None:
        return self._node(node_id).get("class_type")

    def _links(self, node_id: str) -> list[Link]:
        inputs = self._node(node_id).get("inputs", {})
        if self.class_of(node_id) == SELECTOR_ID:
            inputs = {"value": inputs.get("value")}
        elif self.class_of(node_id) == "ComfySwitchNode" and isinstance(inputs.get("switch"), bool):
            inputs = {"taken": inputs.get("on_true" if inputs["switch"] else "on_false")}
        return [(value[0], int(value[1])) for value in inputs.values() if _is_link(value)]

    def _type_of(self, link: Link) -> str:
        """A wildcard output carries what went into its node."""
        if link not in self._types:
            kinds = self.output_types(self.class_of(link[0]) or "")
            kind = self._types[link] = kinds[link[1]] if link[1] < len(kinds) else ""
            if kind in WILDCARDS:
                incoming = map(self._type_of, self._links(link[0]))
                self._types[link] = next(filter(carries_model, incoming), kind)
        return self._types[link]

    def _onward(self, link: Link) -> list[Link]:
        """A LoRA loader's MODEL comes from its MODEL input, not from its CLIP."""
        carriers = [inner for inner in self._links(link[0]) if carries_model(self._type_of(inner))]
        return [
            inner for inner in carriers if self._type_of(inner) == self._type_of(link)
        ] or carriers

    def _nearest_selector(self, node_id: str) -> str | None:
        level = sorted(
            self._links(node_id), key=lambda link: not carries_model(self._type_of(link))
        )
        seen = set(level)
        while level:
            for source, _ in level:
                if self.class_of(source) == SELECTOR_ID:
                    return source
            carriers = [link for link in level if carries_model(self._type_of(link))]
            onward = dict.fromkeys(inner for link in carriers for inner in self._onward(link))
            level = [link for link in onward if link not in seen]
            seen.update(level)
        return None

    def _digest(self, value: Any) -> str:
        """Of a value, or of everything upstream of a link."""
        if not _is_link(value):
            return json.dumps(value, default=repr)
        if value[0] not in self._digests:
            inputs = sorted(self._node(value[0]).get("inputs", {}).items())
            text = repr(
                (self.class_of(value[0]), [(name, self._digest(inner)) for name, inner in inputs])
            )
            self._digests[value[0]] = hashlib.sha256(text.encode()).hexdigest()
        return f"{self._digests[value[0]]}:{value[1]}"

    def _links_key(self, selector: str) -> str | None:
        inputs = self._node(selector).get("inputs", {})
        linked = [
            (name, self._digest(inputs[name])) for name in WIDGETS if _is_link(inputs.get(name))
        ]
        return repr(linked) if linked else None

    def remember(self, selector: str, values: Mapping[str, Any]) -> None:
        if key := self._links_key(selector):
            if len(self._linked_values) >= MOST_REMEMBERED:
                del self._linked_values[next(iter(self._linked_values))]
            inputs = self._node(selector)["inputs"]
            self._linked_values[key] = {
                name: values[name] for name in WIDGETS if _is_link(inputs.get(name))
            }

    def choice_for(self, node_id: str | None) -> Choice | None:
        while node_id is not None:
            if selector := self._nearest_selector(node_id):
                linked = self._linked_values.get(self._links_key(selector) or "", {})
                return parse_choice(
                    {**self._node(selector)["inputs"], **linked}, f"selector {selector}"
                )
            node_id = self.prompt.get_parent_node_id(node_id)  # of a node that was expanded
        return None
