"""What waiting for the GPU costs a step with no Triton, when the weights stream from system memory.

The set-up that never waits makes every check, and takes it as passed.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from pathlib import Path

import torch
from comfyui import ON_GPU, start_server, wan_14b_blocks
from common import hardware, table
from workflows import in_turns, step_seconds, switch

INSTALL = "as Windows, no Sage or Triton"
WAITING = """
inspection = installs.pack.module("runtime.guards.result_check")
real = vars(inspection).setdefault("really_read", inspection.read_together)
inspection.read_together = real if {} else lambda *_: [0.0, 0.0]
"""
# Under never_slower, Hopper would leave to cuDNN the calls that a GeForce card gives comfy-kitchen.
SET_UPS = {
    "guards off": switch(INSTALL, never_slower=False, guards=False),
    "never waiting": switch(INSTALL, never_slower=False) + WAITING.format(False),
    "as shipped": switch(INSTALL, never_slower=False) + WAITING.format(True),
}


def _flags(mode: str) -> list[str]:
    if not ON_GPU:
        return ["--cpu"]
    whole_card = str(torch.cuda.get_device_properties(0).total_memory / 2**30)
    return {
        "resident": ["--disable-dynamic-vram", "--highvram"],
        "novram": ["--disable-dynamic-vram", "--novram"],
        "dynamic": ["--enable-dynamic-vram", "--vram-headroom", whole_card],
    }[mode]


def _row(checkout: Path, mode: str, rounds: int) -> list[str]:
    with (
        tempfile.TemporaryDirectory() as folder,
        start_server(checkout, Path(folder), True, memory_flags=_flags(mode)) as comfy,
    ):
        seen, ran = in_turns(
            comfy, SET_UPS, lambda _: step_seconds(comfy, wan_14b_blocks(3)), rounds
        )
    ms = {name: statistics.median(times) * 1e3 for name, times in seen.items()}
    cost = ms["as shipped"] / ms["never waiting"] - 1
    return [mode, *(f"{each:.1f}" for each in ms.values()), f"{cost:+.1%}", ran["as shipped"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", type=Path, help="a ComfyUI checkout, 0.33 or later")
    parser.add_argument("--modes", nargs="+", default=["resident", "novram", "dynamic"])
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    rows = [_row(arguments.comfyui, mode, arguments.rounds) for mode in arguments.modes]
    print(table(("Weights", *(f"{name}, ms" for name in SET_UPS), "Cost of waiting", "Ran"), rows))
    print(hardware())


if __name__ == "__main__":
    main()
