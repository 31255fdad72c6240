"""Loads the pack from this checkout, and times contenders side by side."""

from __future__ import annotations

import importlib
import statistics
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
pack: Any = importlib.import_module("support.pack")
router = pack.load()
timing, samples, reference = (
    pack.module(f"runtime.calls.{name}") for name in ("timing", "samples", "reference")
)
DEVICE = pack.module("runtime.calls.describe").main_device()
table = pack.module("runtime.reporting.rendering").Plain().table


def race(runs: Mapping[str, Callable[[], object]], batch_seconds: float = 0.03) -> dict[str, float]:
    """Median milliseconds of five batches, taken in turns so that heat hits all alike."""
    repeats = {
        name: timing.repeats_for(timing.seconds_per_call(run, DEVICE, 1), batch_seconds)
        for name, run in runs.items()
    }
    seen: dict[str, list[float]] = {name: [] for name in runs}
    order = list(runs)
    for _ in range(5):
        for name in order:
            seen[name].append(timing.seconds_per_call(runs[name], DEVICE, repeats[name]))
        order = order[1::2] + order[::2]
    return {name: statistics.median(times) * 1e3 for name, times in seen.items()}


def hardware() -> str:
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    return f"{name}, torch {torch.__version__}"
