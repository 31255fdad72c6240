"""The shipped cubins on a real GPU: from any thread, in graphs, and beside Triton's own builds."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from attention_router.kernels import triton_kernels
from attention_router.kernels.backends import own
from attention_router.kernels.call import Sparsity
from attention_router.kernels.triton_kernels import cubins, int8, launch, sparse
from support import calls, pack

RUNS = {
    "exact": triton_kernels.attend,
    "int8": partial(int8.attend, values="int8"),
    "sparse": partial(sparse.attend, sparsity=Sparsity(0.2, "fp16")),
}


def video(seed=0):
    call = calls.like_video(6000, heads=2, device="cuda", topics=12)
    return call.replace(v=call.v + seed)


def forget_launches():
    launch._function.cache_clear()
    for module in triton_kernels, int8, sparse:
        module._bound.clear()


@pytest.mark.parametrize("name", RUNS)
def test_triton_at_run_time_gives_the_same_bits(name, monkeypatch):
    if not own.can_compile():
        pytest.skip("it needs Triton")
    with monkeypatch.context() as patch:
        patch.setattr(launch, "_compiler", None)  # so that only shipped cubins can run
        forget_launches()
        shipped = RUNS[name](video())
    monkeypatch.setattr(cubins, "shipped", lambda _: cubins.Archive({}))
    forget_launches()
    try:
        assert torch.equal(RUNS[name](video()), shipped)
    finally:
        forget_launches()


@pytest.mark.parametrize("name", RUNS)
def test_threads_on_streams_of_their_own_share_one_launch(name):
    given = [video(seed) for seed in range(4)]
    expected = [RUNS[name](call) for call in given]
    torch.cuda.synchronize()

    def is_right(call, out):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(RUNS[name](call), out) for _ in range(30))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, given, expected))


@pytest.mark.parametrize("name", ["exact", "int8"])
def test_a_cuda_graph_replays_them_even_where_they_were_first_loaded_in_its_capture(name):
    call, graph = video(), torch.cuda.CUDAGraph()
    forget_launches()
    with torch.cuda.graph(graph):
        out = RUNS[name](call)
    call.v.normal_()
    graph.replay()
    assert torch.equal(out, RUNS[name](call))


def test_they_run_on_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    call = calls.make(700, device="cuda:1")
    assert calls.error(triton_kernels.attend(call), call) < 1e-3 and not torch.cuda.current_device()


THROUGH_THE_ROUTER = """
import sys, torch
from support import calls, pack
public = pack.load()
public.install()
calls.configure(sparse_min_tokens=0, never_slower=False)
calls.sparse_runs_on("sparse")
call = calls.like_video(6000, heads=2, device="cuda", topics=12)
def attend(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)
compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
for name, more in ("triton", {}), ("int8_pv_int8", {}), ("sparse", {"keep": 1.0}):
    calls.next_prompt()
    with public.use(name, "error", **more):
        errors = [calls.error(run(*call.qkv), call) for run in (attend, compiled)]
    assert max(errors) < 0.06 and calls.counts() == {name: 2}, (errors, calls.counts())
assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
"""


@pytest.mark.slow
def test_they_run_under_cuda_malloc_async_and_in_a_compiled_graph():
    variables = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    command = [sys.executable, "-c", THROUGH_THE_ROUTER]
    subprocess.run(command, cwd=pack.ROOT / "tests", env=variables, check=True)
