"""Whole sampling steps and text generation in real ComfyUI servers, with and without the router."""

from __future__ import annotations

import argparse
import compileall
import importlib
import json
import re
import statistics
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from common import DEVICE, hardware, pack, table

graphs: Any = importlib.import_module("support.graphs")
Server: Any = importlib.import_module("support.server").Server
ON_GPU = DEVICE.type == "cuda"
FLAGS = ["--disable-dynamic-vram", "--highvram"] if ON_GPU else ["--cpu"]
PEERS = {
    "stock": [],
    "--use-sage-attention": ["--use-sage-attention"],
    "--use-ck-attention": ["--use-ck-attention"],
}
ROUTER_SETTINGS = {
    "auto": {"backend": "auto", "guards": True},
    "auto, guards off": {"backend": "auto", "guards": False},
    "fastest": {"backend": "fastest", "guards": True},
}
REMOVE_CUDNN = """
listed = getattr(comfy.ops, "SDPA_BACKEND_PRIORITY", [])
listed[:] = [backend for backend in listed if "CUDNN" not in backend.name]
torch.backends.cuda.enable_cudnn_sdp(False)
"""
DROP_MODEL = """
for loaded in comfy.model_management.loaded_models():
    for weight in loaded.model.parameters():
        weight.data = weight.new_empty(0)
comfy.model_management.current_loaded_models.clear()
torch.cuda.empty_cache()
"""
WORKS = ("wan", "flux", "token")
Figures = dict[str, list[float]]


def _wan(steps: int) -> Any:
    """Wan 2.1 at the 1.3B size, 832x480x81. The CPU only rehearses, on a small one."""
    model, size = (
        ({"dim": 1536, "ffn": 8960, "layers": 30}, (832, 480, 81)) if ON_GPU else ({}, (64, 64, 5))
    )
    text = ("TestConditioning", {"tokens": 512})
    return graphs.wan(*size, model, text=text, sampler=graphs.sampler(steps=steps))


def _flux(steps: int) -> Any:
    """Flux at the 12B size, 1024x1024 with 512 text tokens."""
    side = 1024 if ON_GPU else 64
    latent = ("EmptySD3LatentImage", {"width": side, "height": side, "batch_size": 1})
    model = ("TestFlux", {} if ON_GPU else {"hidden": 256, "double": 1, "single": 1})
    return {**_wan(steps), "model": model, "latent": latent}


def _step_seconds(comfy: Any, graph: Any) -> float:
    """The mean, so that the guards' sparse checks count."""
    return float(statistics.mean(comfy.run(graph)["out"]["seen"][0]["step_seconds"]))


def _configure(comfy: Any, name: str) -> None:
    if name in ROUTER_SETTINGS:
        status, answer = comfy.request("/attention_router/settings", ROUTER_SETTINGS[name])
        if status != 200:
            raise RuntimeError(answer)


def _sample(servers: dict[str, Any], build: Any, steps: int, routes: dict[str, Any]) -> Figures:
    seen: Figures = defaultdict(list)
    for name, comfy in servers.items():
        _configure(comfy, name)
        watched = {"report": graphs.diagnostics("sampler")} if name in ROUTER_SETTINGS else {}
        outputs = comfy.run(build(2) | watched)
        if watched:
            routes[f"{build.__name__[1:]}, {name}"] = outputs["report"]["attention_router"][0]
    for _ in range(3):
        for name, comfy in servers.items():
            _configure(comfy, name)
            seen[name].append(_step_seconds(comfy, build(steps)))
    return seen


def _token_seconds(comfy: Any, tokens: int) -> float:
    text = comfy.run(graphs.text_generate(tokens=tokens))["out"]["seen"][0]["value"]
    start, end = (
        comfy.events[f"execution_{moment}"]["timestamp"] for moment in ("start", "success")
    )
    return float(end - start) / 1e3 / len(text.split())


def _generate(stock: Any, routed: Any) -> Figures:
    seen: Figures = defaultdict(list)
    _token_seconds(stock, 2)
    seen["stock"].append(_token_seconds(stock, 64))
    stock.run({"edit": graphs.script(REMOVE_CUDNN), "out": graphs.inspect("edit")})
    for round_ in range(13):
        for name, comfy in (
            ("cuDNN removed by hand", stock),
            ("auto", routed),
            ("fastest", routed),
        ):
            _configure(comfy, name)
            seconds = _token_seconds(comfy, 256)
            seen[name] += [seconds] if round_ else []
    return seen


def _start_router(checkout: Path, folder: Path) -> Any:
    """With its bytecode compiled, as on every start but the first."""
    compileall.compile_dir(pack.copy_to(folder / "custom_nodes" / "attention-router"), quiet=1)
    return Server(checkout, folder, FLAGS, router=False)


def _measure(checkout: Path, folder: Path, works: list[str], results: dict[str, Any]) -> None:
    with ExitStack() as stack:
        names = list(PEERS)[: None if ON_GPU else 1]
        peers = {
            name: Server(checkout, folder / str(len(name)), FLAGS + PEERS[name], False)
            for name in names
        }
        routed = _start_router(checkout, folder / "router")
        for server in (*peers.values(), routed):
            stack.enter_context(server)
        results["start_seconds"] = re.findall(r"([\d.]+) seconds: .*attention-router", routed.log())
        ours = dict.fromkeys(ROUTER_SETTINGS, routed)
        if "wan" in works:
            results["wan"] = _sample(peers | ours, _wan, 4, results["routes"])
        if "flux" in works:
            results["flux"] = defaultdict(list)
            for name, peer in peers.items():  # only two models of this size fit at once
                for key, times in _sample(ours | {name: peer}, _flux, 6, results["routes"]).items():
                    results["flux"][key] += times
                peer.run({"drop": graphs.script(DROP_MODEL), "out": graphs.inspect("drop")})
        if "token" in works:
            results["token"] = _generate(peers["stock"], routed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", type=Path, help="a ComfyUI checkout, 0.33 or later")
    parser.add_argument("--json", type=Path, help="where to write every figure")
    parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)
    arguments = parser.parse_args()
    results: dict[str, Any] = {"hardware": hardware(), "routes": {}}
    try:
        with tempfile.TemporaryDirectory() as folder:
            _measure(arguments.comfyui.resolve(), Path(folder), arguments.only, results)
    finally:
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))
        rows = [
            (work, name, *(f"{f(times) * 1e3:.4g}" for f in (statistics.median, min, max)))
            for work in WORKS
            for name, times in results.get(work, {}).items()
        ]
        print(table(("Work", "Set-up", "Median ms", "Least", "Most"), rows))
        for name, shown in results["routes"].items():
            print(f"Diagnostics on {name}:", shown["content"]["shares"])
        print(results["hardware"], "- seconds to load the pack:", results.get("start_seconds"))


if __name__ == "__main__":
    main()
