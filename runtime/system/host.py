"""What the runtime asks of the program around it. The ComfyUI hooks fill these in."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from ...messages.message import Text
from ..comfy.host import CANCELLATION

NOTICEABLE_SECONDS = 1.0


def _nothing(*_: object) -> None:
    return None


@dataclass
class Host:
    """The facts and services of the surrounding program. The defaults suit one that has none."""

    launch_flag: str | None = None
    launch_backend: str | None = None
    is_own_process: bool = False  # a command of ours, where nobody else reads torch's counters
    # How torch's kernels were ranked before the router took cuDNN out.
    sdpa_order: tuple[str, ...] | None = None  # by ComfyUI's priority list, if it has one
    had_cudnn: bool = True  # by torch's flag
    has_displaced_a_patch: bool = False  # another pack's, of an attention function, was harmful
    raise_if_cancelled: Callable[[], None] = _nothing
    show_progress: Callable[[Text], None] = _nothing
    # Newer ComfyUI records a model's allocations, and one that fails spoils the recording.
    is_recording: Callable[[], bool] = bool
    unrecorded: Callable[[], AbstractContextManager[object]] = nullcontext
    makes_room: Callable[[], bool] = bool  # dynamic VRAM evicts weights for whatever is allocated
    # What ComfyUI's default attention uses, and a way to run a compiled call on it.
    attention: tuple[Any, Callable[..., Any]] | None = None
    # The node that set each attention override, by the function that it set.
    override_nodes: WeakKeyDictionary[Any, Text] = field(default_factory=WeakKeyDictionary)

    @contextmanager
    def explaining_delay(self, text: Text) -> Iterator[None]:
        """Shows the text only if the block takes long enough to be noticed."""
        shown = threading.Event()

        def show() -> None:
            shown.set()
            self.show_progress(text)

        timer = threading.Timer(NOTICEABLE_SECONDS, show)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            if shown.is_set():
                self.show_progress("")


def is_cancellation(error: BaseException) -> bool:
    """Says whether an error is the user's wish to stop, which nothing may swallow."""
    # ComfyUI's cancel is an ordinary Exception in older releases.
    return type(error).__name__ == CANCELLATION.path or not isinstance(error, Exception)
