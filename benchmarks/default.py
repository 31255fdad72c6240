"""Single calls, by default with no setting changed: each install beside stock, in one run."""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import (
    DEVICE,
    STOCK_ORDER,
    hardware,
    in_order,
    pack,
    race,
    reference,
    samples,
    table,
)
from installs import INSTALLS, STOCKS, Install, router_for, set_platform
from torch import Tensor

FROM_COMFYUI = pack.module("runtime.calls.caller").DIFFUSION
Passthrough = pack.module("runtime.guards.outcomes").Passthrough
# These take under 0.1 ms on a quick card, where only the host's work shows.
SMALL = ("sdxl-self-1024", "sdxl-cross", "qwen3-vl-decode", "clip-text", "tiny-128")


def _on(windows: bool, run: Callable[[], Tensor]) -> Tensor:
    set_platform(windows)
    return run()


def _routed(router: Any, call: Any) -> Any:
    out = router.run(call, FROM_COMFYUI)
    return out if isinstance(out, Tensor) else out.value


def _measure(shape: Any, installs: dict[str, Install], backend: str) -> dict[str, Any]:
    call = samples.random_call(shape, DEVICE)
    call.own = lambda call, _: Passthrough(in_order(STOCK_ORDER, call))  # the CPU only precompiles
    runs = {
        name: partial(_on, stock.windows, partial(in_order, STOCK_ORDER, call))
        for name, stock in STOCKS.items()
    }
    ran, errors, waits = {}, {}, {}
    for run in runs.values():
        run()
    for name, install in installs.items():
        router = router_for(name, backend=backend)
        router.begin_prompt(shape.name)
        runs[name] = partial(_on, install.windows, partial(_routed, router, call))
        start = time.perf_counter()
        errors[name] = reference.error_against_float64(runs[name](), call)
        waits[name] = time.perf_counter() - start
    times = race(runs, 0.03, settle=True)
    for name in installs:
        ran[name] = "+".join(
            str(row.route.candidate)
            for row in router_for(name, backend=backend).ledger.current.rows()
        )
    speed = {name: times[install.stock] / times[name] for name, install in installs.items()}
    found = {"ms": times, "speed": speed, "ran": ran, "error": errors, "first_call_s": waits}
    return {"name": shape.name, **found}


def _print(rows: list[dict[str, Any]]) -> None:
    installs = list(rows[0]["speed"])
    lines = [
        [
            row["name"],
            *(f"{row['ms'][name]:.3g}" for name in STOCKS),
            *(f"{row['speed'][name]:.2f} {row['ran'][name]}" for name in installs),
        ]
        for row in rows
    ]
    large = [row for row in rows if row["name"] not in SMALL] or rows
    for label, summary in (("worst", min), ("geometric mean", statistics.geometric_mean)):
        figures = (summary([row["speed"][name] for row in large]) for name in installs)
        lines.append([f"{label} of {len(large)}", "", "", *(f"{x:.3f}" for x in figures)])
    waits = (sum(row["first_call_s"][name] for row in rows) for name in installs)
    lines.append(["seconds for all first calls", "", "", *(f"{x:.1f}" for x in waits)])
    print(table(("Shape", *(f"{name}, ms" for name in STOCKS), *installs), lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help="default: all the built-in shapes")
    parser.add_argument("--json", type=Path, help="where to write every figure")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--installs", nargs="+", choices=INSTALLS, default=list(INSTALLS))
    arguments = parser.parse_args()
    installs = {name: INSTALLS[name] for name in arguments.installs}
    torch.backends.cuda.enable_cudnn_sdp(False)  # as install() does; stock's list turns it on
    shapes = pack.module("runtime.tools").built_in(DEVICE)
    with torch.inference_mode():
        rows = [
            _measure(s, installs, arguments.backend)
            for s in shapes
            if s.name in (arguments.shapes or [s.name])
        ]
    _print(rows)
    print(hardware())
    if arguments.json:
        arguments.json.write_text(json.dumps({"hardware": hardware(), "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
