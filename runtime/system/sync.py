"""Waits safely: a lock that survives a fork, and the backoff after trouble such as a full GPU."""

from __future__ import annotations

import os
import threading
import weakref
from time import monotonic

from ...kernels.bounded import Bounded

LONGEST_WAIT = 1800.0  # seconds
MOST_REMEMBERED = 1024
_every_lock: weakref.WeakSet[Lock] = weakref.WeakSet()


class Lock:
    """A re-entrant lock that a forked child gets free, since its holder does not exist there."""

    def __init__(self) -> None:
        self._inner = threading.RLock()
        _every_lock.add(self)

    def __enter__(self) -> None:
        self._inner.acquire()

    def __exit__(self, *_: object) -> None:
        self._inner.release()


def _after_fork() -> None:
    for lock in list(_every_lock):
        if lock._inner.acquire(blocking=False):
            lock._inner.release()  # it was free, or belongs to the thread that forked
        else:
            lock._inner = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Retries:
    """A backoff by key. The wait doubles with each failure, so lasting trouble costs little."""

    def __init__(self, first_wait: float) -> None:
        self._first_wait = first_wait
        # Each holds the wait, and when it ends.
        self._waits: Bounded[object, tuple[float, float]] = Bounded(MOST_REMEMBERED)

    def failed(self, key: object) -> None:
        """Starts a key's first wait, or one twice as long as its last."""
        last = self._waits.get(key)
        wait = min(last[0] * 2, LONGEST_WAIT) if last else self._first_wait
        self._waits[key] = wait, monotonic() + wait

    def due_at(self, key: object) -> float:
        """Returns when the next try is due, by time.monotonic()."""
        return self._waits.get(key, (0.0, 0.0))[1]

    def postpone(self, key: object) -> None:
        """Starts the same wait again, since a retry is under way."""
        wait = self._waits.get(key, (self._first_wait,))[0]
        self._waits[key] = wait, monotonic() + wait

    def clear(self) -> None:
        self._waits.clear()


def has_come(moment: float) -> bool:
    """Says whether a moment of time.monotonic() has passed."""
    return monotonic() >= moment


def after(seconds: float) -> float:
    """Returns the moment so many seconds from now."""
    return monotonic() + seconds
