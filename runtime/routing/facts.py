"""What the policy is told, and what it may ask to be told."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..guards.demotions import Demotion
from ..system.settings import Settings
from .request import Request


@dataclass(frozen=True)
class Standing:
    """Of one contender, on the call in hand."""

    lossy: bool = False
    bits: int = 16
    takes_masks: bool = True
    refusals: tuple[str, ...] = ()  # from its declarations, its build and its self-test
    is_tested: bool = True
    demotion: Demotion | None = None
    obstacle: str = ""  # a reason that holds only for now
    safer: str | None = None  # a different kernel to try, where the user's data defeated this one
    variants: tuple[str, ...] = ()  # the kernels that its name stands for, if any
    is_sparse: bool = False


@dataclass(frozen=True)
class Facts:
    settings: Settings
    kernels: Sequence[str]
    standings: Mapping[str, Standing]
    stock: str = "sdpa"  # the backend that does what stock ComfyUI would do with the call, if any
    lengths_are_growing: bool = False
    timings: Mapping[str, float] = field(default_factory=dict)  # milliseconds, by contender
    cannot_time: str = ""  # why no further timing is to be had, if none is
    mask_is_removable: bool | None = None  # None: it has not been read


class Need(Exception):
    """A fact that is missing. The policy raises it inside, and returns it as its answer."""


@dataclass
class NeedsSelfTest(Need):
    contenders: tuple[str, ...]


@dataclass
class NeedsTiming(Need):
    contenders: tuple[str, ...]


class NeedsMask(Need):
    pass


def known_refusals(contender: str, request: Request, facts: Facts) -> list[str]:
    standing = facts.standings[contender]
    ruled_out = [request.exact_because] if standing.lossy and request.exact_because else []
    return [*ruled_out, *standing.refusals]


def refusals(contender: str, request: Request, facts: Facts) -> list[str]:
    """Every reason not to run it. Asks for its self-test only where nothing else speaks against."""
    standing = facts.standings[contender]
    if reasons := known_refusals(contender, request, facts):
        return reasons
    if standing.demotion:
        return [f"demoted: {standing.demotion.reason}"]
    if not standing.is_tested:
        raise NeedsSelfTest((contender,))
    return [standing.obstacle] if standing.obstacle else []


def usable(contenders: Sequence[str], request: Request, facts: Facts) -> list[str]:
    """Asks for all their self-tests at once, so that one child process can run them."""
    hopeful = [name for name in contenders if not known_refusals(name, request, facts)]
    if untested := [name for name in hopeful if not facts.standings[name].is_tested]:
        raise NeedsSelfTest(tuple(untested))
    return [name for name in hopeful if not refusals(name, request, facts)]


def timed(contenders: Sequence[str], facts: Facts) -> dict[str, float]:
    """Always with sdpa's time. Some are missing only where `cannot_time` says why."""
    names = tuple(dict.fromkeys(("sdpa", *contenders)))
    if not facts.cannot_time and any(name not in facts.timings for name in names):
        raise NeedsTiming(names)
    return {name: facts.timings[name] for name in names if name in facts.timings}


def mask_is_removable(facts: Facts) -> bool:
    if facts.mask_is_removable is None:
        raise NeedsMask
    return facts.mask_is_removable
