"""Calls that crash or go silently wrong in the field, and the `check` that runs them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from ...kernels.base import EXACT_TOLERANCE
from ...kernels.registry import KERNELS
from ..calls import reference
from ..calls.describe import Arguments
from ..calls.samples import Shape, random_call
from ..calls.scope import use
from ..routing import ledger
from ..system.findings import brief

BASE = Shape("", 1, 2, 2, 1024, 1024, 128)
SHORT = replace(BASE, heads=1, kv_heads=1, q_len=16, kv_len=16)


def _unchanged(call: Arguments) -> Arguments:
    return call


def _hide_large_keys(call: Arguments) -> Arguments:
    call.k[:, :, 512:] *= 8
    return call._replace(mask=torch.arange(1024, device=call.q.device)[None] < 512)


def _zero_channel(call: Arguments) -> Arguments:
    call.v[..., 5] = 0
    return call


def _zero_item(call: Arguments) -> Arguments:
    for tensor in call[:3]:
        tensor[1] = 0
    return call


@dataclass(frozen=True)
class Case:
    name: str
    shape: Shape
    alter: Callable[[Arguments], Arguments] = _unchanged
    backend: str = "sage"

    def call(self, device: torch.device | str) -> Arguments:
        return self.alter(random_call(self.shape, device))


CASES = (
    Case("a plain long call", BASE, backend="auto"),
    *(
        Case(f"head_dim {width}", replace(SHORT, head_dim=width), backend="auto")
        for width in (40, 160, 256, 384, 512)
    ),
    Case("float32", replace(SHORT, head_dim=64, dtype="float32")),
    Case("16 tokens", SHORT),
    *(
        Case(
            f"masked GQA in {dtype}",
            Shape("", 1, 16, 4, 256, 256, 128, dtype, "causal_additive"),
            backend="auto",
        )
        for dtype in ("float16", "bfloat16")
    ),
    Case("half the keys masked", BASE, _hide_large_keys),
    Case("scale 1.0", BASE, lambda call: call._replace(scale=1.0)),
    Case("K aliases Q", BASE, lambda call: call._replace(k=call.q.add_(1))),
    *(Case(f"{keys} keys", replace(BASE, kv_len=keys)) for keys in (77, 257)),
    Case("a V channel of zeros", replace(BASE, heads=3, kv_heads=3), _zero_channel),
    Case("a batch item of zeros", replace(BASE, batch=2), _zero_item),
    Case(
        "V near 1e5",
        replace(BASE, dtype="bfloat16"),
        lambda call: call._replace(v=call.v * 1e5),
    ),
    Case(
        "a large offset on every key",
        replace(BASE, heads=4, kv_heads=4),
        lambda call: call._replace(k=call.k + 30),
    ),
    Case("a batch of 65,536", Shape("", 65536, 1, 1, 4, 4, 64)),
)


@dataclass(frozen=True)
class Outcome:
    case: str
    route: str
    error: float
    fault: str  # empty where the result is right


def _fault(
    call: Arguments, before: list[torch.Tensor], out: torch.Tensor, error: float, backend: str
) -> str:
    tolerance = KERNELS[backend].tolerance if backend in KERNELS else EXACT_TOLERANCE
    if not out.isfinite().all():
        return "the result is not finite"
    if not all(map(torch.equal, call[:3], before)):
        return "an input was altered"
    return "" if error <= tolerance else f"the error is over {tolerance}"


def run_case(case: Case, device: torch.device | str) -> Outcome:
    """Through torch's own name for SDPA, as a pack would call it."""
    call = case.call(device)
    before = [tensor.clone() for tensor in call[:3]]
    ledger.clear()
    try:
        with use(case.backend):
            out = torch.nn.functional.scaled_dot_product_attention(
                *call[:6], scale=call.scale, enable_gqa=call.gqa
            )
    except Exception as error:
        return Outcome(case.name, "none", float("nan"), f"it raised {brief(error)}")
    rows = ledger.current().rows()
    if not rows:
        return Outcome(case.name, "none", float("nan"), "the call did not reach the router")
    route, missed = rows[-1].route, reference.error_against_float64(out, call)
    fault = _fault(call, before, out, missed, route.backend)
    return Outcome(case.name, f"{route.backend} ({'; '.join(route.reasons)})", missed, fault)


def run_all(device: torch.device) -> Iterator[Outcome]:
    return (run_case(case, device) for case in CASES)
