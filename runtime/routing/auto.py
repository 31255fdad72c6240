"""The rule of `auto`: Sage, or a kernel of its kind, for long calls that suit it; else SDPA."""

from __future__ import annotations

from collections.abc import Iterator

from ...kernels.contract import HALF, describe_values
from ...kernels.signature import Signature
from . import variants
from .facts import Facts, known_refusals, mask_is_removable, refusals
from .request import UNMASKED, Request, Route, split_contender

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


def _contender(name: str, signature: Signature, facts: Facts) -> str:
    as_it_is = facts.standings[name].takes_masks and not signature.mask_per_query
    return name + UNMASKED if signature.mask and not as_it_is else name


def _mask_bars(contender: str, signature: Signature, request: Request, facts: Facts) -> bool:
    """The mask is read only where nothing else speaks against the kernel."""
    is_open = signature.mask and not known_refusals(contender, request, facts)
    return bool(is_open and not mask_is_removable(facts))


def _try(name: str, signature: Signature, request: Request, facts: Facts) -> tuple[str, list[str]]:
    """The contender that would run the call on this kernel, and the reasons against it."""
    contender = _contender(name, signature, facts)
    if _mask_bars(contender, signature, request, facts):
        return contender, [f"the {signature.mask} mask does more than hide whole keys"]
    return contender, refusals(contender, request, facts)


def _quickest_substitute(signature: Signature, request: Request, facts: Facts) -> list[str]:
    """Where none takes the call, one name of each family, so that each can say why."""
    families = [variants.of(name, facts) for name in IN_PLACE_OF_SAGE if name in facts.kernels]
    contenders = [_contender(name, signature, facts) for family in families for name in family]
    unbarred = [each for each in contenders if not _mask_bars(each, signature, request, facts)]
    best = variants.quickest(unbarred, signature, request, facts)
    return [split_contender(best)[0]] if best else [family[0] for family in families]


def _candidates(signature: Signature, request: Request, facts: Facts) -> Iterator[str]:
    """Lazily, so that nothing is tested or timed for a call that Sage takes."""
    if "sage" in facts.kernels:
        yield "sage"
    substitutes = _quickest_substitute(signature, request, facts)
    yield from substitutes
    names = [name for name in ("sage", *substitutes) if name in facts.kernels]
    for name in names:  # it grows by the safer kernels of those that were demoted
        safer = facts.standings[_contender(name, signature, facts)].safer
        if safer and safer not in names:
            names.append(safer)
            yield safer


def route(signature: Signature, request: Request, facts: Facts) -> Route:
    if reasons := reasons_to_stay_exact(signature, request, facts):
        return request.route("sdpa", *(f"sage: {text}" for text in reasons))
    for name in _candidates(signature, request, facts):
        contender, against = _try(name, signature, request, facts)
        if not against:
            kind = "Sage" if name == "sage" else "an 8-bit kernel"
            suits = f"{signature.dtype} with head_dim {signature.head_dim} suits {kind}"
            return request.route(contender, *reasons, suits)
        reasons += (f"{name}: {text}" for text in against)
    return request.route("sdpa", *reasons or ["there is no 8-bit kernel"])
