"""Times whole 4-step runs in ComfyUI, as Windows: stock, two launch flags, the default and sparse.

The weights are random, and each model has only a few of its blocks, which are all alike.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from comfyui import graphs, h3_blocks, in_server, start_server, wan_14b_blocks
from common import hardware, table
from workflows import FLAG, SAGE_FLAG, in_turns, switch

STEPS = 4
STOCK, KITCHEN_FLAG, BARE = "stock", "--use-ck-attention", "as Windows, no Sage or Triton"
AS_STOCK = switch("stock, as Windows")
WITH_SAGE = {SAGE_FLAG: AS_STOCK + FLAG.format("attention_pytorch", "attention_sage")}
WITH_NOTHING = {
    STOCK: AS_STOCK,
    KITCHEN_FLAG: AS_STOCK + FLAG.format("attention_pytorch", "attention_comfy_kitchen_int8"),
    "default": switch(BARE),
    "sparse": switch(BARE),
}
# Runs as each Python starts, the self-test's too.
HIDE = """
from importlib.machinery import PathFinder as Finder

HIDDEN, spec, found = ("triton", "sageattention"), Finder.find_spec, Finder.find_distributions
Finder.find_spec = lambda name, *a, **k: None if name in HIDDEN else spec(name, *a, **k)
Finder.find_distributions = lambda *a, **k: (x for x in found(*a, **k) if x.name not in HIDDEN)
"""
# Random weights have nothing to skip. So sparse gets the mean share that schedule.py's 4-step run
# needed at about that many tokens, with its opening and its repeated calls.
WORKS = {
    "Wan 14B, 480p": (wan_14b_blocks, (832, 480, 81), 0.11),
    "Wan 14B, 720p": (wan_14b_blocks, (1280, 720, 81), 0.08),
    "MiniMax H3, 480p": (h3_blocks, (864, 480, 124), 0.33),
    "MiniMax H3, 720p": (h3_blocks, (1280, 704, 124), 0.11),
}
TIMED = """
import time, comfy.patcher_extension as patcher

def timed(sample, *args, **kwargs):
    start, out = time.perf_counter(), sample(*args, **kwargs)
    assert out.isfinite().all()  # which waits for the GPU
    comfy.run_seconds = time.perf_counter() - start
    return out

result = value.clone()
result.add_wrapper(patcher.WrappersMP.SAMPLER_SAMPLE, timed)
"""


def _run_seconds(comfy: Any, graph: Any, keep: float, set_up: str) -> float:
    graph = graph | {"timed": graphs.script(TIMED, value=["model", 0])}
    if set_up == "sparse":
        graph["pick"] = graphs.select(["timed", 0], "sparse", keep=keep)
    graph["sampler"] = graphs.sampler("pick" if set_up == "sparse" else "timed", steps=STEPS)
    comfy.run(graph)
    return float(in_server(comfy, "result = comfy.run_seconds"))


def _measured(servers: list[tuple[Any, dict[str, str]]], work: str, given: Any) -> dict[str, Any]:
    (workflow, size, keep), ways = WORKS[work], dict[str, Any]()
    for comfy, set_ups in servers:
        measure = partial(_run_seconds, comfy, workflow(STEPS, size, given.blocks), keep)
        seen, ran = in_turns(comfy, set_ups, measure, given.rounds)
        ways |= {name: {"seconds": seen[name], "ran": ran[name]} for name in set_ups}
        in_server(comfy, "comfy.model_management.soft_empty_cache()")
    for way in ways.values():
        way["speed"] = statistics.mean(ways[STOCK]["seconds"]) / statistics.mean(way["seconds"])
    return {"size": size, "keep": keep, "ways": ways}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", type=Path, help="a ComfyUI checkout, 0.33 or later")
    parser.add_argument("json", type=Path, help="where to write the figures, for chart.py")
    parser.add_argument("--only", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--blocks", type=int, default=3, help="of each model")
    parser.add_argument("--rounds", type=int, default=2, help="after one that warms up")
    given, works = parser.parse_args(), dict[str, Any]()
    record = {"hardware": hardware(), "steps": STEPS, "blocks": given.blocks, "works": works}
    with tempfile.TemporaryDirectory() as name:
        folder, start = Path(name), partial(start_server, given.comfyui, keep_models=True)
        (folder / "sitecustomize.py").write_text(HIDE)
        starting = start(folder / "bare", first_on_path=folder), start(folder / "sage")
        with starting[0] as bare, starting[1] as sage:
            for work in given.only:
                works[work] = _measured([(bare, WITH_NOTHING), (sage, WITH_SAGE)], work, given)
                given.json.write_text(json.dumps(record, indent=1) + "\n")
    rows = [
        (work, name, f"{statistics.mean(way['seconds']):.3f}", f"{way['speed']:.2f}", way["ran"])
        for work, found in works.items()
        for name, way in found["ways"].items()
    ]
    print(table(("Work", "Set-up", "Seconds", "Speed", "Ran"), rows))
    print(record["hardware"])


if __name__ == "__main__":
    main()
