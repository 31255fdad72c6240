"""Decides which backend runs a call, and says why.

It is pure: it touches no tensor, reads no global and starts nothing. Where a fact is missing it
answers with a Need, which the planner meets before it asks again.
"""

from __future__ import annotations

from ...kernels.contract import HALF
from ...kernels.signature import Signature
from . import fastest
from .facts import Facts, Need, known_refusals, refusals
from .request import Request, Route

AUTO_HEAD_DIMS = (64, 96, 128)


class UnsupportedAttention(RuntimeError):
    """The chosen backend cannot run a call, and on_unsupported is "error"."""


def _settled(signature: Signature, request: Request) -> Route | None:
    """The route where no kernel of ours is in question."""
    origin, device = request.origin, signature.device
    if origin.model_choice:
        return request.route("comfy", origin.model_choice)
    wants_kernel = request.explicit and (request.names_a_kernel or request.backend == "fastest")
    if origin.wrapper and not wants_kernel:
        return request.route("comfy", f"{origin.wrapper} wraps SDPA, and its wrapper runs the call")
    own = "comfy" if origin.hosted and not origin.compiled else "sdpa"
    if not device.is_nvidia and (request.backend in ("auto", "fastest") or not request.explicit):
        reason = f"device {device.kind} is not an NVIDIA GPU"
        return request.route(own, *(signature.irregular if device.kind == "unknown" else [reason]))
    if request.backend in ("sdpa", "comfy"):
        backend = own if request.backend == "comfy" else "sdpa"
        return request.route(backend, f"{request.backend} was chosen")
    return None


def _fall_back(signature: Signature, request: Request, reasons: list[str]) -> Route:
    # On other vendors' devices ComfyUI knows better than we do which kernel is safe.
    keep_host = not signature.device.is_nvidia and request.origin.host_runs != "sdpa"
    return request.route("comfy" if keep_host else "sdpa", *reasons)


def _outside_the_rule(signature: Signature, request: Request, facts: Facts) -> list[str]:
    """Why `auto` keeps a call exact, whatever is installed."""
    if signature.irregular:
        return list(signature.irregular)
    reasons, floor = [request.exact_because], facts.settings.sage_min_tokens
    if signature.dtype not in HALF:
        reasons.append(f"dtype {signature.dtype} is not one of {', '.join(HALF)}")
    if signature.head_dim not in AUTO_HEAD_DIMS:
        reasons.append(f"head_dim {signature.head_dim} is not one of 64, 96, 128")
    for axis, length in (("q_len", signature.q_len), ("kv_len", signature.kv_len)):
        if length < floor:
            reasons.append(f"{axis} {length} is under sage_min_tokens ({floor})")
    return list(filter(None, reasons))


def _on_kernel(name: str, why: str, signature: Signature, request: Request, facts: Facts) -> Route:
    if not (reasons := [f"{name}: {text}" for text in refusals(name, request, facts)]):
        return request.route(name, why)
    standing = facts.standings[name]
    by_data = standing.demotion and standing.demotion.by_data
    if by_data and standing.safer and not known_refusals(name, request, facts):
        if not refusals(standing.safer, request, facts):
            return request.route(standing.safer, *reasons)
    return _fall_back(signature, request, reasons)


def _route(signature: Signature, request: Request, facts: Facts) -> Route:
    if route := _settled(signature, request):
        return route
    if request.backend == "fastest":
        return fastest.route(signature, request, facts)
    if request.backend != "auto":
        why = f"{request.backend} was chosen"
        return _on_kernel(request.backend, why, signature, request, facts)
    if reasons := _outside_the_rule(signature, request, facts):
        return request.route("sdpa", *(f"sage: {text}" for text in reasons))
    why = f"{signature.dtype} with head_dim {signature.head_dim} suits Sage"
    return _on_kernel("sage", why, signature, request, facts)


def decide(signature: Signature, request: Request, facts: Facts) -> Route | Need:
    try:
        return _route(signature, request, facts)
    except Need as need:
        return need.with_traceback(None)


def enforce(signature: Signature, request: Request, route: Route) -> None:
    """on_unsupported=error. Steps outside a selector's window are exact by the user's own wish."""
    refused = request.names_a_kernel and route.backend != request.backend
    if request.strict and refused and not request.exact_because:
        raise UnsupportedAttention(
            f"The attention backend {request.backend}, chosen by {request.decided_by}, cannot run "
            f"this call ({signature}): {'; '.join(route.reasons)}. "
            "Choose another backend, or set on_unsupported to fallback."
        )
