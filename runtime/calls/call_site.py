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


class Forward(NamedTuple):
    """A module that is running, and what it was called with."""

    module: Any
    classes: frozenset[str]  # the names of ComfyUI's own among its class and its bases
    inputs: dict[str, Any]


def module_frames() -> Iterator[FrameType]:
    """Yields the frame of each running module's call, innermost first.

    Only these frames' locals are read: reading a forward's would keep its tensors alive past their
    `del`.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is MODULE_CALL:
            yield frame
        frame = frame.f_back


@lru_cache(maxsize=256)
def _classes_and_parameters(kind: Any) -> tuple[frozenset[str], tuple[str, ...]]:
    own = (each.__name__ for each in kind.__mro__ if each.__module__.startswith(host.MODEL_CLASSES))
    code = getattr(kind.forward, "__code__", None)
    return frozenset(own), code.co_varnames[1 : code.co_argcount] if code else ()


def running_forwards() -> Iterator[Forward]:
    """Yields the running modules with their inputs, innermost first."""
    for frame in module_frames():
        names, module = frame.f_locals, uncompiled(frame.f_locals["self"])
        classes, parameters = _classes_and_parameters(module.__class__)
        inputs = dict(zip(parameters, names["args"], strict=False))
        yield Forward(module, classes, inputs | names["kwargs"])


MOST_CALLS_PER_MODULE = MOST_RECORDS = 256
_CALLS_SO_FAR = "attention_router_calls"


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

    def current(self) -> Layer | None:
        """Returns the running layer, or None outside any module. Ask once for each call."""
        frames = module_frames()
        if (frame := next(frames, None)) is None:
            return None
        # The count lives in the frame, so that it starts anew with each forward.
        names = frame.f_locals
        place = names[_CALLS_SO_FAR] = names.get(_CALLS_SO_FAR, -1) + 1
        module = names["self"]
        if place >= MOST_CALLS_PER_MODULE:
            return None
        layers = self._by_module.get(id(module))
        if layers is None:
            layers = self._by_module[id(module)] = []
            weakref.finalize(module, self._by_module.pop, id(module), None)
        if place >= len(layers):
            model = weakref.ref([frame, *frames][-1].f_locals["self"])
            layers += (Layer(weakref.ref(module), model, n) for n in range(len(layers), place + 1))
        return layers[place]

    def __iter__(self) -> Iterator[Layer]:
        return (layer for layers in list(self._by_module.values()) for layer in layers)


VAE, TEXT_ENCODER = "VAE", "text encoder"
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


@lru_cache(maxsize=4096)
def _roles_entered_by(method: str) -> tuple[str, ...]:
    if "encode" in method or "decode" in method:
        return VAE, TEXT_ENCODER
    return (TEXT_ENCODER,) if method == "generate" else ()


def _self_of(frame: FrameType) -> Any:
    names = frame.f_locals
    owner = names.get("self")
    # Before Python 3.13 they are a copy, which would keep tensors alive past their `del`.
    if owner is not None and type(names) is dict and "locals" not in frame.f_code.co_names:
        names.clear()
    return owner


def _role_in(frame: FrameType) -> str:
    code = frame.f_code
    if code is MODULE_CALL:
        module = uncompiled(frame.f_locals["self"])
        role = _role_of(module.__class__)
        is_pipeline = role == VAE and not _PARTS_OF_A_PIPELINE.isdisjoint(children(module))
        return "" if is_pipeline else role
    if (roles := _roles_entered_by(code.co_name)) and code.co_varnames[:1] == ("self",):
        role = _role_of(_self_of(frame).__class__)
        return role if role in roles else ""
    return ""


def calling_role(node_type: str | None) -> str:
    """Says whether a VAE or a text encoder is running, whichever function it calls.

    Packs such as SeedVR2 run all their models in one node, so the stack has the first word.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if (code is MODULE_CALL or _roles_entered_by(code.co_name)) and (role := _role_in(frame)):
            return role
        frame = frame.f_back
    if node_type and ("VAEDecode" in node_type or "VAEEncode" in node_type):
        return VAE
    return TEXT_ENCODER if node_type and "TextEncode" in node_type else ""
