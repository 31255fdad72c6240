"""Chooses among kernels that do the same job, and that each GPU ranks in its own way."""

from __future__ import annotations

from collections.abc import Sequence

from ....kernels.signature import Signature
from ..request import Candidate, Request
from .facts import Facts, refusals, timed, usable
from .fastest import TIE
from .never_slower import SMALLEST_TIMED_FLOPS


def of(candidate: Candidate, facts: Facts) -> list[Candidate]:
    """The candidates that it stands for. Most stand only for themselves."""
    names = (name for name in facts.eligibility[candidate].variants if name in facts.kernels)
    return [candidate._replace(kernel=name) for name in names] or [candidate]


def quickest(
    candidates: Sequence[Candidate], signature: Signature, request: Request, facts: Facts
) -> Candidate | None:
    """Of those that take the call. The earlier one wins a tie, and wins where none is timed."""
    if signature.flops < SMALLEST_TIMED_FLOPS:
        return next((each for each in candidates if not refusals(each, request, facts)), None)
    working = usable(candidates, request, facts)
    times = timed(working, facts) if len(working) > 1 else {}
    if not working or any(each not in times for each in working):
        return next(iter(working), None)
    best = min(times[each] for each in working)
    return next(each for each in working if times[each] <= best * TIE)
