"""Decides which backend runs a call, and says why. It touches no tensor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...kernels.base import Kernel
from ...kernels.registry import KERNELS
from ...kernels.signature import Signature
from ..calls.scope import DIRECT, WRAPPED, Choice, Origin
from ..guards import demotions
from ..guards import verdicts as backends
from ..system import settings
from ..system.host import HOST

AUTO_HEAD_DIMS = (64, 96, 128)


class UnsupportedAttention(RuntimeError):
    """The chosen backend cannot run a call, and on_unsupported is "error"."""


@dataclass(frozen=True)
class Route:
    backend: str
    reasons: tuple[str, ...]
    requested: str
    decided_by: str
    exact: bool = False  # lossy kernels were ruled out


@dataclass(frozen=True)
class Request:
    backend: str
    decided_by: str
    origin: Origin
    strict: bool = False
    exact: str = ""  # why lossy kernels are ruled out, if they are
    explicit: bool = False  # from a selector or use()

    def route(self, backend: str, *reasons: str) -> Route:
        return Route(backend, reasons, self.backend, self.decided_by, bool(self.exact))


def request_for(choice: Choice | None, origin: Origin) -> Request:
    """The model decides first, then a selector or use(), then a launch flag, then the setting."""
    if choice is WRAPPED and origin.wrapper:
        origin = DIRECT
    if choice:
        request = Request(choice.backend, choice.source, origin, choice.strict, choice.exact, True)
    elif HOST.launch_backend:
        request = Request(HOST.launch_backend, f"launch flag {HOST.launch_flag}", origin)
    else:
        request = Request(settings.current().backend, "setting", origin)
    if origin.model_choice or origin.model_exact:
        exact = f"the model asks for exact attention ({origin.model_exact})"
        return replace(request, decided_by="model", strict=False, exact=exact)
    if origin.host_exact and not (request.explicit and request.backend in KERNELS):
        return replace(request, exact="ComfyUI keeps text encoders and VAEs on exact attention")
    if request.backend == "fastest" and settings.current().precision == "exact":
        return replace(request, exact="the precision setting is exact")
    return request


def _refusals(kernel: Kernel, call: Signature, request: Request) -> list[str]:
    """Every reason that is known without a self-test."""
    reasons = [request.exact] if kernel.lossy and request.exact else []
    if not call.device.is_nvidia:
        return [*reasons, *Kernel.device_refusals(kernel, call.device), *call.irregular]
    problem = backends.load_problem(kernel)
    reasons += [problem] if problem else kernel.refusals(call)
    if request.backend == "auto" and not call.irregular:
        floor = settings.current().sage_min_tokens
        if call.head_dim not in AUTO_HEAD_DIMS:
            reasons = [reason for reason in reasons if not reason.startswith("head_dim ")]
            reasons.append(f"head_dim {call.head_dim} is not one of 64, 96, 128")
        for axis, length in (("q_len", call.q_len), ("kv_len", call.kv_len)):
            if length < floor:
                reasons.append(f"{axis} {length} is under sage_min_tokens ({floor})")
    return reasons


def verified_refusals(kernel: Kernel, call: Signature, request: Request) -> list[str]:
    """Waits for the self-test where nothing else rules the kernel out."""
    if reasons := _refusals(kernel, call, request):
        return reasons
    verdict = backends.verdict(kernel, call.device, wait=not call.capturing)
    if verdict is None:
        return ["it has not been self-tested, which cannot wait during graph capture"]
    if verdict.state != "working":
        return [f"it failed its self-test: {verdict.detail}"]
    return kernel.refusals(call, verdict.traits)


def wanted(request: Request) -> list[Kernel]:
    if request.backend == "fastest":
        return [kernel for kernel in KERNELS.values() if kernel.bits >= 8]
    name = "sage" if request.backend == "auto" else request.backend
    return [KERNELS[name]] if name in KERNELS else []


def _settled(call: Signature, request: Request) -> Route | None:
    """The route where no kernel of ours is in question."""
    origin = request.origin
    if origin.model_choice:
        return request.route("comfy", origin.model_choice)
    if origin.wrapper and not (request.explicit and request.backend in (*KERNELS, "fastest")):
        return request.route("comfy", f"{origin.wrapper} wraps SDPA, and its wrapper runs the call")
    own = "comfy" if origin.hosted else "sdpa"
    if not call.device.is_nvidia and (
        request.backend in ("auto", "fastest") or not request.explicit
    ):
        reason = f"device {call.device.kind} is not an NVIDIA GPU"
        return request.route(own, *(call.irregular if call.device.kind == "unknown" else [reason]))
    if request.backend in ("sdpa", "comfy"):
        backend = own if request.backend == "comfy" else "sdpa"
        return request.route(backend, f"{request.backend} was chosen")
    return None


def may_use_kernel(call: Signature, request: Request) -> bool:
    if _settled(call, request):
        return False
    return any(not _refusals(kernel, call, request) for kernel in wanted(request))


def contenders(call: Signature, request: Request) -> list[Kernel]:
    """The kernels that `fastest` may time on this call."""
    hopeful = [kernel for kernel in wanted(request) if not _refusals(kernel, call, request)]
    if not call.capturing:
        backends.start_self_tests(hopeful, call.device)
    return [kernel for kernel in hopeful if not verified_refusals(kernel, call, request)]


def _fall_back(call: Signature, request: Request, name: str, reasons: list[str]) -> Route:
    # On other vendors' devices ComfyUI knows better than we do which kernel is safe.
    keep_host = not call.device.is_nvidia and not request.origin.host_is_sdpa
    return request.route("comfy" if keep_host else "sdpa", *(f"{name}: {text}" for text in reasons))


def decide(
    call: Signature,
    request: Request,
    fastest: Callable[[list[Kernel]], Route],
    churn_refusal: Callable[[Kernel], str | None],
) -> Route:
    if route := _settled(call, request):
        return route
    if request.backend == "fastest":
        if kernels := contenders(call, request):
            return fastest(kernels)
        return request.route("sdpa", *(call.irregular or ["no other backend takes this call"]))
    (kernel,) = wanted(request)
    reasons = verified_refusals(kernel, call, request)
    if not reasons and (demotion := demotions.find(kernel, call)):
        reasons = [f"demoted: {demotion.reason}"]
        safer = KERNELS.get(kernel.safer or "")
        if safer and demotion.by_data and not verified_refusals(safer, call, request):
            if not demotions.find(safer, call):
                return request.route(safer.name, f"{kernel.name}: {reasons[0]}")
    if not reasons and (churn := churn_refusal(kernel)):
        reasons = [churn]
    if reasons:
        return _fall_back(call, request, kernel.name, reasons)
    if request.backend == "auto":
        return request.route(kernel.name, f"{call.dtype} with head_dim {call.head_dim} suits Sage")
    return request.route(kernel.name, f"{kernel.name} was chosen")


def enforce(call: Signature, request: Request, route: Route) -> None:
    """on_unsupported=error. Steps outside a selector's window are exact by the user's own wish."""
    refused = request.backend in KERNELS and route.backend != request.backend
    if request.strict and refused and not request.exact:
        raise UnsupportedAttention(
            f"The attention backend {request.backend}, chosen by {request.decided_by}, cannot run "
            f"this call ({call}): {'; '.join(route.reasons)}. "
            "Choose another backend, or set on_unsupported to fallback."
        )
