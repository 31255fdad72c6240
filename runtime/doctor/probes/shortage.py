"""Tells a lack of memory or time from a broken install. Only the second needs a reinstall."""

from __future__ import annotations

import re
import sys

from ...system.process import Outcome

_NO_MEMORY = re.compile(
    r"MemoryError|out of memory|cannot allocate memory|bad_alloc|memory allocation"
    r"|failed to map segment|cannot map zero-fill|can't start new thread|pthread_create"
    r"|paging file|not enough memory|WinError (8|14|1450|1455)\]|0xC000012D|0xC0000017",
    re.IGNORECASE,
)
# Under a cap below this, libraries crash in many ways that do not mention memory.
TIGHT_CAP_BYTES = 16 * 2**30


def _memory_is_capped() -> bool:
    if sys.platform == "win32":
        return False
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return any(0 <= limit < TIGHT_CAP_BYTES for limit in limits)


def explains(outcome: Outcome, error: str) -> bool:
    """Whether a child process failed for want of memory or time."""
    return bool(
        outcome.timed_out
        or outcome.killed
        or _NO_MEMORY.search(f"{error}\n{outcome.output}")
        or (not outcome.ok and _memory_is_capped())
    )
