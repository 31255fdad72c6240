"""A third of a short-lived Python's time with torch goes on garbage collection that finds none."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000


@contextmanager
def spared() -> Iterator[None]:
    """For the pack's own processes only: ComfyUI counts on its collections to free models."""
    before = gc.get_threshold()
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # which skips the collections at exit
    try:
        yield
    finally:
        gc.set_threshold(*before)
