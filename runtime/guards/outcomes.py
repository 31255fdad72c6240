"""What an attempt to run a call can give, besides a tensor in the call's own layout."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Tensor

from ...messages.message import Message, Text, say
from ..system.findings import brief


class Passthrough(NamedTuple):
    """The result of the caller's own function, in whatever form that gives it."""

    value: Any
    is_recorded: bool = False  # it came back to the router, which recorded what really ran


class Fault(Enum):
    """Why a candidate gave no result."""

    PASSED = auto()  # the candidate is not meant for this call
    REFUSED = auto()  # it cannot have this call, which on_unsupported=error does not allow
    RAISED = auto()
    NOT_FINITE = auto()
    WRONG = auto()
    OUT_OF_MEMORY = auto()
    # Errors of torch's that another way of calling it avoids:
    BAD_MASK = auto()  # its dtype, device or rank, where it can mean only one thing
    NO_KERNEL = auto()  # the caller's sdpa_kernel list has none that can run the call
    BAD_DTYPE = auto()  # the device has no arithmetic in it
    FUSED_KERNEL = auto()


class Failure(NamedTuple):
    """The next candidate is to run the call."""

    fault: Fault
    reason: Text


OOM = Failure(Fault.OUT_OF_MEMORY, say("failure.out_of_memory"))
NOT_FINITE = Failure(Fault.NOT_FINITE, say("failure.not_finite"))


class Demotion(NamedTuple):
    """A backend that was set aside for a class of shape, and why."""

    backend: str
    call: Text
    reason: Text
    by_data: bool = False  # the kernel ran, but these values defeated it
    layers: tuple[Text, ...] = ()  # empty where it holds for all of them


def raised(error: BaseException) -> Message:
    return say("failure.raised", error=brief(error))


def demoted(reason: Text) -> Message:
    return say("failure.demoted", reason=reason)


def misshapen(out: Tensor) -> Message:
    return say("failure.misshapen", dtype=out.dtype, shape=str(tuple(out.shape)))


def too_wrong(error: float, tolerance: float | None) -> Failure:
    return Failure(Fault.WRONG, say("failure.too_wrong", error=error, tolerance=tolerance))
