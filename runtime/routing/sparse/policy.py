"""The policy for `sparse`: which calls get it, on which kernel, and up to what share it pays."""

from __future__ import annotations

from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

from ....kernels.signature import Signature
from ....messages.message import Text, say
from ..policy import auto, never_slower, variants
from ..policy.facts import Facts, refusals, timed
from ..request import Candidate, Request, Route, SparseRoute, about, as_dense, chosen
from .budget import LEAST_KEEP
from .costs import KERNELS, Costs

NAME = "sparse"
MOST_KEEP = 0.75
WORTHWHILE = 0.9  # of the dense route's time
UNTIMED_MS = 1e6  # so long that fixed costs do not count


class _Way(NamedTuple):
    costs: Costs
    candidate: Candidate
    twin: Candidate


def _dense(signature: Signature, request: Request, facts: Facts) -> Route:
    dense = as_dense(request, facts.settings)
    return never_slower.keep_up(auto.route(signature, dense, facts), signature, dense, facts)


def _reasons_to_stay_dense(signature: Signature, request: Request, facts: Facts) -> list[Text]:
    floor = facts.settings.sparse_min_tokens
    lengths = ("q_len", signature.q_len), ("kv_len", signature.kv_len)
    reasons = [
        say("sparse.too_short", axis=axis, length=n, least=floor)
        for axis, n in lengths
        if n < floor
    ]
    return list(filter(None, [request.exact_because, request.origin.dense_because, *reasons]))


def _kernels(facts: Facts) -> list[Costs]:
    return [each for each in KERNELS if each.backend in facts.kernels] or [KERNELS[0]]


def _lacking(facts: Facts) -> list[Text]:
    """Why this machine has no sparse kernel at all. What an update would mend comes first."""
    each = [facts.eligibility[Candidate(x.backend)].lacking for x in reversed(_kernels(facts))]
    return list(dict.fromkeys(text for texts in each for text in texts)) if all(each) else []


def _ways(signature: Signature, request: Request, facts: Facts) -> tuple[list[_Way], list[Text]]:
    """Those that take the call, and the reasons against the others that this machine has."""
    ways, reasons = [], []
    for costs in _kernels(facts):
        candidate = Candidate(costs.backend, drops_mask=bool(signature.mask))
        twins = variants.of(candidate._replace(kernel=costs.twin), facts)
        if against := refusals(candidate, request, facts):
            reasons.append((bool(facts.eligibility[candidate].lacking), against))
        elif twin := variants.quickest(twins, signature, request, facts):
            ways.append(_Way(costs, candidate, twin))
        else:
            reasons.append((False, [say("sparse.no_variant", backend=costs.twin)]))
    return ways, min(reasons, key=itemgetter(0), default=(False, []))[1]


def _quickest(ways: list[_Way], tokens: int, facts: Facts) -> _Way:
    """By their twins' times: a sample of a few heads would overrate the cost of launches."""
    times = timed([way.twin for way in ways], facts) if len(ways) > 1 else {}
    if any(way.twin not in times for way in ways):
        return ways[0]
    return min(ways, key=lambda x: x.costs.milliseconds(x.costs.usual_keep, tokens, times[x.twin]))


def _most_that_pays(way: _Way, signature: Signature, request: Request, facts: Facts) -> float:
    if not facts.settings.never_slower:
        return MOST_KEEP
    dense = _dense(signature, request, facts).candidate
    times = timed([way.twin, dense], facts)
    if not {way.twin, dense} <= times.keys():
        times = dict.fromkeys((way.twin, dense), UNTIMED_MS)
    tokens = min(signature.q_len, signature.kv_len)
    return min(MOST_KEEP, way.costs.keep_within(WORTHWHILE * times[dense], tokens, times[way.twin]))


def route(signature: Signature, request: Request, facts: Facts) -> Route:
    """What is not sparse runs as under `auto`.

    Video models make short calls too, so on_unsupported=error lets those pass, unless no call
    could be sparse on this machine.
    """

    def dense(reasons: list[Text], by_design: bool) -> Route:
        found = _dense(signature, request, facts)
        why = *(about(NAME, text) for text in reasons), *found.reasons
        return replace(found, requested=NAME, reasons=why, is_as_asked=by_design)

    if not request.exact_because and (lacking := _lacking(facts)):
        return dense(lacking, by_design=False)
    if reasons := _reasons_to_stay_dense(signature, request, facts):
        return dense(reasons, by_design=True)
    if signature.capturing:
        return dense([say("sparse.in_capture")], by_design=False)
    ways, reasons = _ways(signature, request, facts)
    if not ways:
        return dense(reasons, by_design=False)
    tokens = min(signature.q_len, signature.kv_len)
    way = _quickest(ways, tokens, facts)
    most = 1.0 if request.sparse.keep else _most_that_pays(way, signature, request, facts)
    if most < LEAST_KEEP:
        return dense([say("sparse.no_gain")], by_design=True)
    grouping = way.costs.grouping_tokens / tokens / way.costs.per_share
    found = request.route(way.candidate, chosen(NAME))
    return replace(found, sparse=SparseRoute(way.twin.kernel, most, grouping), is_as_asked=True)
