"""Knows which other nodes have patched a model's attention, and what each did in a run."""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from types import FunctionType
from typing import Any

from ...messages.message import Message, Text, say
from ..doctor.tracebacks import Link
from ..routing.ledger.rows import Row
from ..system.findings import sentences
from . import host

ATTENTION = re.compile(r"(?i:att(n|ention))|(?<![a-z])sage|Sage")  # in a name
_SAVES_MEMORY = re.compile(r"low.?vram|mem(ory)?.?eff|chunk", re.I)
_CALLS_A_LAYER = "torch.nn.modules.module"
_HELPER = re.compile(r"einops|torch\.(?!nn\.modules\.)")  # torch's functions, and not its layers
DEEPEST_OPTION = 5
Values = Iterable[Iterable[Any]]  # a node's inputs or outputs, each a list
Owners = MutableMapping[Any, Text]  # the node that put each function on a model


def _functions_in(held: Any, place: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if callable(held):
        yield place, held
    elif depth < DEEPEST_OPTION and isinstance(held, dict | list):
        for key, each in list(held.items()) if isinstance(held, dict) else enumerate(held):
            yield from _functions_in(each, f"{place}/{key}", depth + 1)


def _is_a_model(value: Any) -> bool:
    return "Patcher" in type(value).__name__


def _patches_on(lists: Values) -> Iterator[tuple[str, Any]]:
    """Yields each function that the models among these values were given, with its place."""
    for value in (value for values in lists for value in values):
        # A guider, a text encoder and a VAE each hold theirs.
        held = [value] if _is_a_model(value) else getattr(value, "__dict__", {}).values()
        for model in filter(_is_a_model, held):
            for name in (host.MODEL_OPTIONS, *host.MODEL_PATCHES):
                yield from _functions_in(getattr(model, name, None))


def _plain_function(patch: Any) -> FunctionType | None:
    """Returns the function behind a method, a partial, a compiled function or an object."""
    patch = inspect.unwrap(getattr(patch, "func", patch))
    if not inspect.isroutine(patch):
        patch = getattr(patch, "forward", patch.__call__)
    patch = getattr(patch, "__func__", patch)
    return patch if isinstance(patch, FunctionType) else None


def note_patches(owners: Owners, node: Message, inputs: Values, outputs: Values) -> None:
    """Records what a node has added to a model, if it is an attention node."""
    inherited = {id(patch) for _, patch in _patches_on(inputs)}
    added = [each for each in _patches_on(outputs) if id(each[1]) not in inherited]
    if ATTENTION.search(" ".join([node.values["node_type"], *(place for place, _ in added)])):
        for _, patch in added:
            with suppress(TypeError):  # it cannot be referred to weakly
                owners.pop(patch, None)  # an equal method, of an earlier run, is about to go
                owners[patch] = node


@dataclass
class AttentionNode:
    """Another node whose functions are on the model that the running node was given."""

    label: Message
    functions: set[FunctionType] = field(default_factory=set)
    has_override: bool = False  # which the router guards
    has_own_code: bool = False  # in the model's layers, where it cannot

    @property
    def saves_memory(self) -> bool:
        """Whether its name says that the model needs more VRAM without it."""
        return bool(_SAVES_MEMORY.search(self.label.values["node_type"]))

    @property
    def way_round(self) -> Text:
        """Says how to run without it. A loader has its patch as an option."""
        kind = self.label.values["node_type"]
        if "Loader" in kind:
            return say("patch.turn_off", node=self.label)
        caveat = say("patch.if_trained") if "sparse" in kind.lower() else ""
        return sentences(say("patch.bypass", node=self.label), caveat)

    def was_miscalled(self, error: BaseException) -> bool:
        """Says whether one of its functions was given arguments that it does not take."""
        names = tuple(f"{each.__qualname__}() " for each in self.functions)
        return isinstance(error, TypeError) and str(error).startswith(names)

    def raised(self, link: Link) -> bool:
        """Says whether an error is its own, and not that of a layer which it called."""
        own = {(each.__code__.co_filename, each.__code__.co_name) for each in self.functions}
        places = [n for n, frame in enumerate(link.frames) if (frame.file, frame.function) in own]
        if not places:
            return False
        frames, modules = link.frames[places[-1] :], link.modules[places[-1] :]
        enters_a_layer = any(a == _CALLS_A_LAYER != b for a, b in pairwise(modules))
        others = (each for each in frames if each.file != frames[0].file)
        return not (enters_a_layer or any("forward" in each.function for each in others))

    def what_it_did(self, node: Text, rows: Sequence[Row]) -> Text:
        """Tells its part in the attention calls of one node, which are these rows."""
        own = [row for row in rows if row.route.caller.override == self.label]
        calls, total = (sum(row.count for row in each) for each in (own, rows))
        backends = list(dict.fromkeys(row.route.ran_on for row in own or rows))
        told: list[Text] = []
        if calls:
            told.append(say("patch.chose", calls=calls, total=total, backends=backends))
        elif total and self.has_override:
            told.append(say("patch.chose_none", total=total, backends=backends))
        if self.has_own_code:
            told.append(say("patch.own_code"))
        return sentences(say("patch.on_model", patch=self.label, node=node), *told)


def on_models(owners: Owners, inputs: Values) -> list[AttentionNode]:
    """Returns the attention nodes whose functions are still on these models."""
    found: dict[Text, AttentionNode] = {}
    for place, patch in _patches_on(inputs) if owners else ():
        with suppress(TypeError):
            if isinstance(label := owners.get(patch), Message):
                node = found.setdefault(label, AttentionNode(label))
                node.functions.update(filter(None, [_plain_function(patch)]))
                node.has_override |= (is_override := place.endswith(f"/{host.OVERRIDE}"))
                node.has_own_code |= not is_override
    return list(found.values())


def culprit(nodes: Sequence[AttentionNode], links: Sequence[Link]) -> AttentionNode | None:
    """Returns the node whose own code raised one of these errors."""
    miscalled = (node for link in links for node in nodes if node.was_miscalled(link.error))
    raising = (node for link in links for node in nodes if node.raised(link))
    return next(miscalled, None) or next(raising, None)


def file_of_attention(error: BaseException) -> str:
    """Returns the file that raised an error, if its function or class is named for attention."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not _HELPER.match(str(frame.f_globals.get("__name__"))):
            name = f"{frame.f_code.co_name} {type(frame.f_locals.get('self')).__name__}"
            return frame.f_code.co_filename if ATTENTION.search(name) else ""
    return ""
