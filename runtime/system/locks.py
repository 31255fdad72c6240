"""A lock that a forked child cannot inherit in the locked state."""

from __future__ import annotations

import os
import threading
import weakref

_every_lock: weakref.WeakSet[Lock] = weakref.WeakSet()


class Lock:
    """Re-entrant. The thread that holds it at a fork does not exist in the child."""

    def __init__(self) -> None:
        self._inner = threading.RLock()
        _every_lock.add(self)

    def __enter__(self) -> None:
        self._inner.acquire()

    def __exit__(self, *_: object) -> None:
        self._inner.release()

    def _free_in_child(self) -> None:
        if self._inner.acquire(blocking=False):
            self._inner.release()  # it was free, or belongs to the thread that forked
        else:
            self._inner = threading.RLock()


def _after_fork() -> None:
    for lock in list(_every_lock):
        lock._free_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
