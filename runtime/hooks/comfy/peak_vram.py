"""A node's peak VRAM, from torch's peak counter. Other packs read it too, so it is never reset."""

from __future__ import annotations

import math

from ...calls.hardware import Hardware


class PeakVram:
    """Follows the counter through one run of a node, and gives bounds on that node's peak.

    Where the counter rises, it holds the peak. Where it stays, the peak was no higher. Where it
    falls, a pack has reset it, and the peak may have come and gone between two readings.
    """

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._latest = hardware.peak_vram() or 0
        self._was_reset = False
        self.least = 0

    def read(self) -> None:
        now = self._hardware.peak_vram() or 0
        if now != self._latest:
            self._was_reset |= now < self._latest
            self._latest, self.least = now, max(self.least, now)

    @property
    def most(self) -> float:
        return math.inf if self._was_reset else self._latest
