"""Backends whose hardware or wheels we lack, against stand-ins with their libraries' quirks."""

import sys
import types

import pytest
import torch
from attention_router.kernels import installed
from attention_router.kernels.backends import flash, sage
from attention_router.kernels.registry import all_kernels
from attention_router.kernels.signature import Device
from support import calls
from support.reasons import codes

KERNELS = {kernel.name: kernel for kernel in all_kernels()}


def plant(monkeypatch, name, **functions):
    monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**functions))
    monkeypatch.setattr(
        installed, "location", lambda package: name.startswith(package + ".") or name == package
    )


def run(name, call):
    return KERNELS[name].prepare(calls.signature(call))(call)


@pytest.mark.parametrize(
    ("module", "wrap"),
    [
        ("flash_attn.flash_attn_interface", lambda out: out),
        ("flash_attn_interface", lambda out: (out, None)),
    ],
    ids=["flash-attn 2", "flash-attn 3"],
)
def test_flash_gets_tokens_first_inputs_and_named_options(monkeypatch, module, wrap):
    def flash_attn_func(q, k, v, *, softmax_scale, causal):
        inputs = (x.transpose(1, 2) for x in (q, k, v))
        return wrap(calls.NATIVE(*inputs, is_causal=causal, scale=softmax_scale).transpose(1, 2))

    plant(monkeypatch, module, flash_attn_func=flash_attn_func)
    monkeypatch.setattr(flash, "_entry", flash._entry.__wrapped__)
    call = calls.make(mask="causal").replace(scale=0.2)
    assert calls.error(run("flash", call), call) < 1e-3


def test_sage3_cannot_alter_the_callers_k(monkeypatch):
    def sageattn3_blackwell(q, k, v, is_causal):
        return calls.NATIVE(q, k.sub_(k.mean(2, keepdim=True)), v, is_causal=is_causal)

    monkeypatch.setattr(sage, "_sage3", lambda: sageattn3_blackwell)
    call = calls.make()
    call = call.replace(k=call.k.contiguous())
    before = call.k.clone()
    assert calls.error(run("sage3", call), call) < 2e-3 and torch.equal(call.k, before)


def test_on_sm86_sage_sums_in_fp32_where_the_build_can(monkeypatch):
    core = types.SimpleNamespace(sageattn=print, sageattn_qk_int8_pv_fp16_cuda=max)
    monkeypatch.setattr(sage, "core", lambda: core)
    monkeypatch.setattr(sage, "installed_build", lambda: sage.Build("2.2.0", 2, fp16_cuda=True))
    chosen = KERNELS["sage"].function(86)
    assert (chosen.func, chosen.keywords) == (max, {"pv_accum_dtype": "fp32"})
    assert KERNELS["sage"].function(89) is print


@pytest.mark.parametrize(
    ("build", "arch", "refusal"),
    [
        (sage.Build("2.2.0", 2, fork=True, fp16_cuda=True), 89, None),
        (sage.Build("2.2.0", 2, fork=True, fp16_cuda=True), 120, "refusal.sage_windows_arch"),
        (sage.Build("2.2.0", 2, fp16_cuda=True), 120, None),
        (sage.Build("2.2.0", 2), 89, "refusal.sage_built_without"),
        (sage.Build("1.0.6", 1), 89, "refusal.sage_old"),
    ],
)
def test_sages_fp16_kernel_is_absent_where_the_build_lacks_it(monkeypatch, build, arch, refusal):
    monkeypatch.setattr(sage, "installed_build", lambda: build)
    reasons = KERNELS["sage_fp16_cuda"].device_refusals(Device("nvidia", arch=arch))
    assert codes(reasons) == [refusal] * bool(refusal)
