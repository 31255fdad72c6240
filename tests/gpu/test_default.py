"""`auto` with no setting changed, on installs that lack flash, Sage or memory."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from attention_router.kernels import stock
from attention_router.runtime import api
from attention_router.runtime.routing.autotune import warmup
from attention_router.runtime.routing.router import Router
from support import callers, calls, pack, views
from torch.nn.attention import SDPBackend, sdpa_kernel

COMFYUI = callers.SAMPLER
BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


def without(*names):
    kernels = [k for k in calls.router().kernels.values() if not k.name.startswith(names)]
    router = api.start_over(Router(kernels=kernels)).router
    router.host.sdpa_order = tuple(BACKENDS)
    return router


@pytest.mark.parametrize(
    "order", [list(BACKENDS), ["cudnn", "efficient", "math"], ["efficient", "math"]], ids=str
)
def test_we_know_which_of_its_kernels_torch_would_take(order):
    for width in (20, 40, 64, 160, 256, 512):
        for seed in range(60):
            call = views.random_call(seed, "cuda", lengths=(1, 77, 256))
            q, k, v = (x.new_zeros(*x.shape[:3], width) for x in call.qkv)
            call = call.replace(q=q, k=k, v=v)
            if (mask := call.mask.tensor) is not None:
                mask = q.new_zeros(*mask.shape[:-1], k.shape[2])
                call = calls.with_bias(call, mask)
            with sdpa_kernel([BACKENDS[name] for name in order], set_priority=True):
                theirs = torch._fused_sdp_choice(q, k, v, mask, enable_gqa=call.gqa)
            signature = calls.signature(call)
            assert BACKENDS[stock.first_to_take(signature, order)].value == theirs, str(signature)


@pytest.mark.parametrize("mask", [None, "key_padding"])
@pytest.mark.parametrize(("name", "lacking"), [("kitchen", "int8"), ("int8", "kitchen")])
def test_with_no_sage_a_long_call_runs_on_another_8_bit_kernel(working, mask, name, lacking):
    kernel, router = working(name), without("sage", lacking)
    calls.configure(never_slower=False)
    call = calls.make(4096, head_dim=128, heads=8, device="cuda", mask=mask)
    assert 0.005 < calls.error(router.run(call, COMFYUI), call) < kernel.tolerance
    assert [backend.partition("_")[0] for backend in calls.counts()] == [name]


def test_the_time_in_the_report_is_of_the_gpus_work_and_not_of_the_launch(public):
    def seconds(tokens):
        calls.next_prompt()
        call = calls.make(tokens, head_dim=128, heads=16, device="cuda")
        with public.use("sdpa"):
            for _ in range(6):
                calls.run(call)
        torch.cuda.synchronize()
        return calls.live_report()["calls"][0]["seconds"]

    assert 0 < seconds(1024) < seconds(65536)


def test_a_key_mask_does_not_keep_a_call_from_sage(sage):
    call = calls.make(2048, 2048 + 100, 128, batch=2, device="cuda", mask="key_padding")
    call.k[:, :, 2048:] *= 8
    assert calls.error(calls.run(call), call) < sage.tolerance and calls.counts() == {"sage": 1}


def test_masked_gqa_is_neither_run_nor_timed_on_cudnn(working, monkeypatch):
    working("cudnn")
    router = without()
    monkeypatch.delattr(torch, "_scaled_dot_product_cudnn_attention")
    call = calls.make(
        2048, head_dim=128, heads=16, kv_heads=4, device="cuda", mask="causal_additive"
    )
    assert calls.error(router.run(call, COMFYUI), call) < 1e-3 and calls.demotions() == []
    timed = {each.kernel for each in router.timings.of(calls.signature(call))}
    assert {"sdpa", "triton"} <= timed and "cudnn" not in timed


def test_getting_ready_leaves_no_memory_taken(public, home):
    router = calls.router()
    router.settings = replace(router.settings, backend="triton", never_slower=False)
    router.self_tests.forget([])
    before = torch.cuda.memory_reserved()
    warmup.get_ready(router)
    verdict = router.self_tests.known(router.kernels["triton"], router.hardware.main_device())
    assert verdict.state == "working" and torch.cuda.memory_reserved() == before


NEARLY_FULL = """
import torch
from support import calls
router, sampler = calls.router(), calls.pack.module("runtime.calls.caller").DIFFUSION
router.host.sdpa_order = ("cudnn", "efficient", "math")
torch.cuda.set_per_process_memory_fraction(8 * 2**30 / torch.cuda.mem_get_info()[1])
call = calls.make(32760, head_dim=128, heads=12, device="cuda")
room = int(call.q.numel() * 2 * 1.25)  # a quarter more than the result needs
taken = 8 * 2**30 - torch.cuda.memory_reserved() - room
model = torch.empty(taken, dtype=torch.uint8, device="cuda")
for _ in range(3):
    finite = bool(router.run(call, sampler)[:, :, ::64].isfinite().all())
timed = {str(each): ms for each, ms in router.timings.of(calls.signature(call)).items()}
print(finite, {"cudnn", "sage", "sdpa"} <= timed.keys(), timed, calls.counts(), calls.demotions())
"""


def test_timing_works_on_a_nearly_full_8_gb_card(working):
    for name in ("sage", "cudnn", "triton"):
        working(name)
    command = [sys.executable, "-c", NEARLY_FULL]
    done = subprocess.run(command, cwd=pack.ROOT / "tests", capture_output=True, text=True)
    print(done.stdout)
    assert done.stdout.startswith("True True"), done.stdout + done.stderr[-3000:]
    assert done.stdout.endswith("[]\n")


def test_the_shortcut_of_a_call_on_the_cpu_does_not_serve_its_twin_on_the_gpu(working):
    working("triton")
    calls.configure(backend="triton")
    for device in ("cpu", "cuda"):
        for _ in range(3):
            calls.run(calls.make(device=device))
        assert len(calls.router().shortcuts) == 1
    assert calls.counts() == {"sdpa": 3, "triton": 3}
