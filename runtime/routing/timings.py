"""The stored times of each contender on each class of shape, on this machine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ...kernels.contract import Kernel
from ...kernels.signature import Signature
from ..guards.builds import Builds
from ..guards.fingerprint import digest
from ..system.home import Home, Store
from .request import split_contender


def sound_times(stored: object) -> dict[str, float]:
    """Anything but a positive number counts as not measured, and so is measured again."""
    pairs = stored.items() if isinstance(stored, dict) else ()
    return {name: float(ms) for name, ms in pairs if type(ms) in (float, int) and 0 < ms < 1e9}


def _shape(signature: Signature) -> tuple[object, ...]:
    return (*signature.shape_class[1:], signature.mask_per_query, signature.mask_per_head)


class Timings:
    def __init__(self, home: Home, builds: Builds, kernels: Mapping[str, Kernel]) -> None:
        self.store = Store(home, "tuning.json")
        self._builds, self._kernels = builds, kernels

    def _key(self, signature: Signature) -> str:
        return digest(self._builds.machine(signature.device), _shape(signature))

    def _entry(self, key: str) -> dict[str, Any]:
        entry = self.store.entries().get(key)
        return entry if isinstance(entry, dict) else {}

    def _stored_builds(self, signature: Signature) -> dict[str, Any]:
        builds = self._entry(self._key(signature)).get("builds")
        return builds if isinstance(builds, dict) else {}

    def _build(self, contender: str, signature: Signature) -> str:
        kernel = self._kernels.get(split_contender(contender)[0])
        return "" if kernel is None else self._builds.fingerprint(kernel, signature.device)

    def of(self, signature: Signature) -> dict[str, float]:
        """Milliseconds on a sample of the call, for the builds that are installed now."""
        times = sound_times(self._entry(self._key(signature)).get("ms"))
        builds = self._stored_builds(signature)
        return {n: ms for n, ms in times.items() if builds.get(n) == self._build(n, signature)}

    def add(self, signature: Signature, fresh: Mapping[str, float], keep: bool = True) -> None:
        """Known times stay, so no route changes by noise. A contender in both sets the scale."""
        self.store.read_again()
        known = self.of(signature)
        anchor = min((name for name in fresh if name in known), key=known.__getitem__, default=None)
        scale = 1.0 if anchor is None else known[anchor] / fresh[anchor]
        times = {name: ms * scale for name, ms in fresh.items()} | (known if anchor else {})
        builds = {name: self._build(name, signature) for name in times}
        entry = {"gpu": signature.device.name, "call": str(signature), "ms": times}
        self.store.put(self._key(signature), entry | {"builds": builds}, keep)

    def adopt_released(self, signature: Signature, contenders: Sequence[str], keep: bool) -> None:
        """Release 1.0.0 kept an entry for each set of contenders, and no record of builds."""
        kernels = [self._kernels[name] for name in contenders if name in self._kernels]
        versions = [(kernel.name, self._builds.of(kernel).version) for kernel in kernels]
        key = digest(self._builds.machine(signature.device), versions, _shape(signature))
        times, builds = sound_times(self._entry(key).get("ms")), self._stored_builds(signature)
        # A contender with a build on record has been measured since, or has changed.
        fresh = {name: times[name] for name in contenders if name in times and name not in builds}
        if fresh and "sdpa" in times:
            self.add(signature, {"sdpa": times["sdpa"], **fresh}, keep)
