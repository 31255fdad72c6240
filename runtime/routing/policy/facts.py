"""What the policy is told, and what it may ask to be told."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ....messages.message import Text
from ...guards.demotions import Demotion
from ...guards.outcomes import demoted
from ...system.settings import Settings
from ..request import SDPA, Candidate, Request


@dataclass(frozen=True)
class Eligibility:
    """Of one candidate, on the call in hand."""

    lossy: bool = False
    bits: int = 16
    takes_masks: bool = True
    refusals: tuple[Text, ...] = ()  # from its declarations, its build and its self-test
    is_tested: bool = True
    would_compile: bool = False  # its first call may wait for Triton's compiler
    demotion: Demotion | None = None
    obstacle: Text = ""  # a reason that holds only for now
    has_demoted_layers: bool = False
    variants: tuple[str, ...] = ()  # the kernels that its name stands for, if any
    is_entrant: bool = True  # `fastest` may choose it
    lacking: tuple[Text, ...] = ()  # of `sparse`: why this machine can run it on no call at all


@dataclass(frozen=True)
class Facts:
    """None comes from the values in a tensor, so no call's plan depends on an earlier call's."""

    settings: Settings
    kernels: Sequence[str]
    eligibility: Mapping[Candidate, Eligibility]
    stock: str = "sdpa"  # the backend that does what stock ComfyUI would do with the call, if any
    lengths_are_growing: bool = False
    timings: Mapping[Candidate, float] = field(default_factory=dict)  # in milliseconds
    cannot_time: Text = ""  # why no further timing is to be had, if none is


class Need(Exception):
    """A fact that is missing. The policy raises it inside, and returns it as its answer."""


@dataclass
class NeedsSelfTest(Need):
    candidates: tuple[Candidate, ...]


@dataclass
class NeedsTiming(Need):
    candidates: tuple[Candidate, ...]


def known_refusals(candidate: Candidate, request: Request, facts: Facts) -> list[Text]:
    eligibility = facts.eligibility[candidate]
    ruled_out = [request.exact_because] if eligibility.lossy and request.exact_because else []
    return [*ruled_out, *eligibility.refusals]


def refusals(candidate: Candidate, request: Request, facts: Facts) -> list[Text]:
    """Every reason not to run it. Asks for its self-test only where nothing else speaks against."""
    eligibility = facts.eligibility[candidate]
    if reasons := known_refusals(candidate, request, facts):
        return reasons
    if eligibility.demotion:
        return [demoted(eligibility.demotion.reason)]
    if not eligibility.is_tested:
        raise NeedsSelfTest((candidate,))
    return [eligibility.obstacle] if eligibility.obstacle else []


def usable(candidates: Sequence[Candidate], request: Request, facts: Facts) -> list[Candidate]:
    """Asks for all their self-tests at once, so that one child process can run them."""
    hopeful = [each for each in candidates if not known_refusals(each, request, facts)]
    if untested := [each for each in hopeful if not facts.eligibility[each].is_tested]:
        raise NeedsSelfTest(tuple(untested))
    return [each for each in hopeful if not refusals(each, request, facts)]


def timed(candidates: Sequence[Candidate], facts: Facts) -> dict[Candidate, float]:
    """Always with sdpa's time. Some are missing only where `cannot_time` says why."""
    wanted = tuple(dict.fromkeys((SDPA, *candidates)))
    if not facts.cannot_time and any(each not in facts.timings for each in wanted):
        raise NeedsTiming(wanted)
    return {each: facts.timings[each] for each in wanted if each in facts.timings}
