"""What the runtime asks of the program around it. The ComfyUI hooks fill these in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


def _nothing(*_: object) -> None:
    return None


@dataclass
class Host:
    root: Path | None = None
    user_folder: Path | None = None
    launch_flag: str | None = None
    launch_backend: str | None = None
    raise_if_cancelled: Callable[[], None] = _nothing
    prompt_id: Callable[[], str | None] = _nothing
    show_progress: Callable[[str], None] = _nothing


HOST = Host()


def reset() -> None:
    vars(HOST).update(vars(Host()))


def is_cancellation(error: BaseException) -> bool:
    # ComfyUI's cancel is an ordinary Exception in older releases.
    return type(error).__name__ == "InterruptProcessingException" or not isinstance(
        error, Exception
    )
