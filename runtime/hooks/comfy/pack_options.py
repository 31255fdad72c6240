"""Finds the widget with which another pack's node chose its attention, and what turns that off."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Any

from ....messages.message import Message, say
from .graph import Graph

LIBRARIES = "sage|flash|xformers|sparge"
# The best first. KJNodes has "disabled", and the Wan and SeedVR2 wrappers have "sdpa".
OFF = (r"sdpa", r"disabled?|off|none", r"(pytorch|torch|native|comfy)([ _]attention)?", r"eager")


def choices_of(class_type: str, name: str) -> Sequence[Any]:
    try:
        inputs = sys.modules["nodes"].NODE_CLASS_MAPPINGS[class_type].INPUT_TYPES()
        kind, *more = {**inputs.get("required", {}), **inputs.get("optional", {})}[name]
        return list(more[0]["options"] if kind == "COMBO" else kind)
    except Exception:  # it is another pack's code
        return ()


def _off_among(choices: Sequence[Any]) -> str | None:
    found = (each for off in OFF for each in choices if re.fullmatch(off, str(each), re.I))
    return next(found, None)


def how_to_turn_off(graph: Graph, node_id: str, libraries: str = LIBRARIES) -> Message:
    """A sentence, about the nearest widget that chose one of them, on this node or before it."""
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
