"""Kernels of known error, workflows, and a client for Find the fastest setting."""

import time
from types import SimpleNamespace

from . import described, faulty, graphs, pack
from .graphs import link

DDPM = "google/ddpm-cifar10-32"
ANYTHING = faulty.contract.Support(
    dtypes=("float32", "float16", "bfloat16"), head_dims=range(1, 257), gqa=True, custom_scale=True
)
_seconds_per_call = described.timing.seconds_per_call


class EightBit(faulty.Lossy):
    """Its relative error is 0.01."""

    support, values, seconds = ANYTHING, "fp16", 1e-3

    def __init__(self, name):
        self.name = name

    def run(self, call):
        self.calls += 1
        return faulty.sdpa.as_given(call) * 1.01


class Sparse(faulty.Lossy):
    """Its relative error is 0.02 / keep, so a larger budget gives a larger error."""

    name, quality, support = "sparse", "sparse", ANYTHING

    def run(self, call):
        sparsity = call.context and call.context.sparsity
        keep = max(faulty.uniform_shares(call, sparsity)) if sparsity else 1
        return faulty.sdpa.as_given(call) * (1 - 0.02 / keep)


def enlist(sparse=True, **settings):
    """Inside the server. `fastest` finds the 8-bit kernel quicker, and `auto` takes any length."""
    kernels = [EightBit("sage"), *[EightBit("int8"), Sparse()] * sparse]
    router = described.start(kernels)
    described.trust(router, kernels)
    described.inject_times(SimpleNamespace(setattr=setattr))
    usual = {"never_slower": False, "sage_min_tokens": 0, "sparse_min_tokens": 0}
    router.settings_file.save(usual | settings)


def dismiss():
    """Inside the server."""
    described.api.current().finder.discard()
    described.timing.seconds_per_call = _seconds_per_call
    (described.api.current().router.home.folder / "settings.json").unlink(missing_ok=True)
    described.api.start_over(pack.module("runtime.routing.router").Router())


def ddpm_folder():
    """Downloads 140 MB, once."""
    from huggingface_hub import snapshot_download

    files = ["config.json", "scheduler_config.json", "*.safetensors"]
    return snapshot_download(DDPM, allow_patterns=files)


def video(model="model", **nodes):
    """Two chained samplers, as in Wan 2.2, and a saved video with sound."""
    first, second = graphs.sampler(model, 1, 3), graphs.sampler(model, 2, 3, latent="sampler")
    second[1]["denoise"] = 0.5
    save = {"video": link("video"), "filename_prefix": "clip", "format": "auto", "codec": "auto"}
    return graphs.wan(
        sampler=first,
        second=second,
        decode=("TestDecode", {"samples": link("second")}),
        video=("CreateVideo", {"images": link("decode"), "audio": link("decode", 1), "fps": 12}),
        out=("SaveVideo", save),
    ) | dict(nodes)


def _in_english(found):
    if isinstance(found, list):
        return list(map(_in_english, found))
    if isinstance(found, dict):
        is_said = found.keys() == {"words"} and "en" in found["words"]
        return found["words"]["en"] if is_said else {k: _in_english(v) for k, v in found.items()}
    return found


def ask(comfy, action, graph=None, **body):
    """The status and the answer, with its messages in English."""
    if graph:
        body["prompt"] = {x: {"class_type": kind, "inputs": y} for x, (kind, y) in graph.items()}
    status, answer = comfy.request(f"/attention_router/trials/{action}", body)
    return status, _in_english(answer)


def state(comfy):
    return _in_english(comfy.get("/attention_router/trials"))["search"]


def result(comfy, pause=0.0):
    """Once the search has ended, with its rows by name. The page pauses for half a second."""
    found = comfy.wait_until(
        lambda: time.sleep(pause) or ((now := state(comfy))["state"] != "running" and now)
    )
    return found | {"rows": {row["name"]: row for row in found["rows"]}}


def search(comfy, graph, pause=0.0, **body):
    status, answer = ask(comfy, "start", graph, **body)
    assert status == 200, answer
    return result(comfy, pause)
