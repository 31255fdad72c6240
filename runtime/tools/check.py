"""Compares results with exact attention: on calls that go wrong in the field, or on a capture."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ...kernels.backends import sdpa
from ...kernels.call import Bias, Call, Runner
from ...kernels.contract import EXACT_TOLERANCE
from ..calls import reference
from ..calls.caller import DIRECT
from ..calls.choice import use
from ..calls.samples import Shape, random_call
from ..calls.scope import Scope
from ..routing.planner import Planner
from ..routing.request import Candidate
from ..routing.router import Router
from ..system.findings import brief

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

    def call(self, device: torch.device | str) -> Call:
        """Makes its inputs on a device."""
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


class Outcome(NamedTuple):
    """What came of one case."""

    route: str
    error: float
    fault: str  # empty where the result is right


def _fault(
    call: Call, before: list[torch.Tensor], out: torch.Tensor, error: float, tolerance: float
) -> str:
    if not out.isfinite().all():
        return "the result is not finite"
    if not all(map(torch.equal, call.qkv, before)):
        return "an input was altered"
    return "" if error <= tolerance else f"the error is over {tolerance}"


def run_case(router: Router, case: Case, device: torch.device | str) -> Outcome:
    """Runs a case through torch's own name for SDPA, as a pack would call it."""
    call = case.call(device)
    before = [tensor.clone() for tensor in call.qkv]
    router.ledger.begin(None)
    try:
        with use(case.backend):
            out = torch.nn.functional.scaled_dot_product_attention(
                *call.qkv, call.mask.tensor, scale=call.scale, enable_gqa=call.gqa
            )
    except Exception as error:
        return Outcome("none", float("nan"), f"it raised {brief(error)}")
    rows = router.ledger.current.rows()
    if not rows:
        return Outcome("none", float("nan"), "the call did not reach the router")
    route, missed = rows[-1].route, reference.error_against_float64(out, call)
    kernel = router.kernels.get(route.backend)
    fault = _fault(call, before, out, missed, kernel.tolerance if kernel else EXACT_TOLERANCE)
    return Outcome(f"{route.backend} ({'; '.join(map(str, route.reasons))})", missed, fault)


def _outcome(run: Runner, call: Call, tolerance: float) -> tuple[str, str]:
    try:
        out = run(call.with_copied_inputs())
        if not out.isfinite().all():
            if all(tensor.isfinite().all() for tensor in call.qkv):
                return "", "WRONG: the result holds NaN or infinity"
            return "", "not judged: the inputs already hold NaN or infinity"
        error = reference.error_against_float64(out, call, ROWS)
    except Exception as failure:
        return "", f"WRONG: it raised {brief(failure)}"
    verdict = "right" if error <= tolerance else f"WRONG: over its tolerance of {tolerance}"
    return f"{error:.1e}", verdict


def on_every_backend(router: Router, call: Call) -> list[tuple[str, str, str]]:
    """Runs a call unguarded, so that a fault shows. Gives each backend, error and result."""
    signature = router.hardware.signature_of(call)
    router.self_tests.wait_for(router.allowed_kernels(), signature.device)
    planner = Planner(router, Scope(), signature, DIRECT)
    rows = [("sdpa", *_outcome(sdpa.prepare(signature), call, EXACT_TOLERANCE))]
    for name, kernel in router.kernels.items():
        if reasons := planner.known_refusals(Candidate(name)):
            rows.append((name, "", f"not run: {'; '.join(map(str, reasons))}"))
        else:
            rows.append((name, *_outcome(kernel.prepare(signature), call, kernel.tolerance)))
    return rows
