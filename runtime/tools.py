"""Times the backends, and holds them to exact attention, for `bench`, `check` and `replay`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..kernels.backends import sdpa
from ..kernels.call import Bias, Call
from ..kernels.contract import Kernel
from ..messages.message import Text, say
from .calls import reference, timing
from .calls.caller import DIRECT
from .calls.choice import Choice, use
from .calls.errors import is_out_of_memory
from .calls.reference import NOT_FINITE, all_finite, verify
from .calls.samples import TYPICAL, Shape, random_call
from .calls.scope import Scope
from .routing import policy
from .routing.ledger.rows import Count
from .routing.planner import Planner
from .routing.request import SDPA, Candidate, Route, request_for, split
from .routing.router import Router

CPU_TOKENS = 256

Result = dict[str, Any]  # backend, ms, error, scratch_mib, note


def _sized_for(device: torch.device, shape: Shape) -> Shape:
    """At full size a shape could take hours on a CPU."""
    if device.type == "cuda":
        return shape
    return replace(shape, q_len=min(shape.q_len, CPU_TOKENS), kv_len=min(shape.kv_len, CPU_TOKENS))


def built_in(device: torch.device) -> list[Shape]:
    """Lists the typical shapes, cut down to what this device can run."""
    return [_sized_for(device, shape) for shape in TYPICAL]


def _unmeasured(name: str, note: Text) -> Result:
    return {"backend": name, "ms": None, "error": None, "scratch_mib": None, "note": note}


def _planner(router: Router, call: Call) -> Planner:
    return Planner(router, Scope(), router.hardware.signature_of(call), DIRECT, call)


def _try_out(router: Router, call: Call, name: str) -> tuple[Result, Candidate | None]:
    """Measures a backend's error and memory, and names what ran, if that was as asked."""
    planner, counts = _planner(router, call), defaultdict[Route, Count](Count)
    request = request_for(Choice(name, say("who.benchmark")), DIRECT, router.host, router.settings)
    plan = planner.plan(request, policy.decide(request, planner), counts.__getitem__)
    route = plan.route
    if name in ("fastest", route.backend):
        error = reference.error_against_float64(plan.run(call), call)
        may_reset = router.host.is_own_process
        scratch = timing.scratch_mib(partial(plan.run, call), call.q.device, may_reset)
        route = [each for each, count in counts.items() if count.count][-1]
        if route.candidate == plan.route.candidate:
            note = say("timing.runs", backend=route.backend) if name == "fastest" else ""
            found = {"error": error, "scratch_mib": scratch}
            return _unmeasured(name, note) | found, route.candidate
    own = [split(each)[1] if split(each)[0] == name else each for each in route.reasons]
    return _unmeasured(name, say("route.clauses", reasons=own)), None


def _time(router: Router, call: Call, candidates: list[Candidate]) -> dict[Candidate, float]:
    """Times these candidates against each other, and stores the times for `fastest`."""
    with router.timings.lock:
        result = (planner := _planner(router, call)).autotune(candidates)
        if SDPA in result.ms:
            router.timings.put_benchmark(planner.signature, result.charged(), result.is_doubtful)
    router.invalidate()
    return result.ms


def _measure_shape(
    router: Router, shape: Shape, device: torch.device, names: list[str], tick: Callable[[], None]
) -> Result:
    call, times = None, {}
    tried: list[tuple[Result, Candidate | None]] = []
    for name in names:
        router.host.raise_if_cancelled()
        try:
            call = call or random_call(shape, device)
            if name == "fastest":  # it comes last, and chooses by the others' times
                times = _time(router, call, [each for _, each in tried if each])
            tried.append(_try_out(router, call, name))
            if names == [name]:
                times = _time(router, call, [SDPA])
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            tried.append((_unmeasured(name, say("timing.starved")), None))
        tick()
    row = {"name": shape.name, "call": "", "heading": shape.name, "results": [x for x, _ in tried]}
    if call is None:
        return row
    signature = router.hardware.signature_of(call)
    for result, candidate in tried:
        if candidate:
            result["ms"] = times.get(candidate) or router.timings.of(signature).get(candidate)
            result["note"] = result["note"] if result["ms"] else say("timing.no_time")
    # A node's shapes all have its name, and one that was cut down is not what its name says.
    heading = say("timing.heading", name=shape.name, call=(said := signature.as_message()))
    if device.type != "cuda" and CPU_TOKENS in (shape.q_len, shape.kv_len):
        heading = say("timing.heading_on_cpu", call=said, most=CPU_TOKENS)
    return row | {"call": said, "heading": heading}


def benchmark(
    router: Router,
    shapes: Sequence[Shape],
    device: torch.device,
    progress: Callable[[int, int], None],
) -> dict[str, Any]:
    """Benchmarks every backend that works here on each shape."""
    described, verdicts = router.hardware.device(device), router.self_tests
    timed = (kernel for kernel in router.allowed_kernels() if kernel.is_timed)
    kernels = [kernel for kernel in timed if verdicts.is_testable(kernel, described)]
    verdicts.wait_for(kernels, described)
    names = ["sdpa", *(kernel.name for kernel in kernels), *(["fastest"] if kernels else [])]
    shapes = list(dict.fromkeys(_sized_for(device, shape) for shape in shapes))
    total = len(shapes) * len(names)
    steps = iter(range(1, total + 1))
    with torch.inference_mode():
        rows = [
            _measure_shape(router, shape, device, names, lambda: progress(next(steps), total))
            for shape in shapes
        ]
    return {"format": 1, "device": described.name or device.type, "shapes": rows}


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
