"""Times tile sizes for the triton backend on this GPU, for kernels/triton_kernels/tiles.py."""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from common import DEVICE, pack, race, reference, samples

triton_kernels, flash = (pack.module(f"kernels.triton_kernels{name}") for name in ("", ".exact"))
Tiles = pack.module("kernels.triton_kernels.launch").Tiles
SHAPES = {shape.name: shape for shape in samples.TYPICAL}


def _each(*sizes: tuple[int, ...]) -> list[Any]:
    return [Tiles(*size) for size in sizes]


BULK = _each(
    (128, 64, 8, 3),
    (128, 128, 8, 2),
    (128, 128, 8, 3),
    (128, 64, 8, 2),
    (128, 64, 4, 3),
    (64, 64, 4, 3),
    (64, 64, 4, 2),
    (64, 128, 4, 2),
    (128, 32, 4, 3),
)
FULL = _each(
    (128, 64, 8, 2, 0, 128),
    (128, 64, 8, 2),
    (128, 64, 8, 3),
    (128, 32, 8, 3),
    (128, 32, 4, 2),
    (64, 64, 4, 2),
    (64, 32, 4, 3),
    (128, 128, 8, 1),
)
SCORING = _each(
    (128, 128, 8, 3, 64),
    (128, 128, 4, 3, 64),
    (128, 256, 8, 3, 64),
    (128, 128, 8, 2, 64),
    (128, 128, 8, 4, 32),
    (128, 128, 4, 4, 32),
)
SUMMING = _each(
    (128, 64, 8, 4, 256),
    (128, 64, 8, 3, 256),
    (128, 128, 8, 2, 256),
    (128, 64, 8, 4, 128),
    (128, 64, 4, 3, 128),
    (128, 128, 8, 3, 128),
    (128, 32, 8, 5, 256),
)
CANDIDATES = {
    "sd15-self": BULK,
    "sdxl-self-4096": BULK,
    "qwen-image-padded": BULK,
    "qwen3-vl-prefill": BULK,
    "qwen3-vl-decode": _each((16, 64, 4, 2), (16, 128, 4, 2), (16, 64, 4, 3)),
    "qwen-vl-vision-fp32": FULL,
    "vae-1024px": [(s, SUMMING[0]) for s in SCORING] + [(SCORING[0], s) for s in SUMMING[1:]],
}


def _runner(call: Any, tiles: Any) -> Callable[[], Any]:
    plans: dict[Any, Any] = {}

    def run() -> Any:
        triton_kernels._bound = plans
        flash.exact_tiles = flash.wide_tiles = lambda *_: [tiles]
        return triton_kernels.attend(call)

    return run


def _compiles(name: str, tiles: Any) -> bool:
    shape = SHAPES[name]
    try:
        _runner(samples.random_call(replace(shape, q_len=min(shape.q_len, 1024)), DEVICE), tiles)()
    except Exception as error:
        print(name, tiles, str(error)[:80])
        return False
    return True


def main(names: list[str]) -> None:
    jobs = [(name, tiles) for name in names for tiles in CANDIDATES[name]]
    with multiprocessing.get_context("spawn").Pool(min(12, multiprocessing.cpu_count())) as pool:
        usable = [job for job, ok in zip(jobs, pool.starmap(_compiles, jobs, 1), strict=True) if ok]
    for name in names:
        call = samples.random_call(SHAPES[name], DEVICE)
        runs = {str(tiles): _runner(call, tiles) for shape, tiles in usable if shape == name}
        errors = {key: reference.error_against_float64(run(), call) for key, run in runs.items()}
        print(name)
        for key, ms in sorted(race(runs, 0.01).items(), key=lambda item: item[1]):
            print(f"  {ms:.4f} ms, error {errors[key]:.1e}: {key}")


if __name__ == "__main__":
    main(sys.argv[1:] or list(CANDIDATES))
