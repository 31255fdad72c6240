"""The policy for `fastest`: whatever measured quickest on this class of shape."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ...kernels.contract import Kernel
from ...kernels.signature import Signature
from .facts import Facts, Standing, known_refusals, mask_is_removable, timed, usable
from .request import UNMASKED, Request, Route

FEWEST_BITS = 8
TIE = 1.02
GUARD_MS = 0.005  # what the guard adds to a call beyond the part that is timed
UNMASK_FROM_FLOPS = 5e10  # below this, waiting to read the mask costs more than it can gain
SLOWED_BY_MASKS = ("sdpa", "cudnn")  # a mask rules out the quickest kernel of each


def entrants(kernels: Iterable[Kernel], exact: bool) -> list[Kernel]:
    """Those that it would time, if they take the call."""
    bits = 16 if exact else FEWEST_BITS
    return [k for k in kernels if k.bits >= bits and k.quality != "sparse" and not k.variants]


def quickest(timings: Mapping[str, float], facts: Facts) -> str:
    """Ties go to the more exact backend, and then to torch's own."""
    times = {name: ms + GUARD_MS * (name != "sdpa") for name, ms in timings.items()}

    def preference(name: str) -> tuple[int, bool, float]:
        return -facts.standings[name].bits, name != "sdpa", times[name]

    best = min(times.values())
    return min((name for name in times if times[name] <= best * TIE), key=preference)


def _may_enter(standing: Standing) -> bool:
    return standing.bits >= FEWEST_BITS and not (standing.is_sparse or standing.variants)


def _contenders(signature: Signature, request: Request, facts: Facts) -> list[str]:
    names = [name for name in facts.kernels if _may_enter(facts.standings[name])]
    if signature.mask and signature.flops >= UNMASK_FROM_FLOPS and not signature.irregular:
        helped = [
            name
            for name in ("sdpa", *names)
            if name in SLOWED_BY_MASKS or not facts.standings[name].takes_masks
        ]
        more = [n + UNMASKED for n in helped if not known_refusals(n + UNMASKED, request, facts)]
        names += more if mask_is_removable(facts) else []
    return usable(names, request, facts)


def route(signature: Signature, request: Request, facts: Facts) -> Route:
    if not (contenders := _contenders(signature, request, facts)):
        return request.route("sdpa", *(signature.irregular or ["no other backend takes this call"]))
    timings = timed(contenders, facts)
    if "sdpa" not in timings:
        return request.route("sdpa", facts.cannot_time)
    best = quickest(timings, facts)
    reason = "measured fastest"
    if best != "sdpa":
        reason += f", {timings['sdpa'] / timings[best]:.1f} times sdpa's speed"
    untimed = [f"{name}: {facts.cannot_time}" for name in contenders if name not in timings]
    return request.route(best, reason, *filter(None, [request.exact_because]), *untimed)
