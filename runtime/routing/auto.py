"""The rule of `auto`: Sage, or a kernel of its kind, for long calls that suit it; else SDPA."""

from __future__ import annotations

from ...kernels.contract import HALF, describe_values
from ...kernels.signature import Signature
from .facts import Facts, known_refusals, mask_is_removable, refusals
from .request import UNMASKED, Request, Route

HEAD_DIMS = (64, 96, 128)
EIGHT_BIT_KERNELS = ("sage", "kitchen")  # the first that can take a call gets it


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


def _try(name: str, signature: Signature, request: Request, facts: Facts) -> tuple[str, list[str]]:
    """The contender that would run the call on this kernel, and the reasons against it."""
    if not signature.mask:
        return name, refusals(name, request, facts)
    as_it_is = facts.standings[name].takes_masks and not signature.mask_per_query
    contender = name if as_it_is else name + UNMASKED
    if not known_refusals(contender, request, facts) and not mask_is_removable(facts):
        return contender, [f"the {signature.mask} mask does more than hide whole keys"]
    return contender, refusals(contender, request, facts)


def route(signature: Signature, request: Request, facts: Facts) -> Route:
    if reasons := reasons_to_stay_exact(signature, request, facts):
        return request.route("sdpa", *(f"sage: {text}" for text in reasons))
    names = [name for name in EIGHT_BIT_KERNELS if name in facts.kernels]
    for name in names:  # it grows by the safer kernels of those that were demoted
        contender, against = _try(name, signature, request, facts)
        if not against:
            kind = "Sage" if name == "sage" else "an 8-bit kernel"
            suits = f"{signature.dtype} with head_dim {signature.head_dim} suits {kind}"
            return request.route(contender, *reasons, suits)
        reasons += (f"{name}: {text}" for text in against)
        if (safer := facts.standings[contender].safer) and safer not in names:
            names.append(safer)
    return request.route("sdpa", *reasons or ["there is no 8-bit kernel"])
