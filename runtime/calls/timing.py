"""Wall-clock timing of back-to-back calls, which counts launch costs as a model feels them."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds_per_call(run: Callable[[], object], device: torch.device, repeats: int) -> float:
    wait_for(device)
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    wait_for(device)
    return (time.perf_counter() - start) / repeats


def launch_seconds(run: Callable[[], object], device: torch.device) -> float:
    """What the host spends on one call before the GPU takes over."""
    if device.type != "cuda":
        return 0.0
    wait_for(device)
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def repeats_for(seconds_each: float, batch_seconds: float) -> int:
    return max(1, min(200, round(batch_seconds / seconds_each)))


def scratch_mib(
    run: Callable[[], object], device: torch.device, may_reset: bool = False
) -> float | None:
    """Peak memory of one call beyond its inputs, the output included.

    None where the call stays under an earlier peak. Only a process of our own may reset that.
    """
    if device.type != "cuda":
        return None
    wait_for(device)
    if may_reset:
        torch.cuda.reset_peak_memory_stats(device)
    before, earlier = torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
    run()
    peak = torch.cuda.max_memory_allocated(device)
    return (peak - before) / 2**20 if peak > earlier else None
