"""When to try again after trouble that may pass, such as a full GPU."""

from __future__ import annotations

from time import monotonic

from ...kernels.bounded import Bounded

LONGEST_WAIT = 1800.0  # seconds
MOST_REMEMBERED = 1024


class Retries:
    """The wait doubles with each failure, so that lasting trouble costs little."""

    def __init__(self, first_wait: float) -> None:
        self._first_wait = first_wait
        # Each holds the wait, and when it ends.
        self._waits: Bounded[object, tuple[float, float]] = Bounded(MOST_REMEMBERED)

    def failed(self, key: object) -> None:
        wait = min(self._waits[key][0] * 2, LONGEST_WAIT) if key in self._waits else None
        wait = wait or self._first_wait
        self._waits[key] = wait, monotonic() + wait

    def due_at(self, key: object) -> float:
        """By time.monotonic()."""
        return self._waits.get(key, (0.0, 0.0))[1]

    def postpone(self, key: object) -> None:
        """A retry is under way."""
        wait = self._waits.get(key, (self._first_wait,))[0]
        self._waits[key] = wait, monotonic() + wait

    def clear(self) -> None:
        self._waits.clear()


def has_come(moment: float) -> bool:
    return monotonic() >= moment


def after(seconds: float) -> float:
    return monotonic() + seconds
