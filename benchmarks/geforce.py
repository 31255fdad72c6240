"""The pack's kernels with each candidate's tiles on mma.sync, beside the peers that use the same.

It is a proxy: Hopper has more bandwidth than a GeForce card, and is no quicker at fp16 sums.
"""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import mma_sync
import torch
from common import DEVICE, FLASH, hardware, in_order, pack, race, samples, table

kernels = pack.module("kernels.triton_kernels")
int8, sparse = (pack.module(f"kernels.triton_kernels.{name}") for name in ("int8", "sparse"))
tile_picks, tuning = (
    pack.module("kernels.tile_picks"),
    pack.module("runtime.routing.autotune.tiles"),
)
Sparsity = pack.module("kernels.call").Sparsity
SIZES = {4608: 24, 32760: 12, 75600: 20}  # tokens and heads
Runs = dict[str, Callable[[Any], Any]]


def _checked(run: Callable[[Any], Any], call: Any) -> Any:
    """Runs a kernel, and checks it as the guard does on every call."""
    return kernels.repair(run(call), call, call.q.new_zeros(4, dtype=torch.int32), tolerance=1e30)


def _ours(keep: float) -> Runs:
    jobs: Runs = {"exact": kernels.attend}
    jobs |= {f"int8 {values}": partial(int8.attend, values=values) for values in ("int8", "fp16")}
    jobs["sparse int8"] = partial(sparse.attend, sparsity=Sparsity(keep, "int8"))
    runs: Runs = {
        f"{job}, tiles {pick}": partial(tuning.with_pick, job, pick, run)
        for job, run in jobs.items()
        for pick in range(tile_picks.CANDIDATES)
    }
    lossy = "int8 int8, tiles 0", "sparse int8, tiles 0"
    return runs | {f"{name}, checked": partial(_checked, runs[name]) for name in lossy}


def _peers() -> Runs:
    sage, kitchen = map(importlib.import_module, ("sageattention", "comfy_kitchen"))
    return {
        "torch's flash": partial(in_order, [FLASH]),
        "Sage's sm80 kernel": lambda call: sage.sageattn_qk_int8_pv_fp16_cuda(*call.qkv),
        "comfy-kitchen": lambda call: kitchen.int8_attention(*call.qkv),
    }


def _call(tokens: int, heads: int) -> Any:
    return samples.random_call(
        samples.Shape("", 1, heads, heads, tokens, tokens, 128, "bfloat16"), DEVICE
    )


def _rows(tokens: int, ours: Runs, peers: Runs) -> list[list[str]]:
    call = _call(tokens, SIZES[tokens])
    ms = race({name: partial(run, call) for name, run in (peers | ours).items()}, rounds=5)
    best, flash = min(ms[name] for name in peers), ms["torch's flash"]
    return [
        [str(tokens), n, f"{x:.2f}", f"{best / x:.2f}", f"{flash / x:.2f}"] for n, x in ms.items()
    ]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="*", choices=SIZES, default=list(SIZES))
    parser.add_argument("--keep", type=float, default=0.1, help="the share for sparse")
    arguments = parser.parse_args()
    mma_sync.switch_on()
    ours, small = _ours(arguments.keep), _call(4096, 2)
    for name, run in ours.items():
        if not torch.equal(run(small), ours[f"{name.partition(',')[0]}, tiles 0"](small)):
            print(f"{name} gives other bits than the first tiles, so no card would choose it.")
    mma_sync.confirm()
    rows = [row for tokens in arguments.tokens for row in _rows(tokens, ours, _peers())]
    print(table(("Tokens", "Way", "ms", "Times the best peer's speed", "Times flash's"), rows))
    print(hardware())


if __name__ == "__main__":
    main()
