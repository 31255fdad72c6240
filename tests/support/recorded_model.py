"""Runs a model's blocks under comfy-aimdo's real malloc graph, and prints what that took.

It needs a process of its own: the allocator and aimdo are chosen before torch loads. All of
ComfyUI's `comfy.model_prefetch` that the router uses is stood in for.
"""

import json
import os
import sys
import threading
import types
from contextlib import contextmanager, nullcontext

os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
from comfy_aimdo import control

control.init()
import torch
from comfy_aimdo import malloc_graph

from . import calls, pack

SHAPE, BLOCKS, STEPS = (1, 24, 32768, 128), 3, 4  # Q takes 192 MiB
GRAPHS = {}


@contextmanager
def pause_malloc_graph():
    graph = GRAPHS.get(threading.get_ident())
    is_active = graph is not None and graph._comfy_active
    if is_active:
        graph.pause()
    try:
        yield
    finally:
        if is_active:
            graph.resume()


@contextmanager
def recorded_step():
    if graph := GRAPHS.get(threading.get_ident()):
        graph.push()
    else:
        graph = GRAPHS[threading.get_ident()] = malloc_graph.record(torch.cuda.current_stream())
    graph._comfy_active = True
    yield graph
    graph.iterate(None)
    graph.pop()
    graph._comfy_active = False


class Block(torch.nn.Module):
    def forward(self, x, rows):
        q, k, v = x * 0.5, x.roll(1, 2), x.roll(2, 2)
        rows.copy_(torch.nn.functional.scaled_dot_product_attention(q, k, v)[:, :, :256])


def main(backend):
    torch.ones(1, device="cuda")
    assert control.init_devices([0])
    prefetch = sys.modules["comfy.model_prefetch"] = types.ModuleType("comfy.model_prefetch")
    prefetch.MALLOC_GRAPHS, prefetch.pause_malloc_graph = GRAPHS, pause_malloc_graph
    public, router = pack.load(), calls.router()
    public.install()
    pack.module("runtime.comfy.execution").Services(router).install()
    x = torch.randn(SHAPE, device="cuda", dtype=torch.bfloat16)
    exact = calls.NATIVE(x[:, :, :256] * 0.5, x.roll(1, 2), x.roll(2, 2)).float().cpu()
    blocks, rows = [Block() for _ in range(BLOCKS)], torch.empty_like(x[:, :, :256])
    errors, was_recording = [], []

    def step(is_recorded):
        rows.zero_()
        with public.use(backend), recorded_step() if is_recorded else nullcontext() as graph:
            for block in blocks:
                if graph:
                    graph.iterate("block")
                    was_recording.append(router.host.is_recording())
                block(x, rows)
        errors.append(float((rows.cpu().float() - exact).norm() / exact.norm()))

    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    step(True)  # which has the self-tests, the timings and each first call
    torch.cuda.reset_peak_memory_stats()
    peak = pack.module("runtime.comfy.memory").PeakVram(router.hardware)
    for _ in range(STEPS - 1):
        step(True)
        peak.read()
    graph = GRAPHS.pop(threading.get_ident())
    found = {
        "reported": [peak.least, peak.most],
        "torch's counter": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.memory_reserved(),
        "physical": graph.physical_bytes,
        "was recording": all(was_recording),
        "counts": calls.counts(),
    }
    del graph
    torch.cuda.reset_peak_memory_stats()
    step(False)
    found |= {"true peak": torch.cuda.max_memory_allocated(), "errors": errors, "q": x.nbytes}
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
