"""Pairings of a backend and a class of shape that went wrong, and are not tried again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...kernels.contract import Kernel
from ...kernels.signature import Signature
from ..system.findings import log

MOST_DEMOTIONS = 512


@dataclass(frozen=True)
class Demotion:
    backend: str
    call: str
    reason: str
    by_data: bool = False  # the kernel ran, but these values defeated it
    layers: tuple[str, ...] = ()  # empty where it holds for all of them


def pairing(kernel: Kernel, signature: Signature) -> tuple[object, ...]:
    return kernel.name, signature.shape_class


class Demotions:
    """They last until they are cleared, or the process ends."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._by_pairing: dict[object, Demotion] = {}

    def find(self, kernel: Kernel, signature: Signature) -> Demotion | None:
        """One that holds for every layer."""
        demotion = self._by_pairing.get(pairing(kernel, signature))
        return None if demotion is None or demotion.layers else demotion

    def add(
        self,
        kernel: Kernel,
        signature: Signature,
        reason: str,
        by_data: bool = False,
        layer: str | None = None,
    ) -> Demotion:
        key = pairing(kernel, signature)
        layers = () if layer is None else (layer,)
        demotion = Demotion(kernel.name, str(signature), reason, by_data, layers)
        known = self._by_pairing.get(key)
        if known is None or (known.layers and layer is None):
            if len(self._by_pairing) >= MOST_DEMOTIONS:
                self._by_pairing.pop(next(iter(self._by_pairing)), None)
            self._by_pairing[key] = demotion
            where = f"{signature} in {layer}" if layer else signature
            log.warning("Attention Router: %s no longer runs %s: %s", kernel.name, where, reason)
        elif known.layers and layer not in known.layers:
            self._by_pairing[key] = replace(known, layers=known.layers + layers)
        if layer is None:
            self._changed()
        return demotion

    def listed(self) -> list[Demotion]:
        return list(self._by_pairing.values())

    def clear(self) -> None:
        self._by_pairing.clear()
