"""The rule of `auto`: Sage, or a kernel of its kind, for long calls that suit it; else SDPA."""

from __future__ import annotations

from collections.abc import Iterator

from ....kernels.contract import HALF, describe_values
from ....kernels.signature import Signature
from ..request import SDPA, Candidate, Request, Route
from . import variants
from .facts import Facts, refusals

HEAD_DIMS = (64, 96, 128)
IN_PLACE_OF_SAGE = ("kitchen", "int8")  # the quickest of these that takes a call gets it


def reasons_to_stay_exact(signature: Signature, request: Request, facts: Facts) -> list[str]:
    """Whatever is installed."""
    if signature.irregular:
        return list(signature.irregular)
    reasons, floor = [request.exact_because], facts.settings.sage_min_tokens
    if signature.dtype not in HALF:
        reasons.append(f"dtype {signature.dtype} is not one of {', '.join(HALF)}")
    if signature.head_dim not in HEAD_DIMS:
        reasons.append(f"head_dim {signature.head_dim} is not {describe_values(HEAD_DIMS)}")
    for axis, length in (("q_len", signature.q_len), ("kv_len", signature.kv_len)):
        if length < floor:
            reasons.append(f"{axis} {length} is under sage_min_tokens ({floor})")
    if signature.causal:
        reasons.append("causal attention, as in language models, stays exact")
    return list(filter(None, reasons))


def _candidates(signature: Signature, request: Request, facts: Facts) -> Iterator[Candidate]:
    """Lazily, so that nothing is tested or timed for a call that Sage takes.

    Each drops the mask, and so leaves a mask that does more than hide keys to an exact kernel.
    """
    sage, *others = (Candidate(name, bool(signature.mask)) for name in ("sage", *IN_PLACE_OF_SAGE))
    if "sage" in facts.kernels:
        yield sage
    families = [variants.of(each, facts) for each in others if each.kernel in facts.kernels]
    substitutes = [each for family in families for each in family]
    best = variants.quickest(substitutes, signature, request, facts)
    # Where none takes the call, one of each family says why.
    yield from [best] if best else [family[0] for family in families]


def route(signature: Signature, request: Request, facts: Facts) -> Route:
    if reasons := reasons_to_stay_exact(signature, request, facts):
        return request.route(SDPA, *(f"sage: {text}" for text in reasons))
    for candidate in _candidates(signature, request, facts):
        if not (against := refusals(candidate, request, facts)):
            kind = "Sage" if candidate.kernel == "sage" else "an 8-bit kernel"
            suits = f"{signature.dtype} with head_dim {signature.head_dim} suits {kind}"
            return request.route(candidate, *reasons, suits)
        reasons += (f"{candidate.kernel}: {text}" for text in against)
    return request.route(SDPA, *reasons or ["there is no 8-bit kernel"])
