"""`fastest`: times the eligible backends on a class of shape, once, and stores the result."""

from __future__ import annotations

import statistics
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from ...kernels.base import Kernel
from ...kernels.layout import unbroadcast
from ...kernels.registry import KERNELS
from ...kernels.signature import Signature
from ..calls import timing
from ..calls.describe import Arguments, describe
from ..calls.errors import RestartNeeded, is_out_of_memory, is_sticky
from ..guards import demotions
from ..guards import fingerprint as identity
from ..guards.guard import sampled_error
from ..system.findings import brief, log
from ..system.host import HOST, is_cancellation
from ..system.storage import Cache

TIMINGS = Cache("tuning.json")
UNMASKED = "unmasked"  # not a backend: remove the mask, then take the fastest for what is left
MOST_FLOPS = 6e12  # larger calls are timed on some of their heads
TIME_LIMIT = 5.0  # seconds of timing after which no further round starts
ROUNDS = 5
BATCH_SECONDS = 0.005
HOPELESS = 1.5
TIE = 1.02
GUARD_MS = 0.005  # what the guard adds to a call beyond the part that is timed

Timings = dict[str, float | None]  # milliseconds; None for a backend that failed or was too lossy
Runner = Callable[[Arguments], Tensor]
_lock = threading.RLock()  # two tunings at once would time each other


def key_for(call: Signature, kernels: list[Kernel]) -> str:
    versions = [(kernel.name, kernel.load()) for kernel in kernels]
    shape = (*call.shape_class[1:], call.mask_per_query, call.mask_per_head)
    return identity.digest(identity.machine(call.device), versions, shape)


def stored(key: str) -> Timings | None:
    entry = TIMINGS.entries().get(key)
    timings = entry.get("ms") if isinstance(entry, dict) else None
    if not isinstance(timings, dict) or not isinstance(timings.get("sdpa"), float):
        return None
    known = ("sdpa", UNMASKED, *KERNELS)
    return {
        name: ms if isinstance(ms, float) else None for name, ms in timings.items() if name in known
    }


def quickest(timings: Mapping[str, float | None]) -> str:
    """Ties go to the more exact backend, and then to torch's own."""
    times = {
        name: ms + GUARD_MS * (name != "sdpa") for name, ms in timings.items() if ms is not None
    }

    def preference(name: str) -> tuple[int, bool, float]:
        bits = KERNELS[name].bits if name in KERNELS else 16 if name == "sdpa" else 0
        return -bits, name != "sdpa", times[name]

    best = min(times.values())
    return min((name for name in times if times[name] <= best * TIE), key=preference)


def bounded(given: Arguments, call: Signature) -> Arguments:
    """Views of part of the call, small enough to time many times over."""
    share = MOST_FLOPS / call.flops
    if share >= 1:
        return given
    items = max(1, int(call.batch * share))
    share *= call.batch / items
    kv_heads = max(1, min(call.kv_heads, int(call.kv_heads * share)))
    share *= call.kv_heads / kv_heads
    heads = kv_heads * call.heads // call.kv_heads
    rows = call.q_len if call.causal else max(16384, int(call.q_len * share))
    return given._replace(
        q=given.q[:items, :heads, :rows],
        k=given.k[:items, :kv_heads],
        v=given.v[:items, :kv_heads],
        mask=None if given.mask is None else unbroadcast(given.mask)[:items, :heads, :rows],
    )


def _accurate(name: str, runner: Runner, sample: Arguments) -> bool:
    """Also the warm-up: compiling and planning happen here."""
    out = runner(sample)
    kernel = KERNELS.get(name)
    return kernel is None or sampled_error(out, describe(sample), sample) <= kernel.tolerance


def _race(runs: dict[str, Callable[[], object]], device: torch.device) -> dict[str, float]:
    deadline = time.monotonic() + TIME_LIMIT
    seen = {name: [timing.seconds_per_call(run, device, 1)] for name, run in runs.items()}
    racing = list(runs)
    for round_ in range(ROUNDS):
        if time.monotonic() > deadline or (round_ and len(racing) == 1):
            break
        for name in racing:
            HOST.raise_if_cancelled()
            repeats = timing.repeats_for(min(seen[name]), BATCH_SECONDS)
            seen[name].append(timing.seconds_per_call(runs[name], device, repeats))
        best = min(min(seen[name]) for name in racing)
        racing = [name for name in racing if min(seen[name]) <= best * HOPELESS]
    return {name: statistics.median(times[1:] or times) * 1e3 for name, times in seen.items()}


def tune(
    key: str, call: Signature, sample: Arguments, runners: dict[str, Runner], complete: bool
) -> Timings:
    """`complete` is false where a backend is left out for a passing reason; that is not stored."""
    with _lock:
        if known := stored(key):
            return known
        passed: dict[str, Callable[[], object]] = {}
        for number, (name, runner) in enumerate(runners.items(), 1):
            HOST.raise_if_cancelled()
            HOST.show_progress(f"Timing {name} ({number} of {len(runners)}) on {call}")
            try:
                if _accurate(name, runner, sample):
                    passed[name] = partial(runner, sample)
            except Exception as error:
                if name == "sdpa" or is_cancellation(error):
                    raise
                if is_sticky(error) and name in KERNELS:
                    raise RestartNeeded(
                        demotions.remember_crash(KERNELS[name], call, error)
                    ) from error
                complete = complete and not is_out_of_memory(error)
                log.debug("Attention Router: %s failed on %s: %s", name, call, brief(error))
        timings: Timings = {**dict.fromkeys(runners), **_race(passed, sample.q.device)}
        TIMINGS.put(key, {"gpu": call.device.name, "call": str(call), "ms": timings}, keep=complete)
        log.info("Attention Router: %s is fastest on %s", quickest(timings), call)
        return timings
