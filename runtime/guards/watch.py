"""Which calls get the sampled check."""

from __future__ import annotations

from dataclasses import dataclass

from ..calls.layers import Layer
from .demotions import Demotion
from .sampled_check import Reading

# Two strides, because one may divide a model's depth where its layers cannot be told apart.
STRIDES = (5, 11)
SHARE_CHECKED = 1 - (1 - 1 / STRIDES[0]) * (1 - 1 / STRIDES[1])
EXACT_CALLS_CHECKED, EXACT_STRIDE = (0, 3, 15), 509
WARY_CALLS = 256
MOST_FAILURES_IN_A_ROW = 2


@dataclass(eq=False)
class Watch:
    """The record of one kernel on one class of shape, in one layer or outside any."""

    layer: Layer | None = None
    calls: int = 0
    checks: int = 0
    failures_in_a_row: int = 0
    wary_until: int = 0  # after a failure, every call up to this one is checked
    unread: Reading | None = None  # of the last call's check
    demotion: Demotion | None = None  # of this layer alone

    def next_call(self, lossy: bool) -> bool:
        """Counts a call, and says whether to check it. An exact kernel's faults are in its code,
        not in a layer's data, so it is checked seldom."""
        number, self.calls = self.calls, self.calls + 1
        if not lossy:
            return number in EXACT_CALLS_CHECKED or not number % EXACT_STRIDE
        return number < self.wary_until or not (number % STRIDES[0] and number % STRIDES[1])

    @property
    def can_read_later(self) -> bool:
        """Waiting for a check leaves the GPU idle, so a layer that keeps passing is spared it."""
        return self.checks > 0 and self.calls > self.wary_until

    def passed(self) -> None:
        self.checks += 1
        self.failures_in_a_row = 0

    def failed(self) -> bool:
        """Whether to demote. Failures between passes may come from one of several layers that
        share this record: those calls are recomputed, and the others keep their speed."""
        self.checks += 1
        self.failures_in_a_row += 1
        self.wary_until = self.calls + WARY_CALLS
        return self.checks == 1 or self.failures_in_a_row > MOST_FAILURES_IN_A_ROW
