"""Every installed backend, and the commands, on a real GPU."""

import json

import pytest
import torch
from attention_router.kernels.backends import own
from attention_router.kernels.registry import all_kernels
from support import calls, pack, views
from support.calls import NATIVE

KERNELS = {kernel.name: kernel for kernel in all_kernels() if not kernel.variants}
DENSE = [name for name, kernel in KERNELS.items() if kernel.quality != "sparse"]
CALLS = (
    {"q_len": 1024, "head_dim": 128},
    {"q_len": 333, "kv_len": 1280, "head_dim": 64, "dtype": "bfloat16", "batch": 2},
    {"q_len": 512, "head_dim": 128, "heads": 8, "kv_heads": 2, "mask": "causal"},
    {"q_len": 300, "kv_len": 331, "head_dim": 128, "batch": 2, "mask": "key_padding"},
    {"q_len": 512, "head_dim": 128, "heads": 4, "kv_heads": 2, "mask": "causal_additive"},
    {"q_len": 256, "head_dim": 64, "dtype": "float32"},
)


@pytest.mark.parametrize("name", DENSE)
def test_a_backend_is_right_on_all_that_it_declares(working, public, name):
    kernel, taken = working(name), 0
    for sizes in CALLS:
        call = calls.make(device="cuda", **sizes).replace(scale=None if name == "sage3" else 0.07)
        taken += not kernel.refusals(calls.signature(call))
        with public.use(name):
            assert calls.error(calls.run(call), call) < kernel.tolerance
    assert calls.counts()[name] >= taken > 0 and calls.demotions() == []
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    "name", [name for name, k in KERNELS.items() if k.support.masks and k.support.dense_masks]
)
@pytest.mark.parametrize("hidden", [False, float("-inf"), "least"], ids=str)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_fully_masked_row_gives_sdpas_result(working, public, name, hidden, dtype):
    working(name)
    if (name, hidden) == ("cudnn_fp16", "least") and not own.can_compile():
        pytest.skip("it needs Triton")  # the host checks against torch, which gives that row zeros
    call = calls.make(256, device="cuda", dtype=dtype if name != "cudnn_fp16" else "float32")
    mask = (
        call.q.new_ones(256, 256, dtype=torch.bool)
        if hidden is False
        else call.q.new_zeros(256, 256)
    )
    mask[1] = torch.finfo(call.q.dtype).min if hidden == "least" else hidden
    call = calls.with_bias(call, mask)
    with public.use(name):
        out = calls.run(call)
    expected = calls.run(call, NATIVE)[:, :, 1] if hidden != "least" else out[:, :, 1]
    assert out.isfinite().all() and calls.counts() == {name: 1}
    torch.testing.assert_close(out[:, :, 1], expected, atol=0.02, rtol=0)


def test_a_cudnn_plan_failure_falls_back(working, public, monkeypatch):
    working("cudnn")

    def no_plan(*_, **__):
        raise RuntimeError("cuDNN Frontend error: No valid execution plans built.")

    monkeypatch.setattr(pack.module("kernels.backends.cudnn"), "cudnn_attention", no_plan)
    call = calls.make(512, device="cuda", heads=16, kv_heads=4, mask="causal_additive")
    with public.use("cudnn"):
        assert calls.error(calls.run(call), call) < 0.001
    assert "No valid execution plans" in calls.demotions()[0].reason.values["error"]


def test_fastest_never_decodes_on_cudnn(public):
    with public.use("fastest"):
        for keys in range(1000, 1040):
            call = calls.make(1, keys, 128, "bfloat16", "cuda", heads=32, kv_heads=8)
            assert calls.error(calls.run(call), call) < 0.1
    assert "cudnn" not in calls.counts() and len(calls.rows()) <= 2


def test_the_doctor_sees_the_gpu_and_triton_launching(gpu):
    printed = pack.command("doctor", "--json")
    report = json.loads(printed.stdout)
    environment = report["environment"]
    assert printed.returncode == 0, report["findings"]
    assert (
        environment["gpus"][0]["name"] == gpu.name
        and environment["driver"]
        and environment["driver_cuda"]
    )
    if own.can_compile():
        assert environment["triton_stages"]["passed"][-1] == "launch"
    assert {row["name"]: row["state"] for row in report["backends"]}["triton"] == "working"


def test_check_passes():
    printed = pack.command("check")
    assert printed.returncode == 0 and "right on cuda" in printed.stdout, printed.stdout


def test_bench_measures_every_working_backend(sage):
    (shape,) = json.loads(pack.command("bench", "sdxl-self-4096", "--json").stdout)["shapes"]
    results = {result["backend"]: result for result in shape["results"]}
    assert all(
        results[name]["ms"] > 0 < results[name]["scratch_mib"]
        for name in ("sdpa", "sage", "triton", "fastest")
    )
    assert results["triton"]["error"] < 0.001 < results["sage"]["error"]


def test_a_real_failure_is_captured_and_replays(sage, home):
    calls.configure(capture_failures=True, backend="sage")
    call = calls.make(1024, head_dim=128, dtype="bfloat16", device="cuda")
    call.v.mul_(1e5)[..., 0] = 0  # defeats both the fp16 and the fp8 kernels
    assert calls.run(call).isfinite().all()
    (file,) = (home / "captures").iterdir()
    lines = {
        line.split()[0]: line for line in pack.command("replay", file).stdout.splitlines() if line
    }
    assert "WRONG" in lines["sage"] and lines["triton"].endswith("right")


@pytest.mark.parametrize("name", ["sdpa", "auto", *KERNELS])
def test_every_route_takes_any_offset_and_strides(working, public, name):
    is_lossy = name != "sdpa" and working("sage" if name == "auto" else name).lossy
    tolerance = 0.3 if name == "sage3" else 0.1 if is_lossy else 0.01  # a single row varies widely
    calls.configure(sage_min_tokens=0, sparse_min_tokens=0, never_slower=False)
    options = {"keep": 1.0} if name.startswith("sparse") else {}
    if options:
        calls.sparse_runs_on(name)
    # The more that a backend compiles for each kind of view, the fewer it gets.
    seeds = {"sdpa": 1500, "cudnn": 120, "kitchen": 120, "triton": 24, "sparse": 16}
    for seed in range(seeds.get(name, 12 if name.startswith("int8") else 40)):
        call = views.random_call(seed, "cuda", lengths=(1, 77, 256, 988))
        calls.router().scope.lengths.clear()  # or cuDNN would soon be refused
        with public.use("sparse" if options else name, **options):
            assert calls.error(calls.run(call), call) < tolerance, (seed, calls.rows()[-1])
    assert [d for d in calls.demotions() if not d.by_data] == []


@pytest.mark.parametrize("compiled", [False, True])
def test_a_mask_whose_first_element_is_misaligned(public, compiled):
    mask = torch.zeros(988, 1296, device="cuda", dtype=torch.float16)[:, 308:]
    call = calls.with_bias(calls.make(988, device="cuda", batch=2, heads=20), mask)
    function = torch.nn.functional.scaled_dot_product_attention
    if compiled:
        function = torch.compile(
            lambda *args, f=function, **kw: f(*args, **kw), backend="aot_eager"
        )
    with public.use("sdpa"):
        assert calls.error(calls.run(call, function), call) < 1e-3
