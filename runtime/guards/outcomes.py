"""What an attempt to run a call can give, besides a tensor in the call's own layout."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any, NamedTuple

NON_FINITE = "it made a NaN or an infinity from finite inputs"
OUT_OF_MEMORY = "it ran out of memory"


class Verbatim(NamedTuple):
    """The result of the caller's own function, in whatever form that gives it."""

    value: Any
    is_recorded: bool = False  # it came back to the router, which recorded what really ran


class Fault(Enum):
    PASSED = auto()  # the candidate is not meant for this call, or is resting
    REFUSED = auto()  # it cannot have this call, which on_unsupported=error does not allow
    RAISED = auto()
    NOT_FINITE = auto()
    WRONG = auto()


class Failure(NamedTuple):
    """The next candidate is to run the call."""

    fault: Fault
    reason: str


def too_wrong(error: float, tolerance: float | None) -> Failure:
    return Failure(Fault.WRONG, f"its error on real data was {error:.3f}, over {tolerance}")
