"""`int8` and `sparse` on Wan's shapes, through the router with its guards, beside their peers.

The inputs are random, so `sparse` runs at fixed shares. activations.py gives those shares' errors.
"""

import argparse
import importlib
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from common import DEVICE, hardware, natively, pack, race, samples, table
from contenders import kitchen_sparse_kernels
from installs import api, router_for

ON_GPU = DEVICE.type == "cuda"  # the CPU only precompiles
OURS = ("int8", "int8_pv_fp16", "int8_pv_int8", "int8_pv_fp8")
unrouted = pack.module("kernels.call").unrouted
Runs = dict[str, Callable[[Any], Any]]


def _routed(backend: str, call: Any, **options: float) -> Any:
    with api.use(backend, "error", **options) if ON_GPU else nullcontext():
        return api.attention(*call.qkv)


def _peers(kitchen_keeps: list[float]) -> Runs:
    """Returns the other libraries' kernels, to be called with no guard."""
    if not ON_GPU:
        return {"Sage": natively}
    sage = importlib.import_module("sageattention").sageattn
    kitchen = api.current().router.kernels["kitchen"]
    signature_of = api.current().router.hardware.signature_of
    return {
        "Sage": lambda call: unrouted(sage, *call.qkv),
        "comfy-kitchen": lambda call: kitchen.prepare(signature_of(call))(call),
        **kitchen_sparse_kernels(kitchen_keeps),
    }


def _peak_mib(run: Callable[[], Any]) -> float:
    if not ON_GPU:
        return 1.0
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def _rows(shape: Any, ways: Runs) -> list[tuple[str, ...]]:
    call = samples.random_call(shape, DEVICE)
    runs = {name: partial(way, call) for name, way in ways.items()}
    for run in runs.values():
        run()
    peaks, sdpa_peak = (
        {n: _peak_mib(run) for n, run in runs.items()},
        _peak_mib(partial(natively, call)),
    )
    times = race(runs, batch_seconds=0.15)
    return [
        (shape.name, n, f"{ms:.2f}", f"{times['Sage'] / ms:.2f}", f"{peaks[n] / sdpa_peak:.2f}")
        for n, ms in times.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["wan-480p-self", "wan-720p-self"])
    parser.add_argument("--keep", type=float, nargs="*", default=[0.17])
    parser.add_argument("--kitchen-keep", type=float, nargs="*", default=[0.17, 0.55])
    arguments = parser.parse_args()
    api.start_over(router_for("Linux, Sage"))
    ways = _peers(arguments.kitchen_keep) | {name: partial(_routed, name) for name in OURS}
    ways |= {f"sparse, {keep:g}": partial(_routed, "sparse", keep=keep) for keep in arguments.keep}
    shapes = [shape for shape in samples.TYPICAL if shape.name in arguments.shapes]
    with torch.inference_mode():
        rows = [row for shape in shapes for row in _rows(shape, ways)]
    print(table(("Shape", "Way", "ms", "Times Sage's speed", "Memory over SDPA's"), rows))
    print(hardware())


if __name__ == "__main__":
    main()
