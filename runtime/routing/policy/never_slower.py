"""The one exception to the rule: it must not cost speed against stock ComfyUI on this machine."""

from __future__ import annotations

from collections.abc import Mapping

from ....kernels.signature import Signature
from ....messages.message import say
from ..request import SDPA, Candidate, Request, Route, about
from .facts import Facts, refusals, timed, usable
from .fastest import quickest

ALLOWANCE = 1.05
SMALLEST_TIMED_FLOPS = 4e9  # about 0.1 ms on a mid-range card, where launching costs as much
OWN_EXACT_KERNELS = ("triton",)


def _applies(route: Route, signature: Signature, request: Request, facts: Facts) -> bool:
    origin = request.origin
    if not facts.settings.never_slower or not signature.device.is_nvidia:
        return False
    if signature.irregular or signature.dropout or route.untouched:
        return False
    if route.backend == "comfy":  # ComfyUI's own function has lost cuDNN too, if it calls torch
        is_hosts = not (origin.has_unknown_keyword or origin.wrapper or route.by_model)
        return is_hosts and origin.host_runs == "sdpa"
    if route.backend != "sdpa":
        return request.backend == "auto"  # a kernel that the user named runs at any speed
    if request.backend == "sdpa":
        return request.by_flag
    return request.backend not in ("fastest", "sparse") and not request.must_run_as_asked


def _defeats_cudnn(signature: Signature, request: Request, facts: Facts) -> bool:
    """It fails on masked grouped heads and stalls on each new length, so it is not even timed."""
    is_masked_group = bool(signature.grouped and signature.mask)
    return is_masked_group or request.origin.text_encoder or facts.lengths_are_growing


def _stock_if_usable(signature: Signature, request: Request, facts: Facts) -> Candidate | None:
    if not facts.stock or (facts.stock == "cudnn" and _defeats_cudnn(signature, request, facts)):
        return None
    stock = Candidate(facts.stock)
    return None if refusals(stock, request, facts) else stock


def _keeps_up(ruled: Candidate, stock: Candidate, times: Mapping[Candidate, float]) -> bool:
    pays = ruled == SDPA or times[ruled] < times[SDPA]
    return pays and times[ruled] <= times[stock] * ALLOWANCE


def _measured(
    route: Route, ruled: Candidate, stock: Candidate | None, request: Request, facts: Facts
) -> Route | None:
    """None where the rule's route stands."""
    rivals = [ruled, *filter(None, [stock])]
    times = timed(rivals, facts)
    if any(name not in times for name in (SDPA, *rivals)):
        return None
    if stock and _keeps_up(ruled, stock, times):
        return None
    exact = [SDPA, *usable([*map(Candidate, OWN_EXACT_KERNELS)], request, facts)]
    times = timed([*rivals, *exact], facts)
    best = quickest({name: times[name] for name in exact if name in times}, facts)
    if stock is None:  # its time is unknown, so the quickest exact kernel sets the mark
        if best == ruled or _keeps_up(ruled, best, times):
            return None
    elif times[best] > times[stock] * ALLOWANCE:
        best = stock
    slower = say(
        "route.slower",
        backend=ruled.as_text(),
        times=times[ruled] / times[best],
        best=best.as_text(),
    )
    why_exact = route.reasons if ruled == SDPA else ()
    return request.route(best, *why_exact, about("never_slower", slower))


def _is_lossy_decoding(route: Route, signature: Signature, request: Request, facts: Facts) -> bool:
    """Where a pack calls Sage for one token, the guards would cost more than the attention."""
    is_called = request.origin.library and not request.explicit and not route.untouched
    return bool(is_called and signature.q_len == 1 and facts.eligibility[route.candidate].lossy)


def keep_up(route: Route, signature: Signature, request: Request, facts: Facts) -> Route:
    """The rule's route, or an exact one where the rule's would be slower than stock."""
    if facts.settings.never_slower and _is_lossy_decoding(route, signature, request, facts):
        return request.route(SDPA, about(route.backend, say("route.one_query")))
    if not _applies(route, signature, request, facts):
        return route
    ruled = SDPA if route.backend == "comfy" else route.candidate
    if signature.flops < SMALLEST_TIMED_FLOPS:
        too_small = about(route.backend, say("route.too_small"))
        return route if ruled == SDPA else request.route(SDPA, too_small)
    if ruled == SDPA and facts.stock == "sdpa":
        return route
    stock = _stock_if_usable(signature, request, facts)
    if quicker := _measured(route, ruled, stock, request, facts):
        return quicker
    # Inside ComfyUI's own function, nothing would show that the caller is a text encoder.
    candidate = ruled if request.origin.text_encoder else route.candidate
    untimed = [about("never_slower", facts.cannot_time)] if facts.cannot_time else []
    return request.route(candidate, *route.reasons, *untimed)
