"""Reads a user's prompt: what samples, what patches attention, and what shows the result."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from ...messages.message import Message, Text, say
from ..calls.choice import Choice
from ..comfy import host
from ..comfy.graph import (
    LIBRARIES,
    Graph,
    Item,
    choices_of,
    input_types,
    node_class,
    output_types,
    reached,
)
from ..comfy.remembered import Remembered
from ..comfy.selectors import MEDIA, SAMPLED, WILDCARDS, Selectors, carries_model
from ..routing.ledger.run import Run
from ..system.settings import COMPARE_ID, REPORTING_IDS, SELECTOR_ID

MOST_OUTPUTS = 4
*PICTURES, SOUND = MEDIA
RENDERED = {"LATENT", "MASK", *MEDIA}
# A depth model or a conditioning node also takes a model, but has none of these.
_SAMPLES = re.compile("sampler|seed|steps", re.I)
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


def is_paid(class_type: str, inputs: Iterable[str]) -> bool:
    """Says whether a node calls a paid service, by ComfyUI's sign-in or with a key of its own."""
    if (node := node_class(class_type)) is None:
        return False
    modules = f"{getattr(node, host.NODES_MODULE, '')} {node.__module__}"
    names = " ".join([*inputs, str(node.INPUT_TYPES().get("hidden", ""))])
    is_comfyuis = getattr(node, host.PAID_FLAG, False) or host.PAID_PACKAGE in modules
    return bool(is_comfyuis or _SIGN_IN.search(names))


class Workflow:
    """A prompt, with the outputs that its trials compare and the nodes that those need."""

    def __init__(
        self,
        nodes: Nodes,
        endings: Collection[str],
        learnt: Learnt,
        looped: Collection[str] = (),
        last_id: object = None,
        left_out: Collection[str] = (),
    ) -> None:
        """`endings` are its valid output nodes, and `looped` the nodes inside its loops.

        `last_id` is the highest on the canvas, and `left_out` the samplers that stay as they are.
        """
        graph = Graph(nodes, {})
        self.nodes, self.graph, self.learnt = nodes, graph, learnt
        self._endings, self.looped, self.left_out = list(endings), list(looped), list(left_out)
        self._last_id = last_id if type(last_id) is int else 0
        self.choices: dict[str, Choice | None] = {}  # by stage, once they are noted
        self.terms: dict[str, list[object] | None] = {}  # of those, in the form that is stored
        self.selectors = Selectors(graph, output_types)
        self._users: dict[str, list[tuple[str, int]]] = {}  # each with the slot that it takes
        for each in nodes:
            for source, slot in graph.links(each).values():
                self._users.setdefault(source, []).append((each, slot))
        used = self.upstream(endings)
        self.stages = [x for x in nodes if x in used and self._samples(x, x in learnt.attending)]
        samplers = [each for each in self.stages if each not in left_out]
        affected = self.downstream(samplers) & used
        # The gate is what stops a paid node. This only makes what goes into one an output.
        self.paid = [x for x in nodes if x in used and is_paid(graph.class_of(x), graph.inputs(x))]
        paid_after = [each for each in self.paid if each in affected]
        self._ends = [x for x in nodes if x in affected and (x in endings or x in paid_after)]
        # ComfyUI refuses a prompt with a wire that leaves a loop.
        comparable = affected.difference(self.downstream(paid_after), looped)
        self.outputs = self._outputs(self._ends, comparable, self.stages)
        links = (link for each in self.outputs for link in (each.picture, each.sound) if link)
        self.needed = self.upstream(source for source, _ in links) - self.downstream(paid_after)
        self.samplers = [each for each in samplers if each in self.needed]
        self.rerun = self.downstream(self.samplers) & self.needed
        self.timed = self.downstream(self.stages) & self.needed
        self.shows_on_the_way = self.rerun.intersection(endings).difference(self.stages)

    def stored(self) -> dict[str, Any]:
        """Gives what `from_stored` needs, in a form that JSON can hold."""
        given = [self._endings, self.looped, self._last_id, self.left_out]
        learnt = [sorted(each) for each in self.learnt]
        return {"prompt": self.nodes, "learnt": learnt, "given": given, "terms": self.terms}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Workflow:
        """Undoes `stored`."""
        endings, *others = stored["given"]
        workflow = cls(stored["prompt"], endings, Learnt(*map(set, stored["learnt"])), *others)
        workflow.terms = stored["terms"]
        return workflow

    def note_choices(self, remembered: Remembered) -> None:
        """Works out each stage's present setting: its selector's, or the one for its model."""
        self.choices = {x: remembered.choice_for(self.selectors.of(x)) for x in self.stages}
        self.terms = {x: [*each.terms] if each else None for x, each in self.choices.items()}

    def selector_id(self, sampler: str, turn: int) -> str:
        """Gives the id of a sampler's new selector, which is in the key of ComfyUI's cache.

        A node in a subgraph runs as "12:4", and its number is the same in each use of that.
        """
        numbers = [int(x) for each in self.nodes for x in re.findall("[0-9]{1,12}", each)]
        path, colon, own = sampler.rpartition(":")
        place = [each.rpartition(":")[2] for each in self.stages].index(own)
        return f"{path}{colon}{max(self._last_id, *numbers, 0) + turn * len(self.stages) + place}"

    def outranking(self, models: Collection[str]) -> set[str]:
        """Finds the nodes that outrank a setting that is remembered for these model files."""
        stages = [x for x in self.stages if not self.selectors.of(x).models.isdisjoint(models)]
        found = {x for x in self.in_the_way if not self.users_of_model(x).isdisjoint(stages)}
        selectors = (x for x in self.upstream(stages) if self.graph.class_of(x) == SELECTOR_ID)
        selected = {each for each in stages if self.selectors.of(each).main}
        found |= {x for x in selectors if selected & (self.users_of_model(x) | self.users_of(x))}
        return found

    def require_searchable(self, broken: Text) -> None:
        """Raises ValueError with the cause, if there is nothing to search.

        `broken` says why ComfyUI would pass over some of its outputs.
        """
        if self.stages and len(self.stages) == len(self.left_out):
            raise ValueError(say("search.all_left_out"))
        if not self.outputs:
            has_sampler = any(self._samples(each, False) for each in self.nodes)
            usual = say("search.no_output") if has_sampler else say("search.no_sampler")
            raise ValueError(broken or usual)
        for each in self.in_the_way:
            if kept := self.users_of_model(each).intersection(self.left_out):
                patch = self.labels([each])
                raise ValueError(say("search.stage_shared", patch=patch, nodes=self.labels(kept)))

    def upstream(self, start: Iterable[str]) -> set[str]:
        return {*reached(start, self.graph.sources)}

    def downstream(self, start: Iterable[str]) -> set[str]:
        return {*reached(start, self.users_of)}

    @property
    def in_the_way(self) -> tuple[str, ...]:
        """The nodes that set attention themselves, by a patch or by an option."""
        return (*self.patches, *(node_id for node_id, *_ in self.options))

    def labels(self, node_ids: Collection[str]) -> list[Message]:
        """Names these nodes, in the workflow's order."""
        return [self.graph.label(each) for each in self.nodes if each in node_ids]

    def _gives(self, node_id: str) -> list[str]:
        return output_types(self.graph.class_of(node_id))

    def kinds(self, node_id: str) -> dict[str, str]:
        """Returns the type of each linked input: what its wire carries, or else what it takes."""
        found = {}
        for name, link in self.graph.links(node_id).items():
            found[name] = "*"
            with suppress(ValueError):  # a bad selector matters only before a sampler
                found[name] = self.selectors.on(Item(*link, 0)).kind
            if found[name] in WILDCARDS:
                found[name] = input_types(self.graph.class_of(node_id)).get(name, "*")
        return found

    def _model_inputs(self, node_id: str) -> list[str]:
        return [name for name, kind in self.kinds(node_id).items() if SAMPLED.fullmatch(kind)]

    def _samples(self, node_id: str, has_attended: bool) -> bool:
        makes_media = {"LATENT", *MEDIA} & {*self._gives(node_id)}
        has_model = has_attended or self._model_inputs(node_id)
        names = " ".join([self.graph.class_of(node_id), *self.graph.inputs(node_id)])
        return bool(makes_media and has_model and _SAMPLES.search(names))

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
            for user in self.users_of(source):
                links, kinds = self.graph.links(user), self.kinds(user)
                if any(links[name][0] == source and carries(kinds[name]) for name in links):
                    yield user

        return {each for each in reached([node_id], users) if RENDERED & {*self._gives(each)}}

    def users_of(self, node_id: str) -> set[str]:
        return {user for user, _ in self._users.get(node_id, ())}

    @cached_property
    def sparse_patches(self) -> list[str]:
        """The nodes that give a model sparse attention that it may be trained for. They stay."""
        graph, others = self.graph, self.needed.difference(self.samplers)
        named = (x for x in self.nodes if x in others and _TRAINED_SPARSE.search(graph.class_of(x)))
        trained = (each for each in named if _UNTRAINED not in graph.inputs(each).values())
        return list(filter(self._model_inputs, trained))

    @property
    def trained_sparse(self) -> set[str]:
        """The samplers whose model keeps its own sparse attention in every trial."""
        found = self.learnt.trained_sparse.union(*map(self.users_of_model, self.sparse_patches))
        return found.intersection(self.samplers)

    def learn_trained_sparse(self, run: Run) -> bool:
        """Notes the samplers whose checkpoint or LoRA asked for a sparse kernel in this run.

        Returns whether all of them were known.
        """
        rows = run.including_cached().rows
        found = {str(row.node[0]) for row in rows if row.route.caller.prefers_sparse}
        fresh = found.intersection(self.samplers) - self.learnt.trained_sparse
        self.learnt.trained_sparse.update(fresh)
        return not fresh

    def _is_searched(self, node_id: str) -> bool:
        """Says whether a node's model serves more than the stages that are left out."""
        return not (self.left_out and self.users_of_model(node_id) <= {*self.left_out})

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

        found = (each for each in self.nodes if each in self.needed and is_in_the_way(each))
        return list(filter(self._is_searched, found))

    @cached_property
    def options(self) -> list[tuple[str, str, str]]:
        """Lists each patch that is a loader's widget: the node, the widget, its value for off."""
        found = []
        for each in filter(self._is_searched, sorted(self.needed.difference(self.patches))):
            for name, value in self.graph.inputs(each).items():
                if "MODEL" in self._gives(each) and re.search("att(n|ention)", name, re.I):
                    choices = choices_of(self.graph.class_of(each), name)
                    off = next((x for x in choices if x in ("disabled", "none", "off")), value)
                    is_on = off != value and not _TRAINED_SPARSE.search(str(value))
                    if is_on and re.search(LIBRARIES, f"{name} {choices}", re.I):
                        found.append((each, name, off))
        return found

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
