"""Find the fastest setting on a Wan-sized workflow, against a separate run of each setting.

It fails unless each trial's seconds are within 5% of what ComfyUI itself reports for that run.
"""

from __future__ import annotations

import argparse
import importlib
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from comfyui import ON_GPU, graphs, in_server, start_server, wan
from common import hardware, table
from installs import INSTALLS

trials: Any = importlib.import_module("support.trials")
ALLOWANCE = 0.05


def _workflow(steps: int) -> Any:
    size = {"frames": 81, "width": 832, "height": 480} if ON_GPU else {}
    decode = ("TestDecode", {"samples": ["sampler", 0], **size})
    return wan(steps) | {"decode": decode, "out": ("PreviewImage", {"images": ["decode", 0]})}


def _separately(comfy: Any, steps: int, row: dict[str, Any]) -> float:
    """With a new seed, the edits of Use this, and nothing saved."""
    graph = _workflow(steps) | {"end": graphs.script("", value=["decode", 0])}
    graph["out"] = graphs.inspect("end")
    if row["edits"]:
        graph["pick"] = graphs.select(["model", 0], **row["edits"]["widgets"])
        graph["sampler"] = graphs.sampler("pick", steps=steps)
    comfy.run(graph)
    start, end = (comfy.events[x]["timestamp"] for x in ("execution_start", "execution_success"))
    return float(end - start) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", type=Path, help="a ComfyUI checkout, 0.33 or later")
    parser.add_argument("--install", choices=INSTALLS, default="as Windows, Sage")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3, help="separate runs of each setting")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        with start_server(arguments.comfyui, Path(folder)) as comfy:
            stand_ins = "from support import trials; trials.enlist()"
            in_server(comfy, f"installs.switch_to({arguments.install!r})" if ON_GPU else stand_ins)
            print("Searching", flush=True)
            found = trials.search(comfy, _workflow(arguments.steps), pause=0.5)
            print(found["markdown"], flush=True)
            rows, worst = [], 0.0
            for row in (each for each in found["rows"].values() if each["state"] == "done"):
                times = [_separately(comfy, arguments.steps, row) for _ in range(arguments.rounds)]
                alone = statistics.median(times)
                gap = row["seconds"] / alone - 1
                worst = max(worst, abs(gap))
                rows.append((row["title"], f"{row['seconds']:.3f}", f"{alone:.3f}", f"{gap:+.1%}"))
                print(*rows[-1], flush=True)
    print(
        table(("Setting", "Trial, s", "Separate run, s", "Difference"), rows), hardware(), sep="\n"
    )
    sys.exit(worst > ALLOWANCE or any(row["state"] == "failed" for row in found["rows"].values()))


if __name__ == "__main__":
    main()
