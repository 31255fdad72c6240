"""Attention's peak memory with its inputs, and its time, through ComfyUI's own functions."""

from __future__ import annotations

import argparse
import importlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from common import DEVICE, hardware, pack, table, timing
from installs import INSTALLS, router_for, switch_to

SHAPES = {shape.name: shape for shape in pack.module("runtime.tools").built_in(DEVICE)}
ON_GPU = DEVICE.type == "cuda"
KITCHEN_INSTALLS = ("as Windows, no Sage", "as Windows, no Sage or Triton")
HEADER = "Shape", "Way", "Install", "Ran", "MiB", "Stock", "Over stock", "First call", "ms", "Stock"


def _comfyui(checkout: Path) -> Any:
    sys.path.insert(0, str(checkout))
    importlib.import_module("comfy.cli_args").args.cpu = not ON_GPU
    return importlib.import_module("comfy.ldm.modules.attention")


def _options(attention: Any, way: str) -> dict[str, Any]:
    """Returns what a model passes along with Q, K and V."""
    kitchen = attention.attention_comfy_kitchen_int8
    if way == "preferred_attention":
        return {"preferred_attention": SimpleNamespace(function=kitchen)}
    patcher = SimpleNamespace(model_options={"transformer_options": {}})
    if way == "kitchen node":
        node = importlib.import_module("comfy.model_patcher").ModelPatcher
        node.set_model_optimized_attention(patcher, kitchen)
    return patcher.model_options


def _call(attention: Any, attend: Any, shape: Any, options: Any) -> tuple[float, float]:
    """Measures MiB and milliseconds. Only containers hold the inputs, which may be freed early."""
    before = torch.cuda.memory_allocated() if ON_GPU else 0
    width, dtype = shape.heads * shape.head_dim, getattr(torch, shape.dtype)
    held = [
        attention.AttentionTensorContainer(
            torch.randn(shape.batch, tokens, width, dtype=dtype, device=DEVICE)
        )
        for tokens in (shape.q_len, shape.kv_len, shape.kv_len)
    ]
    timing.wait_for(DEVICE)
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    attend(*held, shape.heads, **options)
    timing.wait_for(DEVICE)
    ms = (time.perf_counter() - start) * 1e3
    return (torch.cuda.max_memory_allocated() - before) / 2**20 if ON_GPU else 1.0, ms


def _measure(attention: Any, install: str, way: str, shape: Any, repeats: int) -> tuple[float, ...]:
    """Measures the peak of the first call, which times the kernels, and of the later ones."""
    switch_to(install)
    attend = attention.optimized_attention
    if install in INSTALLS:
        router_for(install).begin_prompt(f"{shape.name} {way}")
    elif way == "preferred_attention":  # newer ComfyUI calls it so, and older lacks the keyword
        attend, way = attention.attention_comfy_kitchen_int8, "default"
    calls = [_call(attention, attend, shape, _options(attention, way)) for _ in range(1 + repeats)]
    return calls[0][0], max(peak for peak, _ in calls[1:]), min(ms for _, ms in calls[1:])


def _rows(attention: Any, shape: Any, repeats: int) -> Iterator[tuple[str, ...]]:
    ways = {"default": tuple(INSTALLS)}
    if attention.COMFY_KITCHEN_INT8_ATTENTION_IS_AVAILABLE:
        ways |= dict.fromkeys(("kitchen node", "preferred_attention"), KITCHEN_INSTALLS)
    for way, installs in ways.items():
        names = dict.fromkeys(INSTALLS[name].stock for name in installs)
        stocks = {name: _measure(attention, name, way, shape, repeats) for name in names}
        for install in installs:
            _, stock, stock_ms = stocks[INSTALLS[install].stock]
            first, peak, ms = _measure(attention, install, way, shape, repeats)
            ran = "+".join(row.route.backend for row in router_for(install).ledger.current.rows())
            ratios = (f"{each / stock:.3f}" for each in (peak, first))
            sizes, times = (f"{peak:.0f}", f"{stock:.0f}"), (f"{ms:.1f}", f"{stock_ms:.1f}")
            yield shape.name, way, install, ran, *sizes, *ratios, *times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="of ComfyUI, 0.33 or later")
    parser.add_argument("shapes", nargs="*", default=["wan-480p-self", "wan-720p-self"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    attention = _comfyui(arguments.checkout)
    with torch.inference_mode():
        for name in arguments.shapes:
            print(table(HEADER, _rows(attention, SHAPES[name], arguments.repeats)), flush=True)
    print(hardware())


if __name__ == "__main__":
    main()
