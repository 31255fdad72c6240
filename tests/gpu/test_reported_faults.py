"""The faults that users report, on a real GPU, with whichever SageAttention is installed."""

import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from attention_router.kernels.backends import sage as sage_module
from attention_router.kernels.backends import sdpa
from attention_router.runtime import api, tools
from attention_router.runtime.calls import timing
from support import calls, pack, random_calls
from support.calls import NATIVE
from torch.nn.attention import SDPBackend, sdpa_kernel

MIB = 2**20
COMFY_ORDER = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def make(*sizes, **more):
    return calls.make(*sizes, device="cuda", **more)


def scratch(call):
    calls.run(call)
    return timing.scratch_mib(lambda: calls.run(call), call.q.device, may_reset=True)


def needs_memory(gib):
    if torch.cuda.mem_get_info()[0] < gib * 2**30:
        pytest.skip(f"it needs {gib} GiB of free GPU memory")


@pytest.mark.parametrize("case", tools.CASES, ids=lambda case: case.name)
def test_known_cases_are_right(sage, case):
    route, _, fault = tools.run_case(calls.router(), case, "cuda")
    assert fault == "", route


def test_auto_really_runs_sage_and_a_short_call_only_where_the_build_is_right(sage, public):
    call = make(2048, head_dim=128)
    assert 0.005 < calls.error(calls.run(call), call) < 0.06
    assert calls.counts() == {"sage": 1}
    with public.use("sage"):
        short = calls.run(make(16, head_dim=128, heads=1), public.explain)
    assert short.backend == ("sage" if sage_module.installed_build().generation == 2 else "sdpa")


def test_a_raw_sageattn_is_taken_back(sage):
    F.scaled_dot_product_attention = sage_module.core().sageattn
    api.current().hooks.recheck()
    try:
        for call in (make(16, head_dim=512), make(16, dtype="float32")):
            assert torch.equal(calls.run(call), calls.run(call, NATIVE))
    finally:
        api.uninstall()
        F.scaled_dot_product_attention = NATIVE


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_masked_gqa_never_enters_cudnn_inside_comfyuis_list(public, monkeypatch, dtype):
    def native_whose_cudnn_fails(*args, **kwargs):
        if torch.backends.cuda.cudnn_sdp_enabled():
            raise RuntimeError("cuDNN Frontend error: No valid execution plans built.")
        return NATIVE(*args, **kwargs)

    monkeypatch.setattr(sdpa, "NATIVE", native_whose_cudnn_fails)
    call = make(512, head_dim=128, dtype=dtype, heads=16, kv_heads=4, mask="causal_additive")
    with sdpa_kernel(COMFY_ORDER, set_priority=True):
        assert calls.error(calls.run(call), call) < 0.005


def test_masked_gqa_takes_memory_linear_in_length(public):
    call = make(16000, head_dim=128, heads=28, kv_heads=4, mask="causal_additive")
    assert scratch(call) <= 3.1 * call.q.numel() * 2 / MIB
    assert calls.error(calls.run(call), call) < 0.001


def test_dropout_is_not_ignored(sage):
    call, outputs = make(1024).replace(dropout_p=0.5), []
    for function in (None, NATIVE):
        torch.manual_seed(0)
        outputs.append(calls.run(call, function))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("fault", ["zero channel", "growing values"])
def test_a_fault_that_appears_between_checks_is_repaired_in_that_call(sage, fault):
    call = make(2048, head_dim=128, dtype="bfloat16")
    for _ in range(5):
        calls.run(call)
    unguarded_was_finite = True
    for size in (1e2, 1e3, 1e4, 1e5):
        given = call.replace(v=call.v * size)
        if fault == "zero channel":
            given = call.replace(v=call.v * (torch.arange(128, device="cuda") != 5))
        unguarded_was_finite &= bool(sage.prepare(calls.signature(given))(given).isfinite().all())
        assert calls.error(calls.run(given), given, 2048) < sage.tolerance
    calls.router().health.counters.collect()
    assert bool(calls.demotions()) != unguarded_was_finite


def test_a_large_offset_on_every_key(sage):
    call = make(8771, head_dim=128, heads=48)
    call.k.add_(torch.randn(128, device="cuda").half() * 40)
    assert calls.error(calls.run(call), call) < sage.tolerance


@pytest.mark.parametrize("backend", ["sage", "triton"])
def test_views_into_fused_qkv_past_32_bit_offsets(working, public, backend):
    kernel = working(backend)
    needs_memory(10)
    fused = torch.randn(1, 100_000, 3, 56, 128, device="cuda", dtype=torch.bfloat16)
    q, k, v = (part.transpose(1, 2) for part in fused.unbind(2))
    call = make().replace(q=q, k=k, v=v)
    with public.use(backend, "error"):
        out = calls.run(call)
    assert calls.counts() == {backend: 1} and calls.error(out, call, 8) < kernel.tolerance


@pytest.mark.parametrize("backend", ["auto", "fastest"])
def test_a_side_stream(sage, public, backend):
    call = make(2048, head_dim=128)
    late = call.replace(q=call.q * 0, k=call.k * 0, v=call.v * 0)
    torch.cuda.synchronize()
    with public.use(backend), torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(4):
            calls.run(call)
        torch.cuda._sleep(10**8)
        for target, source in zip(late.qkv, call.qkv, strict=True):
            target.copy_(source)
        out = calls.run(late)
    torch.cuda.synchronize()
    assert calls.error(out, call) < sage.tolerance and calls.demotions() == []


@pytest.mark.parametrize("backend", ["auto", "triton", "fastest"])
@pytest.mark.parametrize("warm", [False, True])
def test_a_cuda_graph_replays_with_new_values(sage, public, backend, warm):
    call, graph = make(2048, head_dim=128, dtype="bfloat16"), torch.cuda.CUDAGraph()
    with public.use(backend):
        if warm:
            calls.run(call)
        with torch.cuda.graph(graph):
            out = calls.run(call)
    for size in (1, 1e5):
        call.q.normal_()
        call.v.normal_().mul_(size)
        graph.replay()
        assert calls.error(out, call) < sage.tolerance


def test_gradients_equal_natives(sage):
    call = make(1024)
    calls.run(call)
    call.v.requires_grad_()
    ours, theirs = (
        torch.autograd.grad(calls.run(call, f).sum(), call.v)[0] for f in (None, NATIVE)
    )
    assert torch.equal(ours, theirs)


def test_compile_makes_one_graph_once_that_reaches_sage(sage):
    from torch._dynamo.testing import CompileCounterWithBackend

    call, counter = make(2048, head_dim=128), CompileCounterWithBackend("inductor")
    compiled = torch.compile(
        lambda *qkv: F.scaled_dot_product_attention(*qkv) * 2, backend=counter, fullgraph=True
    )
    for _ in range(3):
        out = compiled(*call.qkv)
    assert counter.frame_count == 1 and calls.counts() == {"sage": 3}
    assert calls.error(out / 2, call) < sage.tolerance


def test_tensors_on_another_gpu(sage):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    call = calls.make(2048, device="cuda:1")
    assert calls.error(calls.run(call), call) < sage.tolerance
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(
    ("backend", "seeds"), [("auto", 600), ("sage", 150), ("cudnn", 200), ("kitchen", 400)]
)
def test_random_calls_give_natives_result_or_natives_error(working, public, backend, seeds):
    working("sage" if backend == "auto" else backend)
    with public.use(backend):
        seen = [random_calls.compare(random.Random(seed), "cuda", 0.1) for seed in range(seeds)]
    assert "error" in seen and (backend == "auto" or calls.counts()[backend] > 0)


def test_sage_on_video_peaks_within_a_tenth_of_sdpa_with_the_inputs(sage):
    needs_memory(4)
    call = make(32760, head_dim=128, heads=40)
    routed = scratch(call)
    assert calls.counts() == {"sage": 2} and calls.error(calls.run(call), call, 16) < sage.tolerance
    calls.configure(backend="sdpa")
    assert routed <= 1.4 * scratch(call)  # which is the output, a quarter of that peak


STICKY = """
import torch
from support import calls, described, faulty, pack
class Crashes(faulty.Lossy):
    def spoil(self, out, q, k, v):
        return out[torch.tensor([7], device="cuda")]
kernel = Crashes()
described.trust(described.api.start_over(described.Router(kernels=[kernel])).router, [kernel])
calls.configure(backend="sage")
calls.run(calls.make(1024, device="cuda"), pack.load().attention)
print("survived", kernel.calls)
"""


def test_a_real_sticky_error_asks_for_a_restart_and_is_avoided_after_it():
    first, second = (
        subprocess.run(
            [sys.executable, "-c", STICKY], cwd=pack.ROOT / "tests", capture_output=True, text=True
        )
        for _ in range(2)
    )
    assert "Restart ComfyUI" in first.stderr and "survived 0" in second.stdout


def test_a_difficult_layer_is_demoted_alone_on_real_sage(sage):
    class Block(torch.nn.Module):
        def forward(self):
            return calls.run(self.call)

    model = torch.nn.ModuleList(Block() for _ in range(6))
    model.forward = lambda: [block() for block in model]
    for seed, block in enumerate(model):
        block.call = make(2048, head_dim=128, seed=seed)
    for tensor in (model[3].call.q, model[3].call.k):
        tensor[..., :2] *= 200  # outlier channels leave too few bits for the others
        tensor[..., :2] *= torch.tensor(
            [1, 0] if tensor is model[3].call.q else [0, 1], device="cuda"
        )
    calls.configure(backend="sage")
    for _ in range(3):
        errors = [calls.error(out, block.call) for out, block in zip(model(), model, strict=True)]
        assert max(errors) < sage.tolerance
    assert calls.counts()["sage"] == 15 + 1 and calls.demotions()[0].layers == ("3",)
    assert [repair["calls"] for repair in calls.live_report()["repairs"]] == [1]
