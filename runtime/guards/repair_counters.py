"""The GPU's counts of the calls that it repaired, in pinned memory so that reading never waits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..system.sync import Lock

SLOTS = 4096
# Takes the new calls that were wrong, not finite, and given NaN; and the latest error.
Listener = Callable[[Any, int, int, int, float], None]


@dataclass
class _Slot:
    """One record's counters."""

    tally: Tensor
    seen: list[int]  # only the GPU writes to a tally, so that no count is lost to a race
    device: int


class RepairCounters:
    """Gives each health record four counters, and tells its listener when they rise."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self._lock = listener, Lock()
        self._table: Tensor | None = None  # never freed: a captured graph goes on writing to it
        self._slots: dict[object, _Slot] = {}
        self.is_in_use = False  # since they were last collected

    def slot_of(self, record: object, device: int) -> Tensor:
        """Returns the counters that the GPU is to add this record's repairs to."""
        self.is_in_use = True
        if (slot := self._slots.get(record)) is None:
            with self._lock, torch.inference_mode(False):
                tally = self._free_tally()
                slot = self._slots[record] = _Slot(tally, tally.tolist(), device)
        return slot.tally

    @property
    def is_allocated(self) -> bool:
        """Whether the table exists, since a graph capture cannot allocate it."""
        return self._table is not None

    def _free_tally(self) -> Tensor:
        if self._table is None:
            pinned = torch.cuda.is_available()
            self._table = torch.zeros(SLOTS, 4, dtype=torch.int32, device="cpu", pin_memory=pinned)
        if len(self._slots) < SLOTS:
            return self._table[len(self._slots)]
        oldest = next(iter(self._slots))
        self.read(oldest)
        return self._slots.pop(oldest).tally

    def read(self, record: object) -> None:
        """Passes on whatever the GPU has counted for this record so far."""
        if (slot := self._slots.get(record)) and (now := slot.tally.tolist()) != slot.seen:
            before, slot.seen = slot.seen, now
            wrong, spoilt, upstream = (now[kind] - before[kind] for kind in range(3))
            self._listener(record, wrong, spoilt, upstream, now[3] / 1000)

    def collect(self, wait: bool = True) -> None:
        """Reads every record's counters. With `wait`, no repair so far is missed."""
        if wait and self._slots and torch.cuda.is_initialized():
            if torch.cuda.is_current_stream_capturing():
                return
            for index in {slot.device for slot in list(self._slots.values())}:
                torch.cuda.synchronize(index)
        self.is_in_use &= not wait
        with self._lock:
            for record in list(self._slots):
                self.read(record)
