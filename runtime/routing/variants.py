"""Chooses among kernels that do the same job, and that each GPU ranks in its own way."""

from __future__ import annotations

from collections.abc import Sequence

from ...kernels.signature import Signature
from .facts import Facts, refusals, timed, usable
from .fastest import TIE
from .never_slower import SMALLEST_TIMED_FLOPS
from .request import UNMASKED, Request, split_contender


def of(contender: str, facts: Facts) -> list[str]:
    """The contenders that it stands for. Most stand only for themselves."""
    _, unmasked = split_contender(contender)
    names = facts.standings[contender].variants
    return [name + UNMASKED * unmasked for name in names if name in facts.kernels] or [contender]


def quickest(
    contenders: Sequence[str], signature: Signature, request: Request, facts: Facts
) -> str | None:
    """Of those that take the call. The earlier one wins a tie, and wins where none is timed."""
    if signature.flops < SMALLEST_TIMED_FLOPS:
        return next((name for name in contenders if not refusals(name, request, facts)), None)
    working = usable(contenders, request, facts)
    times = timed(working, facts) if len(working) > 1 else {}
    if not working or any(name not in times for name in working):
        return next(iter(working), None)
    best = min(times[name] for name in working)
    return next(name for name in working if times[name] <= best * TIE)
