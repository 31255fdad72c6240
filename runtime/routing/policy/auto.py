"""The rule of `auto`: Sage, or a kernel of its kind, for long calls that suit it; else SDPA."""

from __future__ import annotations

from collections.abc import Iterator

from ....kernels.contract import HALF, describe_values
from ....kernels.signature import Signature
from ....messages.message import Text, say
from ..request import SDPA, Candidate, Request, Route, about
from . import variants
from .facts import Facts, refusals, timed, usable
from .never_slower import SMALLEST_TIMED_FLOPS

HEAD_DIMS = (64, 96, 128)
IN_PLACE_OF_SAGE = ("kitchen", "int8")  # the quickest of these that takes a call gets it
OUTRUNS_SAGE = 1.1  # how many times as fast one must be to take a call that Sage could run


def reasons_to_stay_exact(signature: Signature, request: Request, facts: Facts) -> list[Text]:
    """Whatever is installed."""
    if signature.irregular:
        return list(signature.irregular)
    reasons, floor = [request.exact_because], facts.settings.sage_min_tokens
    if signature.dtype not in HALF:
        reasons.append(say("refusal.dtype", dtype=signature.dtype, allowed=HALF))
    if signature.head_dim not in HEAD_DIMS:
        reasons.append(
            say("refusal.head_dim", head_dim=signature.head_dim, allowed=describe_values(HEAD_DIMS))
        )
    for axis, length in (("q_len", signature.q_len), ("kv_len", signature.kv_len)):
        if length < floor:
            reasons.append(say("route.under_sage_min", axis=axis, length=length, least=floor))
    if signature.causal:
        reasons.append(say("exact.causal"))
    return list(filter(None, reasons))


def _families(signature: Signature, facts: Facts) -> list[list[Candidate]]:
    names = (name for name in IN_PLACE_OF_SAGE if name in facts.kernels)
    return [variants.of(Candidate(name, bool(signature.mask)), facts) for name in names]


def _candidates(signature: Signature, request: Request, facts: Facts) -> Iterator[Candidate]:
    """Lazily, so that nothing is compiled for a call that Sage takes.

    Each drops the mask, and so leaves a mask that does more than hide keys to an exact kernel.
    """
    if "sage" in facts.kernels:
        yield Candidate("sage", bool(signature.mask))
    families = _families(signature, facts)
    substitutes = [each for family in families for each in family]
    best = variants.quickest(substitutes, signature, request, facts)
    # Where none takes the call, one of each family says why.
    yield from [best] if best else [family[0] for family in families]


def _quicker_than(
    sage: Candidate, signature: Signature, request: Request, facts: Facts
) -> Route | None:
    """A kernel that would have to compile first is left out, unless its time is known."""
    if not facts.settings.never_slower or signature.flops < SMALLEST_TIMED_FLOPS:
        return None
    others = [each for family in _families(signature, facts) for each in family]
    ready = [x for x in others if x in facts.timings or not facts.eligibility[x].would_compile]
    rivals = usable(ready, request, facts)
    times = timed([sage, *rivals], facts) if others else {}
    best = variants.quickest([each for each in rivals if each in times], signature, request, facts)
    if best is None or times.get(sage, 0) <= times[best] * OUTRUNS_SAGE:
        return None
    slower = say(
        "route.slower", backend=sage.as_text(), times=times[sage] / times[best], best=best.as_text()
    )
    return request.route(best, about("never_slower", slower))


def route(signature: Signature, request: Request, facts: Facts) -> Route:
    if reasons := reasons_to_stay_exact(signature, request, facts):
        return request.route(SDPA, *(about("sage", text) for text in reasons))
    for candidate in _candidates(signature, request, facts):
        if not (against := refusals(candidate, request, facts)):
            suits = say("route.suits_8_bit", dtype=signature.dtype, head_dim=signature.head_dim)
            if candidate.kernel == "sage":
                if quicker := _quicker_than(candidate, signature, request, facts):
                    return quicker
                suits = say("route.suits_sage", dtype=signature.dtype, head_dim=signature.head_dim)
            return request.route(candidate, *reasons, suits)
        reasons += (about(candidate.kernel, text) for text in against)
    return request.route(SDPA, *reasons or [say("route.no_8_bit")])
