"""Described AMD and Intel GPUs, and where comfy-kitchen may run."""

from contextlib import nullcontext
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
import torch
from attention_router.kernels.backends import kitchen
from attention_router.kernels.signature import Device
from attention_router.messages.message import say
from support import callers, calls, described, faulty, pack, said

AMD = faulty.contract.Support(vendors=("nvidia", "rocm"))


@pytest.fixture
def library(monkeypatch):
    found = SimpleNamespace(int8_attention=None, int8_attention_is_available=lambda _: True)
    monkeypatch.setattr(kitchen, "_library", lambda: found)
    monkeypatch.setattr(kitchen, "_is_own_build", bool)
    return found


@pytest.mark.parametrize(
    ("device", "is_available", "codes"),
    [
        (Device("nvidia", arch=75, driver_cuda=13), True, []),
        (Device("nvidia", arch=89, driver_cuda=12), True, ["refusal.kitchen_driver"]),
        (Device("nvidia", arch=89), False, ["refusal.kitchen_no_extension"]),
        (Device("rocm"), True, []),
        (Device("rocm"), False, ["refusal.kitchen_amd"]),
        (Device("xpu"), True, ["refusal.not_nvidia_or_amd"]),
    ],
)
def test_where_kitchen_takes_bfloat16(library, device, is_available, codes):
    library.int8_attention_is_available = lambda _: is_available
    signature = replace(calls.signature(calls.make(dtype="bfloat16")), device=device)
    assert [reason.code for reason in kitchen.Kitchen().refusals(signature)] == codes


def test_an_old_driver_starts_no_self_test_of_kitchen_but_for_a_build_of_ones_own(
    library, monkeypatch
):
    kernel = kitchen.Kitchen()
    kernel.packages = ("torch",)
    router = described.start([kernel], driver_cuda=12)
    verdicts, device = router.self_tests, router.hardware.main_device()
    assert verdicts.start([kernel], device) is None
    assert "refusal.kitchen_driver" in said.within(calls.live_report()["backends"][1]["detail"])
    monkeypatch.setattr(kitchen, "_is_own_build", lambda: True)
    assert verdicts.is_testable(kernel, device)


@pytest.mark.parametrize(
    ("setting", "selector", "seconds", "runs"),
    [
        ("auto", None, 0.5, "sdpa"),
        ("auto", "kitchen", 0.5, "kitchen"),
        ("kitchen", None, 0.5, "kitchen"),
        ("fastest", None, 0.5, "kitchen"),
        ("fastest", None, 2.0, "sdpa"),
    ],
)
def test_on_amd_kitchen_runs_only_where_the_user_asks(
    enlist, monkeypatch, setting, selector, seconds, runs
):
    enlist(faulty.Timed("kitchen", seconds, support=AMD), gpu={"kind": "rocm"})
    described.inject_times(monkeypatch)
    calls.configure(backend=setting)
    with pack.load().use(selector) if selector else nullcontext():
        calls.run(calls.make())
    assert calls.counts() == {runs: 1}
    assert calls.live_report()["nodes"][0]["ran"][0]["why"] != say("plainly.no_gpu")


@pytest.mark.parametrize("kind", ["rocm", "xpu"])
def test_where_torchs_fused_kernel_raises_its_math_kernel_runs(monkeypatch, kind):
    def native(*args, **kwargs):
        if torch.backends.cuda.flash_sdp_enabled():
            raise RuntimeError("HIP error: invalid argument")
        return calls.NATIVE(*args, **kwargs)

    described.start([], kind=kind)
    monkeypatch.setattr(faulty.sdpa, "NATIVE", native)
    call = calls.make()
    assert calls.error(calls.run(call), call) < 0.01
    assert "fixup.fused_kernel" in said.within(calls.live_report()["findings"][0]["summary"])


@pytest.mark.parametrize("kind", ["nvidia", "rocm"])
def test_a_kitchen_that_failed_its_self_test_is_not_reached_through_comfyui(enlist, kind):
    kernel = enlist(faulty.Timed("kitchen", support=AMD), gpu={"kind": kind})
    router, call = calls.router(), calls.make()
    key = router.self_tests.key(kernel, router.hardware.main_device())
    router.self_tests.store.put(key, asdict(described.Verdict("broken", "it aborted")))
    calls.configure(backend="comfy")
    router.attend(callers.comfy("kitchen"), pytest.fail, *call.qkv)
    assert calls.counts() == {"sdpa": 1} and calls.live_report()["repairs"] == []
    assert "refusal.self_test_failed" in said.within(calls.rows()[0]["reasons"])
