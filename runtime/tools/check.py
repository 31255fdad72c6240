"""Compares results with exact attention: on calls that go wrong in the field, or on a capture."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...kernels.backends import sdpa
from ...kernels.call import Bias, Call
from ...kernels.contract import Kernel
from ..calls.caller import DIRECT
from ..calls.choice import use
from ..calls.reference import NOT_FINITE, all_finite, verify
from ..calls.samples import Shape, random_call
from ..calls.scope import Scope
from ..routing.planner import Planner
from ..routing.request import Candidate
from ..routing.router import Router

BASE = Shape("", 1, 2, 2, 1024, 1024, 128)
SHORT = replace(BASE, heads=1, kv_heads=1, q_len=16, kv_len=16)
ROWS = 512  # of a replayed call, that are compared


def _hide_large_keys(call: Call) -> Call:
    call.k[:, :, 512:] *= 8
    return call.replace(mask=Bias(torch.arange(1024, device=call.q.device)[None] < 512))


def _zero_channel(call: Call) -> Call:
    call.v[..., 5] = 0
    return call


def _zero_item(call: Call) -> Call:
    for tensor in call.qkv:
        tensor[1] = 0
    return call


@dataclass(frozen=True)
class Case:
    """A call that is known to crash some kernel, or to go silently wrong on it."""

    name: str
    shape: Shape
    alter: Callable[[Call], Call] = lambda call: call
    backend: str = "sage"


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
    Case("scale 1.0", BASE, lambda call: call.replace(scale=1.0)),
    Case("K aliases Q", BASE, lambda call: call.replace(k=call.q.add_(1))),
    *(Case(f"{keys} keys", replace(BASE, kv_len=keys)) for keys in (77, 257)),
    Case("a V channel of zeros", replace(BASE, heads=3, kv_heads=3), _zero_channel),
    Case("a batch item of zeros", replace(BASE, batch=2), _zero_item),
    Case("V near 1e5", replace(BASE, dtype="bfloat16"), lambda call: call.replace(v=call.v * 1e5)),
    Case(
        "a large offset on every key",
        replace(BASE, heads=4, kv_heads=4),
        lambda call: call.replace(k=call.k + 30),
    ),
    Case("a batch of 65,536", Shape("", 65536, 1, 1, 4, 4, 64)),
)


def _on_torch(call: Call) -> Tensor:
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*call.qkv, call.mask.tensor, scale=call.scale, enable_gqa=call.gqa)


def run_case(router: Router, case: Case, device: torch.device | str) -> tuple[str, float, str]:
    """Runs a case through torch's SDPA, as a pack would. Gives its route, error and any fault."""
    call = case.alter(random_call(case.shape, device))
    router.ledger.begin(None)
    with use(case.backend):
        outcome = verify(_on_torch, call)
    if not (rows := router.ledger.current.rows()):
        return "none", outcome.error, outcome.trouble or "the call did not reach the router"
    route = rows[-1].route
    fault = outcome.fault(router.kernels.get(route.backend, Kernel).tolerance)
    return f"{route.backend} ({'; '.join(map(str, route.reasons))})", outcome.error, fault


def on_every_backend(router: Router, call: Call) -> list[tuple[str, str, str]]:
    """Runs a call unguarded, so that a fault shows. Gives each backend, error and result."""
    signature = router.hardware.signature_of(call)
    router.self_tests.wait_for(router.allowed_kernels(), signature.device)
    planner = Planner(router, Scope(), signature, DIRECT)

    def row(name: str, kernel: Kernel | None = None) -> tuple[str, str, str]:
        if reasons := planner.known_refusals(Candidate(name)):
            return name, "", f"not run: {'; '.join(map(str, reasons))}"
        outcome = verify((kernel or sdpa).prepare(signature), call.with_copied_inputs(), ROWS)
        if outcome is NOT_FINITE and not all(map(all_finite, call.qkv)):
            return name, "", "not judged: the inputs already hold NaN or infinity"
        error = "" if math.isnan(outcome.error) else f"{outcome.error:.1e}"
        fault = outcome.fault((kernel or Kernel).tolerance)
        return name, error, f"WRONG: {fault}" if fault else "right"

    return [row("sdpa"), *(row(name, kernel) for name, kernel in router.kernels.items())]
