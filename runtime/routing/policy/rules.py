"""Decides which candidates may run a call, in what order, and says why.

It is pure: it touches no tensor, reads no global and starts nothing. Where a fact is missing it
answers with a Need, which the planner meets before it asks again.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ....kernels.signature import Signature
from ....messages.message import Message, Text, say
from ...calls.errors import UnsupportedAttention
from ...calls.origin import Library, Runs
from ..request import COMFY, SDPA, Candidate, Request, Route, about, as_dense, chosen
from ..sparse import policy
from . import auto, fastest, never_slower, variants
from .facts import Facts, Need, known_refusals, refusals

MASK_REMOVED = say("route.mask_removed")


def _left_to_library(signature: Signature, request: Request, library: Library) -> Route | None:
    reason, kind = library.passes, signature.device.kind
    if not reason and signature.mask and signature.malformed:
        reason = say("route.library_ignores_mask", fault=signature.irregular[0])
    is_chosen = request.explicit and request.backend not in ("auto", "fastest")
    if not (reason or is_chosen or signature.mask or library.is_shim):
        reason = "" if kind in ("nvidia", "cpu") else say("route.hosts_choice", device=kind)
    if not reason:
        return None
    route = request.route(SDPA if library.is_shim else Candidate(library.backend), reason)
    has_lost = request.explicit and route.backend != request.backend
    return replace(route, untouched=True, lost=request.decided_by if has_lost else route.lost)


def _hosts_own(request: Request) -> Candidate:
    return COMFY if request.origin.hosted and not request.origin.routed_only else SDPA


def _on_function_that(
    runs: Runs, reason: Text, signature: Signature, request: Request, facts: Facts
) -> Route:
    """Where it only calls comfy-kitchen, our adapter does instead, and the result is checked."""
    is_known = runs == "kitchen" and not request.origin.has_unknown_keyword
    if is_known and signature.device.is_nvidia and not refusals(Candidate(runs), request, facts):
        return replace(request.route(Candidate(runs), reason), is_as_asked=True)
    return request.route(_hosts_own(request), reason)


def _by_the_model(signature: Signature, request: Request, facts: Facts) -> Route:
    origin = request.origin
    reason = say("route.preferred")
    if origin.override:
        reason = say("route.overridden", node=origin.override)
    return _on_function_that(origin.model_runs, reason, signature, request, facts)


def _on_comfy(signature: Signature, request: Request, facts: Facts) -> Route:
    origin, reason = request.origin, chosen("comfy")
    may_be_lossy = origin.host_runs == "kitchen" or (
        origin.host_runs == "other" and not origin.model_exact  # ComfyUI's Sage heeds the model
    )
    if request.exact_because and may_be_lossy and not origin.host_exact:
        return request.route(SDPA, request.exact_because)
    return _on_function_that(origin.host_runs, reason, signature, request, facts)


def _without_nvidia(signature: Signature, request: Request, facts: Facts) -> Route | None:
    """The host's own choice, unless the user has made another."""
    candidate, kind = _hosts_own(request), signature.device.kind
    if request.backend == "fastest" and kind == "rocm":
        route = fastest.route(signature, request, facts)
        return request.route(candidate, *route.reasons) if route.backend == "sdpa" else route
    is_named = request.backend not in ("auto", "fastest")
    is_set = request.names_a_kernel and signature.device.is_gpu and not request.by_flag
    if (is_named and request.explicit) or (is_set and not request.origin.library):
        return None
    if kind == "unknown":
        return request.route(candidate, *signature.irregular)
    if request.backend == candidate.kernel:
        return request.route(candidate, chosen(request.backend))
    if request.backend in ("sdpa", "comfy"):  # neither needs a GPU
        return request.route(candidate, say("route.left_as_it_was", device=kind))
    if signature.device.is_gpu:
        return request.route(candidate, say("route.hosts_choice", device=kind))
    return request.route(candidate, say("refusal.not_nvidia", device=kind))


def _settled(signature: Signature, request: Request, facts: Facts) -> Route | None:
    """The route where the rules have no kernel of ours to choose."""
    origin, device = request.origin, signature.device
    if origin.library and (route := _left_to_library(signature, request, origin.library)):
        return route
    if request.by_model:
        return _by_the_model(signature, request, facts)
    if origin.has_unknown_keyword:
        return request.route(COMFY, say("route.unknown_keyword"))
    wants_kernel = request.explicit and (request.names_a_kernel or request.backend == "fastest")
    if origin.wrapper and not wants_kernel:
        return request.route(COMFY, say("route.wrapped", pack=origin.wrapper))
    if not device.is_nvidia and (route := _without_nvidia(signature, request, facts)):
        return route
    if request.backend == "sdpa":
        return request.route(SDPA, chosen("sdpa"))
    return _on_comfy(signature, request, facts) if request.backend == "comfy" else None


def _candidate_for(name: str, signature: Signature, request: Request, facts: Facts) -> Candidate:
    """A kernel that takes no mask can still have the call, if its mask only hides keys."""
    as_it_is, dropping = Candidate(name), Candidate(name, drops_mask=True)
    if not signature.mask or facts.eligibility[as_it_is].takes_masks:
        return as_it_is
    # Stock's flags leave masked calls exact, so they become lossy only where auto's would.
    if request.by_flag and auto.reasons_to_stay_exact(signature, request, facts):
        return as_it_is
    return as_it_is if known_refusals(dropping, request, facts) else dropping


def _on_named_kernel(signature: Signature, request: Request, facts: Facts) -> Route:
    name = request.backend
    candidate = _candidate_for(name, signature, request, facts)
    if (library := request.origin.library) and library.is_shim and name == library.backend:
        return request.route(SDPA, say("route.flash_shim"))
    if (family := variants.of(candidate, facts)) != [candidate]:
        if best := variants.quickest(family, signature, request, facts):
            return replace(request.route(best, chosen(name)), is_as_asked=True)
        candidate = family[0]
    if not (reasons := [about(name, text) for text in refusals(candidate, request, facts)]):
        is_called = request.origin.library and not request.explicit
        return request.route(
            candidate, say("route.called", backend=name) if is_called else chosen(name)
        )
    # On other vendors' devices ComfyUI knows better than we do which kernel is safe.
    keep_host = not signature.device.is_nvidia and request.origin.host_runs != "sdpa"
    return request.route(_hosts_own(request) if keep_host else SDPA, *reasons)


def _by_the_rule(signature: Signature, request: Request, facts: Facts) -> Route:
    if route := _settled(signature, request, facts):
        return route
    if request.backend == "fastest":
        return fastest.route(signature, request, facts)
    if request.backend == "auto":
        return auto.route(signature, request, facts)
    if request.backend == policy.NAME:
        return policy.route(signature, request, facts)
    return _on_named_kernel(signature, request, facts)


def _has_a_substitute(route: Route, signature: Signature, facts: Facts) -> bool:
    """Whether torch could do what the caller's own function fails to do."""
    origin = route.origin
    if not facts.settings.guards or origin.has_unknown_keyword or signature.malformed:
        return False
    if origin.library:
        return not origin.library.passes
    return bool(origin.wrapper or origin.host_runs != "sdpa")


def _exact_route(signature: Signature, request: Request, facts: Facts) -> Route:
    lenient = replace(request, strict=False)
    if request.backend == "fastest":
        return fastest.route(signature, lenient, facts, as_fallback=True)
    return never_slower.keep_up(request.route(SDPA), signature, lenient, facts)


def _from(route: Route, signature: Signature, request: Request, facts: Facts) -> Iterator[Route]:
    """That route, and those that take the calls which it fails. The last one cannot fail."""
    yield route
    if route.is_callers_own:
        if request.without_model and facts.settings.guards:
            yield from _routes(signature, request.without_model, facts)
        elif not request.by_model and _has_a_substitute(route, signature, facts):
            yield replace(request.route(SDPA), lost=route.lost)
    elif route.sparse:
        for each in _routes(signature, as_dense(request, facts.settings), facts):
            yield replace(each, requested=route.requested)
    elif route.drops_mask or facts.eligibility[route.candidate].has_demoted_layers:
        # Only then will calls come this way often enough to be worth a timing.
        yield (exact := _exact_route(signature, request, facts))
        if exact.candidate != SDPA:
            yield request.route(SDPA)
    elif route.candidate != SDPA:
        yield request.route(SDPA)


def _failed_self_test(route: Route, facts: Facts) -> list[Text]:
    """Of comfy-kitchen, where ComfyUI's own function would only call it."""
    origin = route.origin
    runs = origin.model_runs if route.by_model else origin.host_runs
    if route.backend != "comfy" or runs != "kitchen":
        return []
    reasons = facts.eligibility[Candidate(runs)].refusals
    failed = [x for x in reasons if isinstance(x, Message) and x.code == "refusal.self_test_failed"]
    return [about(runs, reason) for reason in failed]


def _routes(signature: Signature, request: Request, facts: Facts) -> Iterator[Route]:
    route = never_slower.keep_up(_by_the_rule(signature, request, facts), signature, request, facts)
    first, *others = _from(route, signature, request, facts)
    if others and (reasons := _failed_self_test(first, facts)):
        return iter(each.after(*reasons) for each in others)
    return iter((first, *others))


def decide(signature: Signature, request: Request, facts: Facts) -> tuple[Route, ...] | Need:
    refused = [say("route.mended", fault=fault) for fault in request.origin.mended]
    try:
        return tuple(
            replace(route, reasons=(*route.reasons, *[MASK_REMOVED] * route.drops_mask, *refused))
            for route in _routes(signature, request, facts)
        )
    except Need as need:
        return need.with_traceback(None)


def unsupported(signature: Signature, request: Request, *reasons: Text) -> UnsupportedAttention:
    return UnsupportedAttention(
        say(
            "route.unsupported",
            backend=request.backend,
            who=request.decided_by,
            call=signature.as_message(),
            reasons=reasons,
        )
    )


def enforce(signature: Signature, request: Request, route: Route) -> None:
    """For on_unsupported=error."""
    must_run = request.must_run_as_asked or (request.strict and route.untouched)
    if must_run and route.backend != request.backend and not route.is_as_asked:
        raise unsupported(signature, request, *route.reasons)
