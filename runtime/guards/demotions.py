"""Pairings of a backend and a class of shape that went wrong, and are not tried again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...kernels.bounded import Bounded
from ...kernels.contract import Kernel
from ...kernels.signature import Signature
from ...messages.message import Text
from ..system.findings import log

MOST_DEMOTIONS = 512


@dataclass(frozen=True)
class Demotion:
    backend: str
    call: Text
    reason: Text
    by_data: bool = False  # the kernel ran, but these values defeated it
    layers: tuple[Text, ...] = ()  # empty where it holds for all of them


def pairing(kernel: Kernel, signature: Signature) -> tuple[object, ...]:
    return kernel.name, signature.shape_class


def _log(demotion: Demotion) -> None:
    where = " in ".join(map(str, (demotion.call, *demotion.layers)))
    log.warning(
        "Attention Router: %s no longer runs %s: %s", demotion.backend, where, demotion.reason
    )


class Demotions:
    """They last until they are cleared, or the process ends.

    The policy routes around a kernel that is barred. Data that defeats one lossy kernel would
    defeat the next, so those layers stay on their plan, and take its exact candidate.
    """

    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._barred: Bounded[object, Demotion] = Bounded(MOST_DEMOTIONS)
        self._in_layers: Bounded[object, Demotion] = Bounded(MOST_DEMOTIONS)

    def find(self, kernel: Kernel, signature: Signature) -> Demotion | None:
        return self._barred.get(pairing(kernel, signature))

    def has_layers(self, kernel: Kernel, signature: Signature) -> bool:
        return pairing(kernel, signature) in self._in_layers

    def bar(
        self, kernel: Kernel, signature: Signature, reason: Text, by_data: bool = False
    ) -> None:
        if (key := pairing(kernel, signature)) not in self._barred:
            self._barred[key] = Demotion(kernel.name, signature.as_message(), reason, by_data)
            self._in_layers.pop(key, None)
            _log(self._barred[key])
        self._changed()

    def add_layer(
        self, kernel: Kernel, signature: Signature, reason: Text, layer: Text | None
    ) -> Demotion:
        """With no layer, it is for the calls that no module makes."""
        key, layers = pairing(kernel, signature), () if layer is None else (layer,)
        demotion = Demotion(kernel.name, signature.as_message(), reason, True, layers)
        if known := self._in_layers.get(key):
            all_layers = tuple(dict.fromkeys(known.layers + layers))
            self._in_layers[key] = replace(known, layers=all_layers)
        elif key not in self._barred:
            self._in_layers[key] = demotion
            _log(demotion)
            self._changed()  # the exact candidate is now worth timing
        return demotion

    def listed(self) -> list[Demotion]:
        return [*self._barred.values(), *self._in_layers.values()]

    def clear(self) -> None:
        self._barred.clear()
        self._in_layers.clear()
