"""The one container for what is remembered by shape, layer or node, and must not grow for ever."""

from __future__ import annotations

from contextlib import suppress
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Bounded(dict[Key, Value]):
    """A dict that drops its oldest entry when it is full. Reading is as quick as a dict's."""

    __slots__ = ("most",)

    def __init__(self, most: int) -> None:
        self.most = most

    def __setitem__(self, key: Key, value: Value) -> None:
        super().__setitem__(key, value)
        with suppress(KeyError, RuntimeError):  # another thread is making room too
            while len(self) > self.most:
                del self[next(iter(self))]
