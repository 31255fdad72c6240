"""Decides which backend runs a call, and says why.

It is pure: it touches no tensor, reads no global and starts nothing. Where a fact is missing it
answers with a Need, which the planner meets before it asks again.
"""

from __future__ import annotations

from dataclasses import replace

from ...kernels.signature import Signature
from ..calls.scope import Library
from . import auto, fastest, never_slower, sparse, variants
from .facts import Facts, Need, known_refusals, mask_is_removable, refusals
from .request import UNMASKED, Request, Route


class UnsupportedAttention(RuntimeError):
    """The chosen backend cannot run a call, and on_unsupported is "error"."""


def _left_to_library(signature: Signature, request: Request, library: Library) -> Route | None:
    reason, kind = library.passes, signature.device.kind
    if not reason and signature.mask and signature.malformed:
        reason = f"it ignores the mask, and so must the router: {signature.irregular[0]}"
    is_chosen = request.explicit and request.backend not in ("auto", "fastest")
    if not (reason or is_chosen or signature.mask or library.is_provided):
        reason = "" if kind in ("nvidia", "cpu") else f"device {kind} is not an NVIDIA GPU"
    if not reason:
        return None
    route = request.route("sdpa" if library.is_provided else library.backend, reason)
    has_lost = request.explicit and route.backend != request.backend
    return replace(route, untouched=True, lost=request.decided_by if has_lost else route.lost)


def _settled(signature: Signature, request: Request) -> Route | None:
    """The route where no kernel of ours is in question."""
    origin, device = request.origin, signature.device
    if origin.library and (route := _left_to_library(signature, request, origin.library)):
        return route
    if origin.model_choice:
        return request.route("comfy", origin.model_choice)
    wants_kernel = request.explicit and (request.names_a_kernel or request.backend == "fastest")
    if origin.wrapper and not wants_kernel:
        return request.route("comfy", f"{origin.wrapper} wraps SDPA, and its wrapper runs the call")
    own = "comfy" if origin.hosted and not origin.routed_only else "sdpa"
    if not device.is_nvidia and (request.backend in ("auto", "fastest") or not request.explicit):
        reason = f"device {device.kind} is not an NVIDIA GPU"
        return request.route(own, *(signature.irregular if device.kind == "unknown" else [reason]))
    keeps_exact_itself = origin.host_runs == "sdpa" or origin.host_exact or origin.model_exact
    if request.backend == "comfy" and request.exact_because and not keeps_exact_itself:
        return request.route("sdpa", request.exact_because)
    if request.backend in ("sdpa", "comfy"):
        backend = own if request.backend == "comfy" else "sdpa"
        return request.route(backend, f"{request.backend} was chosen")
    return None


def _fall_back(signature: Signature, request: Request, reasons: list[str]) -> Route:
    # On other vendors' devices ComfyUI knows better than we do which kernel is safe.
    keep_host = not signature.device.is_nvidia and request.origin.host_runs != "sdpa"
    return request.route("comfy" if keep_host else "sdpa", *reasons)


def _contender_for(name: str, signature: Signature, request: Request, facts: Facts) -> str:
    """A kernel that takes no mask can still have the call, if its mask only hides keys."""
    if not signature.mask or facts.standings[name].takes_masks:
        return name
    # Stock's flags leave masked calls exact, so they become lossy only where auto's would.
    if request.by_flag and auto.reasons_to_stay_exact(signature, request, facts):
        return name
    if known_refusals(name + UNMASKED, request, facts) or not mask_is_removable(facts):
        return name
    return name + UNMASKED


def _on_named_kernel(signature: Signature, request: Request, facts: Facts) -> Route:
    name = request.backend
    contender = _contender_for(name, signature, request, facts)
    if (library := request.origin.library) and library.is_provided and name == library.backend:
        return request.route("sdpa", "the router stands in for flash-attn, with exact attention")
    if (family := variants.of(contender, facts)) != [contender]:
        if best := variants.quickest(family, signature, request, facts):
            return replace(request.route(best, f"{name} was chosen"), is_as_asked=True)
        contender = family[0]
    if not (reasons := [f"{name}: {text}" for text in refusals(contender, request, facts)]):
        is_called = request.origin.library and not request.explicit
        return request.route(contender, f"{name} was {'called' if is_called else 'chosen'}")
    if (safer := facts.standings[contender].safer) and not known_refusals(
        contender, request, facts
    ):
        contender = _contender_for(safer, signature, request, facts)
        if not refusals(contender, request, facts):
            return request.route(contender, *reasons)
    return _fall_back(signature, request, reasons)


def _by_the_rule(signature: Signature, request: Request, facts: Facts) -> Route:
    if route := _settled(signature, request):
        return route
    if request.backend == "fastest":
        return fastest.route(signature, request, facts)
    if request.backend == "auto":
        return auto.route(signature, request, facts)
    if request.backend == sparse.NAME:
        return sparse.route(signature, request, facts)
    return _on_named_kernel(signature, request, facts)


def decide(signature: Signature, request: Request, facts: Facts) -> Route | Need:
    try:
        route = _by_the_rule(signature, request, facts)
        route = never_slower.keep_up(route, signature, request, facts)
        refused = (f"torch refused it, as {fault}" for fault in request.origin.mended)
        return replace(route, reasons=(*route.reasons, *refused))
    except Need as need:
        return need.with_traceback(None)


def enforce(signature: Signature, request: Request, route: Route) -> None:
    """For on_unsupported=error."""
    must_run = request.must_run_as_asked or (request.strict and route.untouched)
    if must_run and route.backend != request.backend and not route.is_as_asked:
        raise UnsupportedAttention(
            f"The attention backend {request.backend}, chosen by {request.decided_by}, cannot run "
            f"this call ({signature}): {'; '.join(route.reasons)}. "
            "Choose another backend, or set on_unsupported to fallback."
        )
