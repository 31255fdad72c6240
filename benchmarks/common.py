"""Loads the pack from this checkout, and times contenders side by side."""

from __future__ import annotations

import importlib
import random
import statistics
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
pack: Any = importlib.import_module("support.pack")
pack.load()
timing, samples, reference = (
    pack.module(f"runtime.calls.{name}") for name in ("timing", "samples", "reference")
)
DEVICE = pack.module("runtime.calls.hardware").main_torch_device()
table = pack.module("runtime.reporting.rendering").Plain().table
NATIVE: Callable[..., Tensor] = torch._C._nn.scaled_dot_product_attention
FLASH, CUDNN = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION
EFFICIENT, MATH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
STOCK_ORDER = [FLASH, CUDNN, EFFICIENT, MATH]


def natively(call: Any) -> Tensor:
    return NATIVE(*call.qkv, call.mask.tensor, enable_gqa=call.gqa)


def in_order(order: list[SDPBackend], call: Any) -> Tensor:
    """As ComfyUI calls torch."""
    with sdpa_kernel(order, set_priority=True):
        return natively(call)


def race(
    runs: Mapping[str, Callable[[], object]],
    batch_seconds: float = 0.03,
    settle: bool = False,
    rounds: int = 9,
) -> dict[str, float]:
    """Median milliseconds of the batches, taken in shuffled turns so that heat hits all alike.

    With `settle`, each follows an untimed one: a GPU's clock depends on what it ran just before.
    """
    repeats = {
        name: timing.repeats_for(timing.seconds_per_call(run, DEVICE, 1), batch_seconds)
        for name, run in runs.items()
    }
    seen: dict[str, list[float]] = {name: [] for name in runs}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(runs), len(runs)):
            if settle:
                timing.seconds_per_call(runs[name], DEVICE, repeats[name])
            seen[name].append(timing.seconds_per_call(runs[name], DEVICE, repeats[name]))
    return {name: statistics.median(times) * 1e3 for name, times in seen.items()}


def hardware() -> str:
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    return f"{name}, torch {torch.__version__}"
