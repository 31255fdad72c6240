"""What Find the fastest setting costs on a Wan-sized workflow, in runs of that workflow.

It fails if a cost is over its limit, or a trial's seconds are 5% off a separate run's.
"""

from __future__ import annotations

import argparse
import importlib
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from comfyui import ON_GPU, graphs, in_server, start_server, wan
from common import hardware
from installs import INSTALLS

trials: Any = importlib.import_module("support.trials")
ALLOWANCE = 0.05
LOOK_EVERY = 0.1  # seconds
FIRST, WHOLE, ESTIMATE = "To the first comparison", "To a recommendation", "Estimate over real time"
LIMITS = {FIRST: (0, 1.1), WHOLE: (0, 5.5), ESTIMATE: (0.75, 1.33)}


def _workflow(steps: int) -> Any:
    """Has a new seed each time, and a saver that takes no time, so a run is as short as can be."""
    size = {"frames": 81, "width": 832, "height": 480} if ON_GPU else {}
    decode = "TestDecode", {"samples": ["sampler", 0], **size}
    save = "TinyCombine", {"images": ["decode", 0], "tag": "video"}
    return wan(steps) | {"decode": decode, "out": save}


def _seconds(comfy: Any, graph: Any) -> float:
    """Runs it as a user does, and gives the time that ComfyUI reports."""
    comfy.run(graph)
    start, end = (comfy.events[x]["timestamp"] for x in ("execution_start", "execution_success"))
    return float(end - start) / 1e3


def _search(comfy: Any, steps: int) -> tuple[Any, bool]:
    """Prints each cost as it comes. Gives the result, and whether all were within their limits."""
    run, within = _seconds(comfy, _workflow(steps)), []
    estimate = trials.ask(comfy, "plan", graph := _workflow(steps))[1]["seconds"]
    print(f"One run: {run:.2f} s. The estimate: {estimate:.2f} s", flush=True)

    def show(name: str, value: float) -> None:
        within.append(LIMITS[name][0] <= value <= LIMITS[name][1])
        print(f"{name}: {value:.2f}", flush=True)

    began = time.perf_counter()
    trials.post(comfy, "searches", graph)
    while (found := trials.state(comfy))["state"] in ("queued", "running"):
        if not within and sum(bool(row["footage"]) for row in found["rows"]) > 1:
            show(FIRST, (time.perf_counter() - began) / run)
        time.sleep(LOOK_EVERY)
    took = time.perf_counter() - began
    show(WHOLE, took / run)
    show(ESTIMATE, estimate / took)
    print(f"Renders: {found['renders']}\n\n{found['markdown']}", flush=True)
    return trials.read(comfy, found["id"]), len(within) == len(LIMITS) and all(within)


def _check_times(comfy: Any, found: Any) -> bool:
    """Runs the quickest row's prompt, and then each row's with another seed."""
    done = sorted((x for x in found["rows"].values() if x["seconds"]), key=lambda x: x["seconds"])
    saving = _seconds(comfy, trials.graph_of(done[0]["prompt"]))
    print(f"Saving the result of {done[0]['name']}: {saving:.2f} s", flush=True)
    gaps = []
    for row in done:
        row["prompt"]["sampler"]["inputs"]["seed"] += 1000
        alone = _seconds(comfy, trials.graph_of(row["prompt"]))
        gaps.append(row["seconds"] / alone - 1)
        figures = f"{row['estimate']:.2f} s estimated, {row['seconds']:.2f} in the search"
        print(f"{row['name']}: {figures}, {alone:.2f} alone ({gaps[-1]:+.1%})", flush=True)
    return bool(max(map(abs, gaps)) <= ALLOWANCE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", type=Path, help="a ComfyUI checkout, 0.33 or later")
    parser.add_argument("--install", choices=INSTALLS, default="as Windows, Sage")
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    print(hardware(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "output").mkdir()
        with start_server(arguments.comfyui, Path(folder)) as comfy:
            print("ComfyUI has started. Self-testing", flush=True)
            stand_ins = "from support import trials; trials.enlist()"
            in_server(comfy, f"installs.switch_to({arguments.install!r})" if ON_GPU else stand_ins)
            print("Compiling", flush=True)
            # A search waits for a kernel's first compiling too, but only once on each machine.
            sparse = {
                "pick": graphs.select(["model", 0], "sparse"),
                "sampler": graphs.sampler("pick", steps=3),
            }
            print(f"Compiled in {_seconds(comfy, _workflow(3) | sparse):.1f} s", flush=True)
            found, is_cheap = _search(comfy, arguments.steps)
            is_true = _check_times(comfy, found)
    sys.exit(not (is_cheap and is_true))


if __name__ == "__main__":
    main()
