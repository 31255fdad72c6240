"""A ComfyUI server for the benchmarks, and the workflows that they run on it."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import Any

from common import DEVICE

graphs: Any = importlib.import_module("support.graphs")
ON_GPU = DEVICE.type == "cuda"
Size = tuple[int, int, int]  # width, height and frames


def start_server(checkout: Path, folder: Path, keep_models: bool = False, **options: Any) -> Any:
    """With `keep_models`, a prompt that does not use a model leaves it in the cache."""
    flags = ["--disable-dynamic-vram", "--highvram"] if ON_GPU else ["--cpu"]
    flags += ["--cache-lru", "64"] if keep_models else []
    paths = options.pop("first_on_path", None), Path(__file__).parent, os.environ.get("PYTHONPATH")
    path = os.pathsep.join(str(each) for each in paths if each)
    environment = {"PYTHONPATH": path, **options.pop("env", {})}
    server = importlib.import_module("support.server").Server
    return server(checkout.resolve(), folder, flags, env=environment, **options)


def in_server(comfy: Any, code: str) -> Any:
    """Runs Python there, with `installs` imported, and gives its `result`."""
    graph = {"code": graphs.script(f"import installs\n{code}"), "out": graphs.inspect("code")}
    return comfy.run(graph)["out"]["seen"][0]["value"]


def wan(steps: int) -> Any:
    """Wan 2.1 at the 1.3B size, 832x480x81. The CPU only precompiles, on a small one."""
    large = {"dim": 1536, "ffn": 8960, "layers": 30}, (832, 480, 81)
    model, size = large if ON_GPU else ({}, (64, 64, 5))
    text = ("TestConditioning", {"tokens": 512})
    return graphs.wan(*size, model, text=text, sampler=graphs.sampler(steps=steps))


def wan_14b_blocks(steps: int, size: Size = (832, 480, 81), blocks: int = 4) -> Any:
    """A few of Wan 14B's 40 blocks."""
    if not ON_GPU:
        return wan(steps)
    model = {"dim": 5120, "ffn": 13824, "layers": blocks}
    return wan(steps) | {name: graphs.wan(*size, model)[name] for name in ("model", "latent")}


def h3_blocks(steps: int, size: Size, blocks: int) -> Any:
    """A few of MiniMax H3's 50 blocks, on a video with its sound and 512 tokens of text."""
    width, height, frames = size if ON_GPU else (64, 64, 5)
    sizes = {} if ON_GPU else {"hidden": 128, "heads": 1, "ffn": 64}
    # ComfyUI's own node for this latent needs torchaudio.
    latent = f"""
    video = torch.zeros(1, 24, {frames // 17 * 5 + 2}, {height // 16}, {width // 16})
    sound = torch.zeros(1, 32, 2, {round(frames / 24 * 40)})
    result = {{"samples": comfy.nested_tensor.NestedTensor((video, sound))}}
    """
    return wan(steps) | {
        "model": ("TestH3", {"layers": blocks, **sizes}),
        "text": ("TestConditioning", {"tokens": 512, "channels": 5120}),
        "latent": graphs.script(latent),
        "out": graphs.inspect("done"),
        "done": graphs.script("", value=["sampler", 0]),
    }


def flux(steps: int) -> Any:
    """Flux at the 12B size, 1024x1024 with 512 text tokens."""
    side = 1024 if ON_GPU else 64
    latent = ("EmptySD3LatentImage", {"width": side, "height": side, "batch_size": 1})
    model = ("TestFlux", {} if ON_GPU else {"hidden": 256, "double": 1, "single": 1})
    return {**wan(steps), "model": model, "latent": latent}
