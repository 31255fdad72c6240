"""The policy for `fastest`: whatever measured quickest on this class of shape."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from ....kernels.contract import Kernel
from ....kernels.signature import Signature
from ....messages.message import say
from ..request import SDPA, Candidate, Request, Route, about
from .facts import Facts, timed, usable

FEWEST_BITS = 8
TIE = 1.02
GUARD_MS = 0.005  # what the guard adds to a call beyond the part that is timed
UNMASK_FROM_FLOPS = 5e10  # below this, waiting to read the mask costs more than it can gain
SLOWED_BY_MASKS = ("sdpa", "cudnn")  # a mask rules out the quickest kernel of each


def entrants(kernels: Iterable[Kernel], exact: bool = False) -> list[Kernel]:
    """Those that it would time, if they take the call."""
    return [k for k in kernels if k.is_timed and k.bits >= FEWEST_BITS and not (exact and k.lossy)]


def quickest(timings: Mapping[Candidate, float], facts: Facts) -> Candidate:
    """Ties go to the more exact backend, and then to torch's own."""
    times = {each: ms + GUARD_MS * (each != SDPA) for each, ms in timings.items()}

    def preference(each: Candidate) -> tuple[int, bool, float]:
        return -facts.eligibility[each].bits, each != SDPA, times[each]

    best = min(times.values())
    return min((each for each in times if times[each] <= best * TIE), key=preference)


def _candidates(signature: Signature, facts: Facts, as_fallback: bool) -> list[Candidate]:
    found = [each for each in map(Candidate, facts.kernels) if facts.eligibility[each].is_entrant]
    if as_fallback:
        return [each for each in found if not facts.eligibility[each].lossy]
    if signature.mask and signature.flops >= UNMASK_FROM_FLOPS and not signature.irregular:
        found += [
            each._replace(drops_mask=True)
            for each in (SDPA, *found)
            if each.kernel in SLOWED_BY_MASKS or not facts.eligibility[each].takes_masks
        ]
    return found


def route(signature: Signature, request: Request, facts: Facts, as_fallback: bool = False) -> Route:
    """A fallback is exact, and takes any mask."""
    if not (candidates := usable(_candidates(signature, facts, as_fallback), request, facts)):
        return request.route(SDPA, *(signature.irregular or [say("route.no_rival")]))
    timings = timed(candidates, facts)
    if SDPA not in timings:
        return replace(request.route(SDPA, facts.cannot_time), is_untimed=True)
    best = quickest(timings, facts)
    reason = say("route.fastest")
    if best != SDPA:
        reason = say("route.fastest_by", times=timings[SDPA] / timings[best])
    untimed = [
        about(each.as_text(), facts.cannot_time) for each in candidates if each not in timings
    ]
    return request.route(best, reason, *filter(None, [request.exact_because]), *untimed)
