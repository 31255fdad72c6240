"""Whole sampling steps and text generation in a real ComfyUI, for each install beside stock.

One server takes all the set-ups in turns, since two processes differ by more than some of them do.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from comfyui import flux, graphs, in_server, start_server, wan
from common import hardware, table
from installs import INSTALLS, STOCKS

# What a launch flag does to stock ComfyUI.
FLAG = """
import sys, comfy.ldm.modules.attention as attention
for module in list(sys.modules.values()):
    for name in ("optimized_attention", "optimized_attention_masked"):
        if getattr(module, "__dict__", {{}}).get(name) is attention.{}:
            setattr(module, name, attention.{})
"""
CUDNN_BY_HAND = """
from torch.nn.attention import SDPBackend as B
order = [B.FLASH_ATTENTION, B.CUDNN_ATTENTION, B.EFFICIENT_ATTENTION, B.MATH]
comfy.ops.SDPA_BACKEND_PRIORITY = [b for b in order if {0} or b != B.CUDNN_ATTENTION]
torch.backends.cuda.enable_cudnn_sdp({0})
"""
SAGE_FLAG, NO_CUDNN = "--use-sage-attention", "cuDNN removed by hand"
SPARSE = "as Windows, no Sage, sparse"
CHOSEN: dict[str, dict[str, Any]] = {
    "comfy": {"backend": "comfy"},
    "--use-pytorch-cross-attention": {"flag": True},
}
Figures = dict[str, list[float]]


def switch(name: str, flag: bool = False, **settings: object) -> str:
    """`flag` is --use-pytorch-cross-attention, which is what stock does on NVIDIA anyway."""
    flagged = "attention_sage", "attention_comfy_kitchen_int8"
    undo = "".join(FLAG.format(name, "attention_pytorch") for name in flagged)
    undo += CUDNN_BY_HAND.format(True)
    undo += f"comfy.cli_args.args.use_pytorch_cross_attention = {flag}\n"
    return f"installs.api.uninstall()\n{undo}installs.switch_to({name!r}, **{settings!r})\n"


STEP_SET_UPS = {
    **{name: switch(name) for name in (*STOCKS, *INSTALLS)},
    SAGE_FLAG: switch("stock, Linux") + FLAG.format("attention_pytorch", "attention_sage"),
    "Linux, Sage, guards off": switch("Linux, Sage", guards=False),
    SPARSE: switch("as Windows, no Sage"),
    **{
        f"{name}, {backend}": switch(name, backend=backend)
        for name, backend in (
            ("as Windows, Sage", "sage"),
            ("as Windows, no Sage", "int8"),
            ("as Windows, no Sage or Triton", "kitchen"),
        )
    },
    "Linux, Sage, fastest": switch("Linux, Sage", backend="fastest"),
    **{
        f"{name}, {label}": switch(name, **how)
        for name in ("Linux, no Sage", "as Windows, no Sage")
        for label, how in CHOSEN.items()
    },
}
TOKEN_SET_UPS = {
    f"Linux, {NO_CUDNN}": switch("stock, Linux") + CUDNN_BY_HAND.format(False),
    "Linux, Sage": switch("Linux, Sage"),
    f"as Windows, {NO_CUDNN}": switch("stock, as Windows") + CUDNN_BY_HAND.format(False),
    "as Windows, Sage": switch("as Windows, Sage"),
}


def step_seconds(comfy: Any, graph: Any) -> float:
    return float(statistics.mean(comfy.run(graph)["out"]["seen"][0]["step_seconds"]))


def _wan(set_up: str, keep: float) -> Any:
    """Random weights have nothing to skip, so the share is fixed, and holds in every step."""
    pick = graphs.select(["model", 0], "sparse", keep=keep, dense_percent=0)
    sparse = {"pick": pick, "sampler": graphs.sampler("pick", steps=4)}
    return wan(4) | (sparse if set_up == SPARSE else {})


def _overridden(graph: Any) -> Any:
    """With ComfyUI's Sage function as the model's override, much as KJNodes' patch sets it."""
    code = "result = value.clone()\nsage = comfy.ldm.modules.attention.attention_sage\n"
    core = (
        "TestScript",
        {"code": f"{code}result.set_model_optimized_attention(sage)", "value": ["model", 0]},
    )
    return graph | {"core": core, "sampler": graphs.sampler("core", steps=8)}


def _token_seconds(comfy: Any) -> float:
    """The median, since this is bound by the host, whose other work comes in bursts."""
    seen = comfy.run(graphs.text_generate(tokens=128))["out"]["seen"][0]
    return float(statistics.median(seen["step_seconds"]))


def in_turns(
    comfy: Any, set_ups: dict[str, str], measure: Callable[[str], float], rounds: int
) -> tuple[Figures, dict[str, str]]:
    """The first round warms up. Also gives each set-up's backends."""
    seen: Figures = defaultdict(list)
    ran = {}
    for round_ in range(rounds + 1):
        for name, code in set_ups.items():
            in_server(comfy, code)
            seconds = measure(name)
            seen[name] += [seconds] if round_ else []
            ran[name] = in_server(comfy, RAN)
    return seen, ran


RAN = """
runtime = installs.api.current()
rows = runtime.router.ledger.latest().rows() if runtime.hooks.installed else []
result = ", ".join(dict.fromkeys(str(row.route.candidate) for row in rows))
result = result or comfy.ldm.wan.model.optimized_attention.__name__
"""


def _baseline(work: str, name: str) -> str:
    platform = "as Windows" if "Windows" in name else "Linux"
    return f"{platform}, {NO_CUDNN}" if work == "token" else f"stock, {platform}"


def _print(results: dict[str, tuple[Figures, dict[str, str]]]) -> None:
    rows = []
    for work, (seen, ran) in results.items():
        for name, times in seen.items():
            ms = (f"{f(times) * 1e3:.4g}" for f in (statistics.median, min, max))
            pairs = zip(seen[_baseline(work, name)], times, strict=False)
            speed = statistics.median(theirs / ours for theirs, ours in pairs)
            rows.append((work, name, *ms, f"{speed:.3f}", ran[name]))
    print(table(("Work", "Set-up", "Median ms", "Least", "Most", "Speed", "Ran"), rows))
    print(hardware())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", type=Path, help="a ComfyUI checkout, 0.33 or later")
    parser.add_argument("--json", type=Path, help="where to write every figure")
    parser.add_argument("--only", nargs="+", choices=("wan", "flux", "override", "token"))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--keep", type=float, default=0.17, help="the share for sparse")
    parser.add_argument("--set-ups", default="", help="a pattern for those to run beside stock")
    arguments, results = parser.parse_args(), {}
    with (
        tempfile.TemporaryDirectory() as folder,
        start_server(arguments.comfyui, Path(folder), keep_models=True) as comfy,
    ):
        works = {
            "wan": (
                STEP_SET_UPS,
                lambda name: step_seconds(comfy, _wan(name, arguments.keep)),
                arguments.rounds,
            ),
            "flux": (
                {name: code for name, code in STEP_SET_UPS.items() if name != SPARSE},
                lambda _: step_seconds(comfy, flux(8)),
                arguments.rounds,
            ),
            "override": (
                {name: switch(name) for name in ("stock, as Windows", "as Windows, Sage")},
                lambda _: step_seconds(comfy, _overridden(flux(8))),
                arguments.rounds * 2,
            ),
            "token": (TOKEN_SET_UPS, lambda _: _token_seconds(comfy), arguments.rounds * 8),
        }
        try:
            for work in arguments.only or works:
                set_ups, measure, rounds = works[work]
                wanted = f"{arguments.set_ups}|^stock|{NO_CUDNN}"
                set_ups = {name: code for name, code in set_ups.items() if re.search(wanted, name)}
                results[work] = in_turns(comfy, set_ups, measure, rounds)
        finally:
            _print(results)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
