"""Flags that the repair kernel raises, in pinned memory so that no call waits for the GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..system.locks import Lock

SLOTS = 4096


class _Slot(NamedTuple):
    flags: Tensor
    device_index: int
    on_raised: Callable[[bool], None]  # is told whether exact attention failed too
    in_graph: bool  # a captured CUDA graph goes on writing to it


class FaultFlags:
    def __init__(self) -> None:
        self._table: Tensor | None = None
        self._slots: dict[object, _Slot] = {}
        self._owners: list[object] = []  # by row of the table; None for a free row
        self._lock = Lock()

    def find(self, owner: object) -> Tensor | None:
        slot = self._slots.get(owner)
        return slot and slot.flags

    def lease(
        self, owner: object, device_index: int, on_raised: Callable[[bool], None], in_graph: bool
    ) -> Tensor:
        """A graph capture can neither allocate the table nor wait to free it, and then raises."""
        with self._lock, torch.inference_mode(False):
            if self._table is None:
                pinned = torch.cuda.is_available()
                self._table = torch.zeros(
                    SLOTS, 4, dtype=torch.int32, device="cpu", pin_memory=pinned
                )
                self._owners = [None] * SLOTS
            if len(self._slots) == SLOTS and not in_graph:
                self._free_all_but_graphs()
            row = self._owners.index(None)
            self._owners[row] = owner
            self._slots[owner] = _Slot(self._table[row], device_index, on_raised, in_graph)
            return self._slots[owner].flags

    def _free_all_but_graphs(self) -> None:
        self.collect()
        self._slots = {owner: slot for owner, slot in self._slots.items() if slot.in_graph}
        self._owners = [owner if owner in self._slots else None for owner in self._owners]

    def collect_one(self, owner: object) -> None:
        """For an owner whose launches are known to have ended."""
        if slot := self._slots.get(owner):
            repaired, upstream, *_ = slot.flags.tolist()
            if repaired or upstream:
                slot.flags.zero_()
                slot.on_raised(bool(upstream))

    def collect(self, wait: bool = True) -> None:
        """Act on raised flags. Waiting first makes the moment of a demotion repeatable."""
        if self._table is None:
            return
        if wait and torch.cuda.is_initialized():
            if torch.cuda.is_current_stream_capturing():
                return
            for index in {slot.device_index for slot in list(self._slots.values())}:
                torch.cuda.synchronize(index)
        with self._lock:
            for row in self._table.count_nonzero(1).nonzero()[:, 0].tolist():
                self.collect_one(self._owners[row])
