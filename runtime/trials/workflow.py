"""Reads a user's prompt: what samples, what patches attention, and what shows the result."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from ...messages.message import Message, say
from ..comfy import host
from ..comfy.graph import (
    LIBRARIES,
    Graph,
    bottom_up,
    choices_of,
    is_link,
    node_class,
    output_types,
    reached,
)
from ..comfy.selectors import WILDCARDS, Selectors, carries_model
from ..system.settings import COMPARE_ID, REPORTING_IDS, SELECTOR_ID

MOST_OUTPUTS = 4
PICTURES, SOUND = ("IMAGE", "VIDEO"), "AUDIO"
MEDIA = (*PICTURES, SOUND)
RENDERED = {"LATENT", "MASK", *MEDIA}
# A sampler's model, or a bundle that holds it.
SAMPLED = re.compile(r"(?!.*UPSCALE_MODEL).*MODEL|GUIDER|SEEDVR2_DIT|.*PIPE.*")
# Nodes that only swap the kernel. One that steers the picture through attention must stay.
_KERNEL_PATCH = re.compile(
    r"(sage|flash|sparse|sol|spark|radial|nabla)[ _]?att|sparge|attentionbackend", re.I
)
# Sparse attention that a model may have been trained for, and the methods that need no training.
_TRAINED_SPARSE = re.compile(r"(?i:sparse_?att|nabla)|(?<![A-Za-z])(vsa|sla)(?![a-z])|VSA|SLA")
_UNTRAINED = "sol-attn"
FILE_INPUTS = {"filename_prefix", "output_path", "save_path", "output_dir"}
_SIGN_IN = re.compile("auth_token_comfy_org|api_?key", re.I)
Link = tuple[str, int]
Nodes = dict[str, dict[str, Any]]  # a prompt in the API's form


class Output(NamedTuple):
    """What one node would have saved or shown."""

    node: str
    picture: Link | None
    sound: Link | None = None
    fps: Any = None  # a number or a link


class Learnt(NamedTuple):
    """What earlier runs showed of nodes that their wires and names do not give away."""

    attending: set[str]  # they made large calls, as a sampler with no wire for a model does
    patching: set[str]  # they only swapped the kernel
    trained_sparse: set[str]  # their checkpoint or LoRA asked for a sparse kernel


def declared_inputs(class_type: str) -> dict[str, str]:
    """Gives the type of each of a node's inputs."""
    inputs = node_class(class_type).INPUT_TYPES()
    declared = {**inputs.get("required", {}), **inputs.get("optional", {})}
    return {name: str(each[0]) for name, each in declared.items()}


def is_paid(class_type: str, inputs: Iterable[str]) -> bool:
    """Says whether a node calls a paid service, by ComfyUI's sign-in or with a key of its own."""
    node = node_class(class_type)
    modules = f"{getattr(node, host.NODES_MODULE, '')} {node.__module__}"
    names = " ".join([*inputs, str(node.INPUT_TYPES().get("hidden", ""))])
    return bool(
        getattr(node, host.PAID_FLAG, False)
        or host.PAID_PACKAGE in modules
        or _SIGN_IN.search(names)
    )


class Workflow:
    """A prompt, with the outputs that its trials compare and the nodes that those need."""

    def __init__(
        self, nodes: Nodes, endings: Collection[str], learnt: Learnt, looped: Collection[str] = ()
    ) -> None:
        """`endings` are its valid output nodes, and `looped` the nodes inside its loops."""
        self.nodes, self.graph = nodes, Graph(nodes, {})
        self.learnt = learnt
        self._kinds: dict[Link, str] = {}
        self._users: dict[str, list[tuple[str, int]]] = {}  # each with the slot that it takes
        for each in nodes:
            for source, slot in self.graph.links(each).values():
                self._users.setdefault(source, []).append((each, slot))
        used = self.upstream(endings)
        samplers = [x for x in nodes if x in used and self._samples(x, x in learnt.attending)]
        affected = self.downstream(samplers) & used
        # The gate is what stops a paid node. This only makes what goes into one an output.
        self.paid = [x for x in nodes if x in used and is_paid(*self._class_and_inputs(x))]
        paid_after = [each for each in self.paid if each in affected]
        ends = [x for x in nodes if x in affected and (x in endings or x in paid_after)]
        # ComfyUI refuses a prompt with a wire that leaves a loop.
        comparable = affected.difference(self.downstream(paid_after), looped)
        self.outputs = self._outputs(ends, comparable, samplers)
        links = (link for each in self.outputs for link in (each.picture, each.sound) if link)
        self.needed = self.upstream(source for source, _ in links)
        self.needed -= self.downstream(paid_after)
        self.samplers = [each for each in samplers if each in self.needed]
        self.rerun = self.downstream(self.samplers) & self.needed
        self._ends, selectors = ends, Selectors(self.graph, output_types)
        self.selections = {each: selectors.of(each) for each in self.samplers}

    def upstream(self, start: Iterable[str]) -> set[str]:
        return {*reached(start, self.graph.sources)}

    def downstream(self, start: Iterable[str]) -> set[str]:
        return {*reached(start, self.users_of)}

    def labels(self, node_ids: Collection[str]) -> list[Message]:
        """Names these nodes. Several are numbered, since two samplers often share a title."""
        found = {each: self.graph.label(each) for each in self.nodes if each in node_ids}
        numbered = [say("search.numbered", node=label, number=x) for x, label in found.items()]
        return numbered if len(found) > 1 else list(found.values())

    def _class_and_inputs(self, node_id: str) -> tuple[str, Iterable[str]]:
        return self.graph.class_of(node_id), self.graph.inputs(node_id)

    def _gives(self, node_id: str) -> list[str]:
        return output_types(self.graph.class_of(node_id))

    def _kind_from_known(self, link: Link) -> str:
        kind = "".join(self._gives(link[0])[link[1] : link[1] + 1])
        if kind not in WILDCARDS:
            return kind
        inner = (self._kinds.get(each, "") for each in self.graph.links(link[0]).values())
        return next((each for each in inner if each in MEDIA or carries_model(each)), kind)

    def kinds(self, node_id: str) -> dict[str, str]:
        """Returns the type of each linked input. A switch or a selector gives what it was given."""

        def needs(link: Link) -> Iterable[Link]:
            return self.graph.links(link[0]).values()

        found = {}
        for name, link in self.graph.links(node_id).items():
            found[name] = bottom_up(link, self._kinds, needs, self._kind_from_known)
            if found[name] in WILDCARDS:
                found[name] = declared_inputs(self.graph.class_of(node_id)).get(name, "*")
        return found

    def _model_inputs(self, node_id: str) -> list[str]:
        return [name for name, kind in self.kinds(node_id).items() if SAMPLED.fullmatch(kind)]

    def _samples(self, node_id: str, has_attended: bool) -> bool:
        makes_media = {"LATENT", *MEDIA} & {*self._gives(node_id)}
        return bool(makes_media and (has_attended or self._model_inputs(node_id)))

    def socket_of(self, sampler: str) -> str | None:
        """Returns the input that a sampler's selector is wired into, if any will do."""
        if sampler in self.learnt.trained_sparse:
            return None  # a selector would take the model's own attention from it
        others = (name for name, kind in self.kinds(sampler).items() if not carries_model(kind))
        return next(iter(self._model_inputs(sampler) or others), None)

    def _shown_by(self, node_id: str) -> Iterator[Output]:
        links, kinds = self.graph.links(node_id), self.kinds(node_id)
        inputs = self.graph.inputs(node_id)
        sound = next((links[name] for name in links if kinds[name] == SOUND), None)
        pictures = [links[name] for name in links if kinds[name] in PICTURES]
        for picture in pictures:
            yield Output(node_id, picture, sound, inputs.get("fps", inputs.get("frame_rate")))
        if sound and not pictures:
            yield Output(node_id, None, sound)

    def _outputs(self, ends: list[str], affected: set[str], samplers: list[str]) -> list[Output]:
        """Lists each output once: what is saved before previews, and the later stage first."""

        def rank(output: Output) -> tuple[bool, bool, int]:
            is_saved = self.graph.inputs(output.node).keys() & FILE_INPUTS
            return not output.picture, not is_saved, -len(self.upstream([output.node]))

        shown = [x for each in ends if each not in samplers for x in self._shown_by(each)]
        shown = shown or [  # a sampler that shows its own result
            Output(each, (each, self._gives(each).index("IMAGE")))
            for each in ends
            if "IMAGE" in self._gives(each)
        ]
        found: list[Output] = []
        for output in sorted(shown, key=rank):
            main = output.picture or output.sound
            is_new = not any(main in (each.picture, each.sound) for each in found)
            if main and is_new and main[0] in affected:
                found.append(output)
        return found[:MOST_OUTPUTS]

    def bypass_map(self, node_id: str) -> dict[int, Link] | None:
        """Maps each output in use to the input that would take its place in a bypass."""
        links, gives = self.graph.links(node_id), self._gives(node_id)
        if self.graph.class_of(node_id) == SELECTOR_ID:
            return {0: links["value"]}
        by_kind = {kind: links[name] for name, kind in reversed(self.kinds(node_id).items())}
        slots = {slot for _, slot in self._users.get(node_id, ()) if slot < len(gives)}
        if len(gives) == 1 and gives[0] in WILDCARDS and len(links) == 1:
            return {0: next(iter(links.values()))}
        if all(gives[slot] in by_kind for slot in slots):
            return {slot: by_kind[gives[slot]] for slot in slots}
        return None

    def users_of_model(self, node_id: str) -> set[str]:
        """Finds the nodes that render with the model, or the VAE, that this node gives."""
        is_selector = self.graph.class_of(node_id) == SELECTOR_ID
        carries = carries_model if is_selector else SAMPLED.fullmatch

        def users(source: str) -> Iterator[str]:
            for user, _ in self._users.get(source, ()):
                links, kinds = self.graph.links(user), self.kinds(user)
                if any(links[name][0] == source and carries(kinds[name]) for name in links):
                    yield user

        return {each for each in reached([node_id], users) if RENDERED & {*self._gives(each)}}

    def users_of(self, node_id: str) -> set[str]:
        return {user for user, _ in self._users.get(node_id, ())}

    @cached_property
    def sparse_patches(self) -> list[str]:
        """The nodes that give a model sparse attention that it may be trained for. They stay."""
        return [
            each
            for each in self.nodes
            if each in self.needed
            and each not in self.samplers
            and _TRAINED_SPARSE.search(self.graph.class_of(each))
            and _UNTRAINED not in self.graph.inputs(each).values()
            and self._model_inputs(each)
        ]

    @property
    def trained_sparse(self) -> set[str]:
        """The samplers whose model keeps its own sparse attention in every trial."""
        found = self.learnt.trained_sparse.union(*map(self.users_of_model, self.sparse_patches))
        return found.intersection(self.samplers)

    @cached_property
    def patches(self) -> list[str]:
        """The nodes that would outrank a selector, and selectors that make a VAE inexact."""

        def is_in_the_way(node_id: str) -> bool:
            kind, inputs = self.graph.class_of(node_id), self.graph.inputs(node_id)
            if kind == SELECTOR_ID:
                is_on_vae = self.kinds(node_id).get("value", "").endswith("VAE")
                return is_on_vae and inputs.get("backend") not in ("sdpa", "auto", "fastest")
            is_one = _KERNEL_PATCH.search(kind) or node_id in self.learnt.patching
            is_one = is_one and node_id not in self.sparse_patches
            return bool(is_one and self._model_inputs(node_id) and self.bypass_map(node_id))

        return [each for each in self.nodes if each in self.needed and is_in_the_way(each)]

    @cached_property
    def options(self) -> list[tuple[str, str, str]]:
        """Lists each patch that is a loader's widget: the node, the widget, its value for off."""
        found = []
        for each in self.needed.difference(self.patches):
            for name, value in self.graph.inputs(each).items():
                if "MODEL" in self._gives(each) and re.search("att(n|ention)", name, re.I):
                    choices = choices_of(self.graph.class_of(each), name)
                    off = next((x for x in choices if x in ("disabled", "none", "off")), value)
                    is_on = off != value and not _TRAINED_SPARSE.search(str(value))
                    if is_on and re.search(LIBRARIES, f"{name} {choices}", re.I):
                        found.append((each, name, off))
        return found

    def loads_a_model(self, node_id: str) -> bool:
        return any(map(SAMPLED.fullmatch, self._gives(node_id))) and not any(
            self._model_inputs(node_id)
        )

    def warnings(self) -> Iterator[Message]:
        """Says what the user must know, before anything runs and beside the result."""
        if before := [each for each in self.paid if each in self.needed]:
            yield say("search.paid_before", nodes=self.labels(before))
        if others := [each for each in self.paid if each not in self.needed]:
            yield say("search.paid_after", nodes=self.labels(others))
        seen = {link for each in self.outputs for link in (each.picture, each.sound)}
        unseen = [
            each
            for each in self._ends
            if each not in (*self.needed, *self.paid)
            and self.graph.class_of(each) not in (COMPARE_ID, *REPORTING_IDS)
            and not seen & {*self.graph.links(each).values()}
        ]
        if unseen:
            yield say("search.not_compared", nodes=self.labels(unseen))
        if self.trained_sparse:
            nodes = self.labels({*self.sparse_patches, *self.learnt.trained_sparse} & self.needed)
            yield say("search.trained_sparse", nodes=nodes)
        wireable = set(self.samplers) - self.learnt.trained_sparse
        if unwired := [each for each in wireable if not self.socket_of(each)]:
            yield say("search.no_socket", nodes=self.labels(unwired))


def but_for_seeds(nodes: Nodes) -> dict[str, Any]:
    """Two prompts that agree in this make the same attention calls."""
    return {
        node_id: (
            node.get("class_type"),
            {
                name: value
                for name, value in node.get("inputs", {}).items()
                if "seed" not in name or is_link(value)
            },
        )
        for node_id, node in nodes.items()
    }
