"""Measures each backend's time, error and memory, guards included."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...kernels.registry import KERNELS
from ...kernels.signature import Signature
from ..calls import reference, timing
from ..calls.describe import Arguments, describe, describe_device
from ..calls.errors import is_out_of_memory
from ..calls.samples import TYPICAL, Shape, random_call
from ..calls.scope import DIRECT, Choice, Scope
from ..guards import fingerprint as identity
from ..guards import verdicts as backends
from ..routing import ledger, policy
from ..routing.planner import Planner
from ..system import settings
from ..system.findings import Finding
from ..system.host import HOST
from ..system.storage import Cache

RESULTS = Cache("benchmarks.json")
BATCH_SECONDS = 0.02
SECONDS_PER_BACKEND = 1.0
CLEARLY_QUICKER = 1.15
CPU_TOKENS = 256

Result = dict[str, Any]  # backend, ms, error, scratch_mib, note


def built_in(device: torch.device) -> list[Shape]:
    """At full size these would take hours on a CPU."""
    if device.type == "cuda":
        return list(TYPICAL)
    return [
        replace(s, q_len=min(s.q_len, CPU_TOKENS), kv_len=min(s.kv_len, CPU_TOKENS))
        for s in TYPICAL
    ]


def _result(name: str, note: str) -> Result:
    return {"backend": name, "ms": None, "error": None, "scratch_mib": None, "note": note}


def _measure(name: str, given: Arguments) -> Result:
    request = policy.request_for(Choice(name, "the benchmark"), DIRECT)
    faults: list[str] = []
    planner = Planner(Scope(), request, describe(given), recorded=False, on_fault=faults.append)
    plan, device = planner.plan(given), given.q.device
    if plan.run is None or (name != "fastest" and plan.route.backend != name):
        return _result(
            name, "; ".join(text.removeprefix(f"{name}: ") for text in plan.route.reasons)
        )
    run = partial(plan.run, *given)
    error = reference.error_against_float64(run(), given)
    once = timing.seconds_per_call(run, device, 1)
    repeats, batches = (
        timing.repeats_for(once, BATCH_SECONDS),
        min(5, int(SECONDS_PER_BACKEND / once)),
    )
    seconds = statistics.median(
        [timing.seconds_per_call(run, device, repeats) for _ in range(batches)] or [once]
    )
    scratch = timing.scratch_mib(run, device)
    if faults:
        return _result(name, faults[0])
    note = f"runs {plan.route.backend}" if name == "fastest" else ""
    return {
        "backend": name,
        "ms": seconds * 1e3,
        "error": error,
        "scratch_mib": scratch,
        "note": note,
    }


def contestants(device: torch.device) -> list[str]:
    described = describe_device(device)
    kernels = [kernel for kernel in KERNELS.values() if backends.testable(kernel, described)]
    backends.start_self_tests(kernels, described)
    return ["sdpa", *(kernel.name for kernel in kernels)]


def measure_call(given: Arguments, names: Sequence[str], tick: Callable[[], None]) -> list[Result]:
    results = []
    for name in names:
        HOST.raise_if_cancelled()
        try:
            results.append(_measure(name, given))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            results.append(_result(name, "out of memory"))
        tick()
    return results


def _key(call: Signature) -> str:
    mask = "mask" if call.mask else call.mask_label  # the benchmark's own masks are additive
    return identity.digest(identity.machine(call.device), replace(call, mask=mask).shape_class)


def _measure_shape(
    shape: Shape, device: torch.device, names: list[str], tick: Callable[[], None]
) -> Result:
    try:
        given = random_call(shape, device)
    except torch.cuda.OutOfMemoryError:
        return {
            "name": shape.name,
            "call": "",
            "results": [_result(name, "out of memory") for name in names],
        }
    call, results = describe(given), measure_call(given, names, tick)
    RESULTS.put(_key(call), {result["backend"]: result["ms"] for result in results})
    return {"name": shape.name, "call": str(call), "results": results}


def run(
    shapes: Sequence[Shape], device: torch.device, progress: Callable[[int, int], None]
) -> dict[str, Any]:
    names = contestants(device)
    names += ["fastest"] if len(names) > 1 else []
    total = len(shapes) * len(names)
    steps = iter(range(1, total + 1))
    with torch.inference_mode():
        rows = [
            _measure_shape(shape, device, names, lambda: progress(next(steps), total))
            for shape in shapes
        ]
    return {"format": 1, "device": describe_device(device).name or device.type, "shapes": rows}


def _times(row: ledger.Row) -> tuple[float, float] | None:
    """Milliseconds as the row ran, and on the quickest backend that it may use."""
    stored = RESULTS.entries().get(_key(row.call))
    times = (
        {name: ms for name, ms in stored.items() if isinstance(ms, float)}
        if isinstance(stored, dict)
        else {}
    )
    if row.route.backend not in times:
        return None
    bits = 16 if row.route.exact or settings.current().precision == "exact" else 8
    allowed = [ms for name, ms in times.items() if name in KERNELS and KERNELS[name].bits >= bits]
    return row.count * times[row.route.backend], row.count * min(
        [*allowed, times.get("sdpa", float("inf"))]
    )


def advice(rows: list[ledger.Row]) -> Iterator[Finding]:
    open_rows = (
        [row for row in rows if row.route.requested != "fastest"] if RESULTS.entries() else []
    )
    pairs = list(filter(None, map(_times, open_rows)))
    ran, best = sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs)
    if best and ran / best >= CLEARLY_QUICKER:
        summary = (
            f"By the benchmark, fastest would run this workflow's attention {ran / best:.1f} times "
            f"as fast, saving about {(ran - best) / 1e3:.2g} s."
        )
        yield Finding("fastest-is-quicker", "info", summary, "Set the backend to fastest.")
