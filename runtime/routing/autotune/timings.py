"""The times of each candidate on each class of shape, on this machine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ....kernels.bounded import Bounded
from ....kernels.contract import Kernel
from ....kernels.signature import Signature
from ...guards.fingerprint import Builds, digest
from ...system.storage import MOST_ENTRIES, Home, Store
from ...system.sync import Lock, Retries
from ..request import Candidate
from .timer import timed_share

SMALLEST_TIMED_FLOPS = 4e9  # about 0.1 ms on a mid-range card, where launching costs as much
FIRST_RETRY_SECONDS = 5.0
Times = dict[Candidate, float]  # milliseconds for the whole call


def _is_time(value: Any) -> bool:
    return type(value) in (float, int) and 0 < value < 1e20


def _as_dict(stored: object) -> dict[str, Any]:
    return stored if isinstance(stored, dict) else {}


def _sound_times(stored: object, factor: float = 1.0) -> Times:
    """Reads stored times. Anything but a positive number is measured again."""
    return {
        Candidate(name.partition(" ")[0], " " in name): ms * factor
        for name, ms in _as_dict(stored).items()
        if _is_time(ms)
    }


def _joined(known: Times, other: Mapping[Candidate, float]) -> Times:
    """Adds other times to the known ones, at the scale of the quickest candidate in both."""
    anchor = min((each for each in other if each in known), key=known.__getitem__, default=None)
    if anchor is None:
        return known or dict(other)
    return {each: ms * known[anchor] / other[anchor] for each, ms in other.items()} | known


def _shape(signature: Signature) -> tuple[object, ...]:
    return (*signature.shape_class[1:], signature.mask_per_query, signature.mask_per_head)


class Timings:
    """The times in tuning.json."""

    def __init__(self, home: Home, builds: Builds, kernels: Mapping[str, Kernel]) -> None:
        self.store = Store(home, "tuning.json")
        self.retries, self.lock = Retries(FIRST_RETRY_SECONDS), Lock()  # two races time each other
        self._builds, self._kernels = builds, kernels
        self._doubtful: Bounded[str, dict[str, Any]] = Bounded(MOST_ENTRIES)  # never stored
        self._old_benchmarks = Store(home, "benchmarks.json")  # only read

    def _key(self, signature: Signature) -> str:
        """Returns the stored key. A bool mask takes as long as the benchmark's additive one."""
        alike = replace(signature, mask=signature.mask and "additive")
        return digest(self._builds.machine(signature.device), _shape(alike))

    def _entry(self, signature: Signature) -> dict[str, Any]:
        """Returns the entry, unless it is from a release that could store a stalled batch."""
        key = self._key(signature)
        entry = self._doubtful.get(key) or _as_dict(self.store.entries().get(key))
        return entry if _is_time(entry.get("flops")) else {}

    def _build(self, candidate: Candidate, signature: Signature) -> str:
        kernel = self._kernels.get(candidate.kernel)
        return "" if kernel is None else self._builds.fingerprint(kernel, signature.device)

    def _of_these_builds(self, entry: dict[str, Any], signature: Signature, factor: float) -> Times:
        builds, times = _as_dict(entry.get("builds")), _sound_times(entry.get("ms"), factor)
        return {c: ms for c, ms in times.items() if builds.get(str(c)) == self._build(c, signature)}

    def of(self, signature: Signature) -> Times:
        """Returns the times that a route may rest on."""
        entry = self._entry(signature)
        return self._of_these_builds(entry, signature, signature.flops / entry.get("flops", 1))

    def _put(self, signature: Signature, times: Times, doubtful: bool, benchmarked: bool) -> None:
        key, entry = (
            self._key(signature),
            {
                "gpu": signature.device.name,
                "call": str(signature),
                "flops": signature.flops,
                "benchmarked": benchmarked,
                "ms": {str(each): ms for each, ms in times.items()},
                "builds": {str(each): self._build(each, signature) for each in times},
            },
        )
        if doubtful:
            self._doubtful[key] = entry
        else:
            self._doubtful.pop(key, None)
            self.store.put(key, entry)

    def add(self, signature: Signature, fresh: Times, doubtful: bool = False) -> None:
        """Adds new times, and stores the sure ones. Known ones stay, so noise moves no route."""
        self.store.read_again()
        known = self.of(signature)
        if known.keys() & fresh.keys():
            doubtful |= self._key(signature) in self._doubtful
            benchmarked = self._entry(signature).get("benchmarked") is True
            self._put(signature, _joined(known, fresh), doubtful, benchmarked)
        else:
            self._put(signature, fresh, doubtful, benchmarked=False)

    def put_benchmark(self, signature: Signature, fresh: Times, doubtful: bool) -> None:
        """Stores times that the user asked for, in place of all that was known."""
        self._put(signature, fresh, doubtful, benchmarked=True)

    def is_benchmarked(self, signature: Signature) -> bool:
        """Says whether every backend has been timed on this class of shape."""
        return self._entry(signature).get("benchmarked") is True or bool(self._benchmark(signature))

    def best_known(self, signature: Signature, candidates: Sequence[Candidate] = ()) -> Times:
        """Returns the times with earlier releases', for estimates and untimed calls."""
        times, entries = self.of(signature), self.store.entries()
        machine, whole = self._builds.machine(signature.device), 1 / timed_share(signature)
        by_class = _as_dict(entries.get(digest(machine, _shape(signature))))
        # The first release kept an entry for each set of candidates, and no record of builds.
        kernels = [self._kernels[c.kernel] for c in candidates if c.kernel in self._kernels]
        versions = [(kernel.name, self._builds.of(kernel).version) for kernel in kernels]
        by_set = _as_dict(entries.get(digest(machine, versions, _shape(signature))))
        for earlier in (
            self._benchmark(signature),
            {} if "flops" in by_class else self._of_these_builds(by_class, signature, whole),
            _sound_times(by_set.get("ms"), whole),
        ):
            times = _joined(times, earlier)
        return times

    def _benchmark(self, signature: Signature) -> Times:
        """Returns an earlier release's benchmark."""
        mask = "mask" if signature.mask else signature.mask_label
        machine = self._builds.machine(signature.device)
        key = digest(machine, replace(signature, mask=mask).shape_class)
        return _sound_times(self._old_benchmarks.entries().get(key))
