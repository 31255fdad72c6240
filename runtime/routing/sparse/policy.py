"""The policy for `sparse`: which calls get it, on which variant, and up to what share it pays."""

from __future__ import annotations

from dataclasses import replace

from ....kernels.signature import Signature
from ....messages.message import Text, say
from ..policy import auto, never_slower, variants
from ..policy.facts import Facts, refusals, timed
from ..request import Candidate, Request, Route, SparseRoute, about, as_dense, chosen
from .budget import LEAST_KEEP

NAME, DENSE_TWIN = "sparse", "int8"
MOST_KEEP = 0.75
# Grouping, ranking and pooling take this share of the dense twin's time, a further
# OVERHEAD_TOKENS / tokens of it, and a fixed time. Measured: see docs/kernels.md.
OVERHEAD, OVERHEAD_TOKENS, OVERHEAD_MS = 0.08, 5600, 0.9
WORTHWHILE = 0.9  # of the dense route's time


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


def _most_that_pays(
    variant: Candidate, signature: Signature, request: Request, facts: Facts
) -> float:
    if not facts.settings.never_slower:
        return MOST_KEEP
    dense = _dense(signature, request, facts).candidate
    times = timed([variant, dense], facts)
    worthwhile = WORTHWHILE - OVERHEAD - OVERHEAD_TOKENS / min(signature.q_len, signature.kv_len)
    if {variant, dense} <= times.keys():
        worthwhile += WORTHWHILE * (times[dense] / times[variant] - 1)
        worthwhile -= OVERHEAD_MS / times[variant]
    return min(MOST_KEEP, worthwhile)


def route(signature: Signature, request: Request, facts: Facts) -> Route:
    """What is not sparse runs as under `auto`.

    Video models make short calls too, so on_unsupported=error lets those pass, unless no call
    could be sparse on this machine.
    """

    def dense(reasons: list[Text], by_design: bool) -> Route:
        found = _dense(signature, request, facts)
        why = *(about(NAME, text) for text in reasons), *found.reasons
        return replace(found, requested=NAME, reasons=why, is_as_asked=by_design)

    if not request.exact_because and (lacking := facts.eligibility[Candidate(NAME)].lacking):
        return dense(list(lacking), by_design=False)
    if reasons := _reasons_to_stay_dense(signature, request, facts):
        return dense(reasons, by_design=True)
    if signature.capturing:
        return dense([say("sparse.in_capture")], by_design=False)
    candidate = Candidate(NAME, drops_mask=bool(signature.mask))
    if reasons := refusals(candidate, request, facts):
        return dense(reasons, by_design=False)
    twins = variants.of(candidate._replace(kernel=DENSE_TWIN), facts)
    if (variant := variants.quickest(twins, signature, request, facts)) is None:
        return dense([say("sparse.no_variant", backend=DENSE_TWIN)], by_design=False)
    most = 1.0 if request.sparse.keep else _most_that_pays(variant, signature, request, facts)
    if most < LEAST_KEEP:
        return dense([say("sparse.no_gain")], by_design=True)
    found = request.route(candidate, chosen(NAME))
    return replace(found, sparse=SparseRoute(variant.kernel, most))
