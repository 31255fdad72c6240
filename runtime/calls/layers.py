"""Tells a model's layers apart, with no knowledge of the model."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.nn import Module

from ...kernels.bounded import Bounded
from ...messages.message import Text, say
from .forwards import module_frames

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
        module, model = self.module(), self.model()
        parts = model.named_modules() if model is not None else ()
        name = next((name for name, part in parts if part is module), "") or type(module).__name__
        return say("who.layer", name=name, call=self.place + 1) if self.place else name


class Layers:
    def __init__(self) -> None:
        self._by_module: dict[int, list[Layer]] = {}

    def current(self) -> Layer | None:
        """Ask once for each call. None where no module is running."""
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
