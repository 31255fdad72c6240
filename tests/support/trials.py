"""Kernels of known error, workflows, and a client for Find the fastest setting."""

import itertools
import shutil
import time
from types import SimpleNamespace

from . import described, faulty, graphs, pack
from .graphs import link

DDPM = "google/ddpm-cifar10-32"
ANYTHING = faulty.contract.Support(
    dtypes=("float32", "float16", "bfloat16"), head_dims=range(1, 257), gqa=True, custom_scale=True
)
_seconds_per_call = described.timing.seconds_per_call
execution = pack.module("runtime.comfy.execution")
_seeds = itertools.count(1)
delays = []  # seconds that a test adds to the clock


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


def _clock():
    """Nodes are timed by this. A call takes a second, or 2.5 on sdpa, or less when sparse."""
    run = described.api.current().router.ledger.current
    budget = max((layer.budget or 0 for layer in list(run.sparse_layers.values())), default=0)
    seconds = {"sdpa": 2.5, "sparse": 1.1 - 6 * budget}
    return sum(row.count * seconds.get(row.route.backend, 1) for row in run.rows()) + sum(delays)


def enlist(sparse=True, **settings):
    """Inside the server. `fastest` finds the 8-bit kernel quicker, and `auto` takes any length."""
    kernels = [EightBit("sage"), *[EightBit("int8"), Sparse()] * sparse]
    router = described.start(kernels)
    described.trust(router, kernels)
    described.inject_times(SimpleNamespace(setattr=setattr))
    usual = {"never_slower": False, "sage_min_tokens": 0, "sparse_min_tokens": 0}
    router.settings_file.save(usual | settings)
    execution.perf_counter = _clock


def dismiss():
    """Inside the server."""
    home, execution.perf_counter = described.api.current().router.home.folder, time.perf_counter
    shutil.rmtree(home / "searches", ignore_errors=True)
    described.timing.seconds_per_call = _seconds_per_call
    for name in ("settings.json", "models.json"):
        (home / name).unlink(missing_ok=True)
    described.api.start_over(pack.module("runtime.routing.router").Router())


def ddpm_folder():
    """Downloads 140 MB, once."""
    from huggingface_hub import snapshot_download

    files = ["config.json", "scheduler_config.json", "*.safetensors"]
    return snapshot_download(DDPM, allow_patterns=files)


def video(model="model", **nodes):
    """Two chained samplers, as in Wan 2.2, and a saved video with sound."""
    seed = next(_seeds)  # or ComfyUI would have another test's result
    first, second = graphs.sampler(model, seed, 3), graphs.sampler(model, 2, 3, latent="sampler")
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


def prompt_of(graph):
    return {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in graph.items()}


def graph_of(prompt):
    return {name: (node["class_type"], node["inputs"]) for name, node in prompt.items()}


def post(comfy, path, graph=None, **body):
    """The status and the answer, with its messages in English."""
    if graph:
        body["prompt"] = prompt_of(graph)
    status, answer = comfy.request(f"/attention_router/{path}", body)
    return status, _in_english(answer)


def ask(comfy, action, graph=None, **body):
    """One of the page's routes."""
    return post(comfy, f"trials/{action}", graph, **body)


def state(comfy):
    """The latest search, as the page gets it."""
    return _in_english(comfy.get("/attention_router/trials"))["search"]


def read(comfy, search_id):
    """As a program gets it, but with its rows by name."""
    found = comfy.get(f"/attention_router/searches/{search_id}")
    return found | {"rows": {row["name"]: row for row in found["rows"]}}


def result(comfy, search_id=None):
    """Once the search has ended."""
    search_id = search_id or state(comfy)["id"]

    def has_ended():
        listed = comfy.get("/attention_router/searches")["searches"]
        return {x["id"]: x["state"] for x in listed}[search_id] not in ("queued", "running")

    comfy.wait_until(has_ended)
    return read(comfy, search_id)


def search(comfy, graph, **body):
    """With the graph's own seeds, unless `keep_seeds` is false."""
    status, answer = post(comfy, "searches", graph, **{"keep_seeds": True, **body})
    assert status == 200, answer
    return result(comfy, answer["id"])
