"""Measures each backend's time, error and memory, guards included."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...kernels.call import Call
from ...kernels.signature import Signature
from ..calls import reference, timing
from ..calls.errors import is_out_of_memory
from ..calls.samples import TYPICAL, Shape, random_call
from ..calls.scope import DIRECT, Choice, Scope
from ..guards.fingerprint import digest
from ..routing.ledger import Count
from ..routing.planner import Planner
from ..routing.request import Route, request_for
from ..routing.router import Router
from ..routing.timings import sound_times

BATCH_SECONDS = 0.02
SECONDS_PER_BACKEND = 1.0
CPU_TOKENS = 256

Result = dict[str, Any]  # backend, ms, error, scratch_mib, note


def _sized_for(device: torch.device, shape: Shape) -> Shape:
    """At full size a shape could take hours on a CPU."""
    if device.type == "cuda":
        return shape
    return replace(shape, q_len=min(shape.q_len, CPU_TOKENS), kv_len=min(shape.kv_len, CPU_TOKENS))


def built_in(device: torch.device) -> list[Shape]:
    return [_sized_for(device, shape) for shape in TYPICAL]


def _unmeasured(name: str, note: str) -> Result:
    return {"backend": name, "ms": None, "error": None, "scratch_mib": None, "note": note}


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    once = timing.seconds_per_call(run, device, 1)
    repeats, batches = timing.repeats_for(once, BATCH_SECONDS), int(SECONDS_PER_BACKEND / once)
    times = [timing.seconds_per_call(run, device, repeats) for _ in range(min(5, batches))]
    return statistics.median(times or [once])


def _measure(router: Router, name: str, call: Call) -> Result:
    routes: list[Route] = []

    def record(route: Route) -> Count:
        routes.append(route)
        return Count()

    request = request_for(Choice(name, "the benchmark"), DIRECT, router.host, router.settings)
    plan = Planner(router, Scope(), request, router.hardware.signature_of(call), record).plan(call)
    if plan.run and name in ("fastest", plan.route.backend):
        run = partial(plan.run, call)
        error = reference.error_against_float64(run(), call)
        ms, scratch = _seconds(run, call.q.device) * 1e3, timing.scratch_mib(run, call.q.device)
        if all(route.backend == plan.route.backend for route in routes):
            note = f"runs {plan.route.backend}" if name == "fastest" else ""
            return {"backend": name, "ms": ms, "error": error, "scratch_mib": scratch, "note": note}
    reasons = (routes[-1] if routes else plan.route).reasons
    return _unmeasured(name, "; ".join(text.removeprefix(f"{name}: ") for text in reasons))


def _key(router: Router, signature: Signature) -> str:
    mask = "mask" if signature.mask else signature.mask_label  # our own masks are all additive
    machine = router.safety.builds.machine(signature.device)
    return digest(machine, replace(signature, mask=mask).shape_class)


def stored_times(router: Router, signature: Signature) -> dict[str, float]:
    """Milliseconds by backend, if a call of this class of shape has been measured."""
    entries = router.benchmarks.entries()
    return sound_times(entries.get(_key(router, signature))) if entries else {}


def _measure_shape(
    router: Router, shape: Shape, device: torch.device, names: list[str], tick: Callable[[], None]
) -> Result:
    call, results = None, []
    for name in names:
        router.host.raise_if_cancelled()
        try:
            call = call or random_call(shape, device)
            results.append(_measure(router, name, call))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            results.append(_unmeasured(name, "out of memory"))
        tick()
    if call is None:
        return {"name": shape.name, "call": "", "results": results}
    signature = router.hardware.signature_of(call)
    router.benchmarks.put(_key(router, signature), {r["backend"]: r["ms"] for r in results})
    return {"name": shape.name, "call": str(signature), "results": results}


def run(
    router: Router,
    shapes: Sequence[Shape],
    device: torch.device,
    progress: Callable[[int, int], None],
) -> dict[str, Any]:
    described, verdicts = router.hardware.device(device), router.safety.verdicts
    # Random inputs have nothing that a sparse kernel could skip.
    dense = [k for k in router.allowed_kernels() if k.quality != "sparse" and not k.variants]
    kernels = [k for k in dense if verdicts.is_testable(k, described)]
    verdicts.start(kernels, described)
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
