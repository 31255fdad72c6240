"""Tells a lack of memory or time from a broken install. Only the second needs a reinstall."""

from __future__ import annotations

import re
import sys

from ....messages.message import Text
from ...system.process import Outcome

_NO_MEMORY = re.compile(
    r"MemoryError|out of memory|cannot allocate memory|bad_alloc|memory allocation"
    r"|CU(BLAS|DNN)_STATUS_\w*ALLOC(ATION)?_FAILED|Allocation on device"
    r"|failed to map segment|cannot map zero-fill|can't start new thread|pthread_create"
    r"|paging file|not enough memory|WinError (8|14|1450|1455)\]|0xC000012D|0xC0000017",
    re.IGNORECASE,
)
_NO_MEMORY_ON_WINDOWS = {0xC000012D, 0xC0000017}
# Under a cap below this, libraries crash in many ways that do not mention memory.
TIGHT_CAP_BYTES = 16 * 2**30


def _memory_is_capped() -> bool:
    if sys.platform == "win32":
        return False
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return any(0 <= limit < TIGHT_CAP_BYTES for limit in limits)


def is_said_by(text: str) -> bool:
    return bool(_NO_MEMORY.search(text))


def explains(outcome: Outcome, error: Text, tool_status: int | None = None) -> bool:
    """Whether a child process, or a tool that it ran, failed for want of memory or time."""
    printed = error if isinstance(error, str) else ""  # our own messages say nothing of memory
    statuses = {status & 0xFFFFFFFF for status in (outcome.status, tool_status) if status}
    return bool(
        outcome.timed_out
        or outcome.killed
        or statuses & _NO_MEMORY_ON_WINDOWS
        or is_said_by(f"{printed}\n{outcome.output}")
        or (not outcome.ok and _memory_is_capped())
    )
