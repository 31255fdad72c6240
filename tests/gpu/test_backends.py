"""Every installed backend, and the commands, on a real GPU."""

import json

import pytest
import torch
from attention_router.kernels.registry import KERNELS
from attention_router.runtime.calls import describe as signature
from attention_router.runtime.guards import demotions
from attention_router.runtime.system import settings
from support import calls, pack
from support.calls import NATIVE

CALLS = (
    {"q_len": 1024, "head_dim": 128},
    {"q_len": 333, "kv_len": 1280, "head_dim": 64, "dtype": "bfloat16", "batch": 2},
    {"q_len": 512, "head_dim": 128, "heads": 8, "kv_heads": 2, "mask": "causal"},
    {"q_len": 300, "kv_len": 331, "head_dim": 128, "batch": 2, "mask": "key_padding"},
    {"q_len": 512, "head_dim": 128, "heads": 4, "kv_heads": 2, "mask": "causal_additive"},
    {"q_len": 256, "head_dim": 64, "dtype": "float32"},
)


@pytest.mark.parametrize("name", list(KERNELS))
def test_a_backend_is_right_on_all_that_it_declares(working, router, name):
    kernel, taken = working(name), 0
    for sizes in CALLS:
        call = calls.make(device="cuda", **sizes)._replace(scale=None if name == "sage3" else 0.07)
        taken += not kernel.refusals(signature.describe(call))
        with router.use(name):
            assert calls.error(calls.run(call), call) < kernel.tolerance
    assert calls.counts()[name] == taken and demotions.listed() == []
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("name", [name for name, kernel in KERNELS.items() if kernel.support.masks])
@pytest.mark.parametrize("hidden", [False, float("-inf"), "least"], ids=str)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_fully_masked_row_gives_sdpas_result(working, router, name, hidden, dtype):
    working(name)
    call = calls.make(256, device="cuda", dtype=dtype if name != "cudnn_fp16" else "float32")
    mask = (
        call.q.new_ones(256, 256, dtype=torch.bool)
        if hidden is False
        else call.q.new_zeros(256, 256)
    )
    mask[1] = torch.finfo(call.q.dtype).min if hidden == "least" else hidden
    call = call._replace(mask=mask)
    with router.use(name):
        out = calls.run(call)
    expected = calls.run(call, NATIVE)[:, :, 1] if hidden != "least" else out[:, :, 1]
    assert out.isfinite().all() and calls.counts() == {name: 1}
    torch.testing.assert_close(out[:, :, 1], expected, atol=0.02, rtol=0)


def test_a_cudnn_plan_failure_falls_back(working, router, monkeypatch):
    working("cudnn")

    def no_plan(*_, **__):
        raise RuntimeError("cuDNN Frontend error: No valid execution plans built.")

    monkeypatch.setattr(torch, "_scaled_dot_product_cudnn_attention", no_plan)
    call = calls.make(512, device="cuda", heads=16, kv_heads=4, mask="causal_additive")
    with router.use("cudnn"):
        assert calls.error(calls.run(call), call) < 0.001
    assert "No valid execution plans" in demotions.listed()[0].reason


def test_fastest_never_decodes_on_cudnn(router):
    with router.use("fastest"):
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
    settings.save({"capture_failures": True})
    call = calls.make(1024, head_dim=128, dtype="bfloat16", device="cuda")
    call.v.mul_(1e5)[..., 0] = 0  # defeats both the fp16 and the fp8 kernels
    assert calls.run(call).isfinite().all()
    (file,) = (home / "captures").iterdir()
    lines = {
        line.split()[0]: line for line in pack.command("replay", file).stdout.splitlines() if line
    }
    assert "WRONG" in lines["sage"] and lines["triton"].endswith("right")
