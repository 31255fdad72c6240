"""Finds where in a model a call is made, by walking the stack: its layer, and its model's role."""

from __future__ import annotations

import re
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

from torch.nn import Module

from ...kernels.bounded import Bounded
from ...kernels.torch_compat import MODULE_CALL, children, uncompiled
from ...messages.message import Text, say
from ..comfy import host

VAE, TEXT_ENCODER = "VAE", "text encoder"
MOST_CALLS_PER_MODULE = MOST_RECORDS = 256
_CALLS_SO_FAR = "attention_router_calls"


class Forward(NamedTuple):
    """A module that is running, and what it was called with."""

    module: Any
    classes: frozenset[str]  # the names of ComfyUI's own among its class and its bases
    inputs: dict[str, Any]


@lru_cache(maxsize=4096)
def _roles_entered_by(method: str) -> tuple[str, ...]:
    if "encode" in method or "decode" in method:
        return VAE, TEXT_ENCODER
    return (TEXT_ENCODER,) if method == "generate" else ()


def model_frames() -> list[FrameType]:
    """Lists the calls of modules, and of methods that may enter a model, innermost first.

    A forward's own frame is not among them: reading its locals would keep its tensors alive.
    """
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is MODULE_CALL or _roles_entered_by(frame.f_code.co_name):
            found.append(frame)
        frame = frame.f_back
    return found


@lru_cache(maxsize=256)
def _classes_and_parameters(kind: Any) -> tuple[frozenset[str], tuple[str, ...]]:
    own = (each.__name__ for each in kind.__mro__ if each.__module__.startswith(host.MODEL_CLASSES))
    code = getattr(kind.forward, "__code__", None)
    return frozenset(own), code.co_varnames[1 : code.co_argcount] if code else ()


def running_forwards() -> Iterator[Forward]:
    """Yields the running modules with their inputs, innermost first."""
    for frame in (each for each in model_frames() if each.f_code is MODULE_CALL):
        names, module = frame.f_locals, uncompiled(frame.f_locals["self"])
        classes, parameters = _classes_and_parameters(module.__class__)
        inputs = dict(zip(parameters, names["args"], strict=False))
        yield Forward(module, classes, inputs | names["kwargs"])


@dataclass(eq=False)
class Layer:
    """The n-th attention call in one module's forward. In a compiled model, n can be large."""

    module: weakref.ref[Module]
    model: weakref.ref[Module]
    place: int
    records: Bounded[object, Any] = field(default_factory=lambda: Bounded(MOST_RECORDS))

    @property
    def name(self) -> Text:
        """Its path in the model, as the user sees it."""
        module, model = self.module(), self.model()
        parts = model.named_modules() if model is not None else ()
        name = next((name for name, part in parts if part is module), "") or type(module).__name__
        return say("who.layer", name=name, call=self.place + 1) if self.place else name


class Layers:
    """Tells a model's layers apart, with no knowledge of the model."""

    def __init__(self) -> None:
        self._by_module: dict[int, list[Layer]] = {}

    def at(self, frames: list[FrameType]) -> Layer | None:
        """Returns the layer that these frames run, if they run any. Ask once for each call."""
        if not (frames := [each for each in frames if each.f_code is MODULE_CALL]):
            return None
        # The count lives in the frame, so that it starts anew with each forward.
        names = frames[0].f_locals
        place = names[_CALLS_SO_FAR] = names.get(_CALLS_SO_FAR, -1) + 1
        module = names["self"]
        if place >= MOST_CALLS_PER_MODULE:
            return None
        layers = self._by_module.get(id(module))
        if layers is None:
            layers = self._by_module[id(module)] = []
            weakref.finalize(module, self._by_module.pop, id(module), None)
        if place >= len(layers):
            model = weakref.ref(frames[-1].f_locals["self"])
            layers += (Layer(weakref.ref(module), model, n) for n in range(len(layers), place + 1))
        return layers[place]

    def __iter__(self) -> Iterator[Layer]:
        return (layer for layers in list(self._by_module.values()) for layer in layers)


# Each is a class's own name, or a library's family of classes, whose parts have plain names.
_CLASSES = {
    VAE: re.compile(
        r"(VAE|Vae|Auto[Ee]ncod)\w*$|(En|De)coder3[Dd]$"
        rf"|{host.VAE_CLASSES}|^diffusers\.models\.autoencoders\."
    ),
    TEXT_ENCODER: re.compile(
        r"(TextEncoder|T5Encoder|CLIPText)(Model\w*)?$"
        rf"|{host.TEXT_ENCODER_CLASSES}|^transformers\.models\.(um)?t5\."
    ),
}
_PARTS_OF_A_PIPELINE = frozenset({"vae", "unet", "dit", "transformer", "diffusion_model"})


@lru_cache(maxsize=4096)
def _role_of(kind: Any) -> str:
    if "Pipeline" in kind.__name__:
        return ""
    names = [f"{each.__module__}.{each.__name__}" for each in kind.__mro__]
    return next((role for role, known in _CLASSES.items() if any(map(known.search, names))), "")


def _role_in(frame: FrameType) -> str:
    code = frame.f_code
    if code is MODULE_CALL:
        module = uncompiled(frame.f_locals["self"])
        role = _role_of(module.__class__)
        is_pipeline = role == VAE and not _PARTS_OF_A_PIPELINE.isdisjoint(children(module))
        return "" if is_pipeline else role
    if code.co_varnames[:1] != ("self",):
        return ""
    names: Any = frame.f_locals
    role = _role_of(names.get("self").__class__)
    # Before Python 3.13 they are a copy, which would keep tensors alive past their `del`.
    if type(names) is dict and "locals" not in code.co_names:
        names.clear()
    return role if role in _roles_entered_by(code.co_name) else ""


def calling_role(node_type: str | None, frames: list[FrameType] | None = None) -> str:
    """Says whether a VAE or a text encoder is running, whichever function it calls.

    Packs such as SeedVR2 run all their models in one node, so the stack has the first word.
    """
    if role := next(filter(None, map(_role_in, model_frames() if frames is None else frames)), ""):
        return role
    if node_type and ("VAEDecode" in node_type or "VAEEncode" in node_type):
        return VAE
    return TEXT_ENCODER if node_type and "TextEncode" in node_type else ""
