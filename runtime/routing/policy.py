"""Decides which candidates may run a call, in what order, and says why.

It touches no tensor, and asks the planner for every fact. Where a request leaves the kernel to the
router, ranking.py picks it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...messages.message import Text, say
from ..calls.caller import Function
from ..guards.outcomes import Fault
from .planner import Planner
from .ranking import SPARSE, Ranking
from .request import COMFY, SDPA, Candidate, Request, Route, about, chosen

MASK_REMOVED = say("route.mask_removed")


def decide(request: Request, planner: Planner) -> tuple[Route, ...]:
    """Returns a call's routes in order. Each takes the calls that those before it fail."""
    while True:
        bans = planner.bans
        routes = list(_routes(request, planner))
        if planner.bans == bans:  # or a kernel failed while it was timed, and cannot have the call
            break
    routes += _retries(routes[-1], planner)
    return tuple(
        replace(route, reasons=(*route.reasons, MASK_REMOVED)) if route.drops_mask else route
        for route in routes
    )


def _routes(request: Request, planner: Planner) -> Iterator[Route]:
    route = Ranking(request, planner).never_slower(_first_choice(request, planner))
    if function := route.function:
        yield from _around_function(route, function, request, planner)
        return
    yield route
    if route.sparse:
        for each in _routes(request.as_dense(planner.settings), planner):
            yield replace(each, requested=route.requested)
    elif route.drops_mask or planner.has_demoted_layers(route.candidate):
        # Only then will calls come this way often enough to be worth a timing.
        exact = Ranking(replace(request, strict=False), planner).exact_fallback()
        yield exact
        if exact.candidate != SDPA:
            yield request.route(SDPA)
    elif route.candidate != SDPA:
        yield request.route(SDPA)


def _around_function(
    route: Route, function: Function, request: Request, planner: Planner
) -> list[Route]:
    """Returns the routes of a call that goes to someone else's function."""
    is_guarded, others = planner.settings.guards, list[Route]()
    exact = replace(request.route(SDPA), lost=route.lost)
    if route.untouched:
        substitute = replace(exact, replaces=function)
        if failure := planner.self_test_failure(function.runs, wait=function.owner != "shim"):
            return [substitute.after(about(route.backend, failure)), route]
        if is_guarded and function.has_substitute:
            # Where the substitute cannot help either, the caller gets the library's own error.
            return [route, substitute, route]
    if is_guarded and request.without_model:
        others = [replace(x, replaces=function) for x in _routes(request.without_model, planner)]
    elif is_guarded and not (function.only_because or planner.signature.malformed):
        if (function.owner, function.runs) != ("comfy", "sdpa"):  # or torch would only fail again
            others = [exact]
    if others and function.runs == "kitchen" and (failure := planner.self_test_failure("kitchen")):
        return [each.after(about("kitchen", failure)) for each in others]
    return [route, *others]


def _retries(last: Route, planner: Planner) -> Iterator[Route]:
    """Yields the routes that run a call on torch in another way, once the last one has raised."""
    signature, device = planner.signature, planner.signature.device
    if last.caller.fallback.only_because or device.kind == "unknown":
        return
    on_torch = replace(last, backend="sdpa", untouched=False, reasons=(say("route.retried"),))
    if signature.mask:
        yield replace(on_torch, retries=Fault.BAD_MASK)
    yield replace(on_torch, retries=Fault.NO_KERNEL)
    is_half = signature.dtype in ("float16", "bfloat16") and not signature.malformed
    if is_half and not (device.is_nvidia and device.arch >= 80):
        yield replace(on_torch, retries=Fault.BAD_DTYPE)
    if last.function:
        return
    # On AMD and Intel, torch picks kernels that then fail on some cards, drivers and shapes.
    if device.is_gpu and not (device.is_nvidia or signature.malformed):
        yield replace(on_torch, retries=Fault.FUSED_KERNEL)
    if signature.scores and not signature.capturing:
        yield replace(last.after(say("route.in_slices")), retries=Fault.OUT_OF_MEMORY)


def _first_choice(request: Request, planner: Planner) -> Route:
    caller, ranking = request.caller, Ranking(request, planner)
    fallback, own = caller.fallback, caller.model_function
    if fallback.owner == "watched":
        return replace(request.route(Candidate(fallback.runs)), untouched=True)
    if caller.library and (route := _left_to_library(caller.library, request, planner)):
        return route
    if own and request.without_model:
        reason = say("route.overridden", node=own.source) if own.source else say("route.preferred")
        return _on_function(own, reason, ranking)
    if fallback.only_because:
        return request.route(COMFY, fallback.only_because)
    wants_kernel = request.explicit and (request.names_a_kernel or request.backend == "fastest")
    if fallback.owner == "wrapper" and not wants_kernel:
        return request.route(COMFY, say("route.wrapped", pack=fallback.source))
    if not planner.signature.device.is_nvidia and (route := _without_nvidia(ranking)):
        return route
    if request.backend == "sdpa":
        return request.route(SDPA, chosen("sdpa"))
    if request.backend == "comfy":
        return _on_comfy(ranking)
    rules = {"auto": ranking.auto, "fastest": ranking.fastest, SPARSE: ranking.sparse}
    return rules[request.backend]() if request.backend in rules else _on_named_kernel(ranking)


def _left_to_library(library: Function, request: Request, planner: Planner) -> Route | None:
    """Returns the route of a pack's call that the library itself must run, if it must."""
    signature, reason, is_shim = planner.signature, library.only_because, library.owner == "shim"
    if not reason and signature.mask and signature.malformed:
        reason = say("route.library_ignores_mask", fault=signature.irregular[0])
    is_chosen = request.explicit and request.backend not in ("auto", "fastest")
    if not (reason or is_chosen or signature.mask or is_shim):
        kind = signature.device.kind
        reason = "" if kind in ("nvidia", "cpu") else say("route.hosts_choice", device=kind)
    if not reason:
        return None
    route = request.route(SDPA if is_shim else Candidate(library.runs), reason)
    has_lost = request.explicit and route.backend != request.backend
    return replace(route, untouched=True, lost=request.decided_by if has_lost else route.lost)


def _hosts_own(request: Request) -> Candidate:
    """Returns ComfyUI's own function as a candidate, where it can be called."""
    return COMFY if request.caller.fallback.owner == "comfy" else SDPA


def _on_function(function: Function, reason: Text, ranking: Ranking) -> Route:
    """Routes to ComfyUI's or the model's function, or to our checked adapter of its kernel."""
    request, kitchen = ranking.request, Candidate("kitchen")
    is_known = function.runs == "kitchen" and not request.caller.fallback.only_because
    if is_known and ranking.signature.device.is_nvidia and not ranking.refusals(kitchen):
        return replace(request.route(kitchen, reason), is_as_asked=True)
    return request.route(_hosts_own(request), reason)


def _on_comfy(ranking: Ranking) -> Route:
    request, caller = ranking.request, ranking.request.caller
    runs = caller.fallback.runs
    # ComfyUI's Sage function heeds a model that asks for exact attention.
    may_be_lossy = runs == "kitchen" or (runs == "other" and not caller.model_asks_exact)
    if request.exact_because and may_be_lossy and not caller.is_exact_in_stock:
        return request.route(SDPA, request.exact_because)
    return _on_function(caller.fallback, chosen("comfy"), ranking)


def _without_nvidia(ranking: Ranking) -> Route | None:
    """Returns the host's own choice, or None where the user has made another."""
    request, device = ranking.request, ranking.signature.device
    candidate, kind = _hosts_own(request), device.kind
    if request.backend == "fastest" and kind == "rocm":
        route = ranking.fastest()
        return request.route(candidate, *route.reasons) if route.backend == "sdpa" else route
    is_named = request.backend not in ("auto", "fastest")
    is_set = request.names_a_kernel and device.is_gpu and not request.by_flag
    if (is_named and request.explicit) or (is_set and not request.caller.library):
        return None
    if kind == "unknown":
        return request.route(candidate, *ranking.signature.irregular)
    if request.backend == candidate.kernel:
        return request.route(candidate, chosen(request.backend))
    if request.backend in ("sdpa", "comfy"):  # neither needs a GPU
        return request.route(candidate, say("route.left_as_it_was", device=kind))
    if device.is_gpu:
        return request.route(candidate, say("route.hosts_choice", device=kind))
    return request.route(candidate, say("refusal.not_nvidia", device=kind))


def _on_named_kernel(ranking: Ranking) -> Route:
    request, name, caller = ranking.request, ranking.request.backend, ranking.request.caller
    if caller.fallback.owner == "shim" and name == caller.fallback.runs:
        return request.route(SDPA, say("route.flash_shim"))
    candidate = _with_or_without_mask(name, ranking)
    if (variants := ranking.variants_of(candidate)) != [candidate]:
        if best := ranking.quickest_variant(variants):
            return replace(request.route(best, chosen(name)), is_as_asked=True)
        candidate = variants[0]
    if not (reasons := ranking.refusals(candidate)):
        is_called = caller.library and not request.explicit
        reason = say("route.called", backend=name) if is_called else chosen(name)
        return request.route(candidate, reason)
    # On other vendors' devices ComfyUI knows better than we do which kernel is safe.
    keep_host = not ranking.signature.device.is_nvidia and caller.fallback.runs != "sdpa"
    fallback = _hosts_own(request) if keep_host else SDPA
    return request.route(fallback, *(about(name, text) for text in reasons))


def _with_or_without_mask(name: str, ranking: Ranking) -> Candidate:
    """Lets a kernel that takes no mask have a call whose mask only hides keys."""
    as_it_is, dropping = Candidate(name), Candidate(name, drops_mask=True)
    if not ranking.signature.mask or ranking.planner.takes_mask(name):
        return as_it_is
    # Stock's flags leave masked calls exact, so they become lossy only where auto's would.
    if ranking.request.by_flag and ranking.reasons_to_stay_exact():
        return as_it_is
    return as_it_is if ranking.known_refusals(dropping) else dropping
