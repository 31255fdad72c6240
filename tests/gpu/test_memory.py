"""Calls that would land on torch's math kernel, and a card that really runs out of memory."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch
from attention_router.runtime.calls import errors
from support import calls, described
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

MIB = 2**20
TOKENS = 8192  # 8 heads' scores take 2 GiB in fp32


@contextmanager
def room_for(size):
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def found():
    return {x.id.split(":")[0] for x in calls.router().ledger.current.findings.listed()}


@pytest.fixture(autouse=True)
def torch_alone():
    described.api.start_over(described.Router(kernels=[])).hooks.install()
    square = torch.ones(8, 8, device="cuda")
    square @ square  # cuBLAS takes its workspace


def make(**more):
    return calls.make(TOKENS, heads=8, device="cuda", **more)


@pytest.mark.parametrize("mask", [None, "causal", "key_padding"])
@pytest.mark.parametrize("form", ["math alone", "3-D", "odd head_dim", "gaps", "float64"])
def test_a_call_for_the_math_kernel_fits_where_its_scores_would_not(form, mask):
    call = given = make(mask=mask, head_dim=36 if form == "odd head_dim" else 64)
    if form == "3-D":
        given = call.replace(q=call.q[0], k=call.k[0], v=call.v[0])
        given = calls.with_bias(given, call.mask.tensor[0]) if mask == "key_padding" else given
    elif form == "gaps":
        given = call.replace(k=call.k.mT.contiguous().mT)
    elif form == "float64":
        given = call.replace(q=call.q.double(), k=call.k.double(), v=call.v.double())
        given = calls.with_bias(given, call.mask.tensor == 0) if mask == "key_padding" else given
    with room_for(768 * MIB), sdpa_kernel(SDPBackend.MATH) if "math" in form else nullcontext():
        out = calls.run(given)
    assert calls.error(out.reshape(call.q.shape), call) < 0.002 and "in-slices" not in found()


def test_bfloat16_on_a_card_described_as_an_rtx_20_runs_in_fp32():
    class Rtx20(described.WithoutFlash):
        def _examine(self, device):
            return replace(super()._examine(device), arch=75)

    described.api.start_over(described.Router(hardware=Rtx20(), kernels=[])).hooks.install()
    call = make(dtype="bfloat16")
    with room_for(128 * MIB):
        out = calls.run(call)
    assert calls.error(out, call) < 0.003 and found() == {"no-fused-kernel"}


@pytest.mark.parametrize("hunger", ["a bool mask", "the math kernel"])
def test_a_call_that_runs_out_of_memory_is_run_again_in_slices(hunger):
    call, kernels = make(), sdpa_kernel(SDPBackend.MATH)
    if hunger == "a bool mask":  # torch makes a bias of it, of 128 MiB
        sees = torch.ones(TOKENS, TOKENS, dtype=torch.bool, device="cuda").tril_()
        call, kernels = calls.with_bias(call, sees), nullcontext()
    with room_for(100 * MIB), kernels:
        with pytest.raises(torch.cuda.OutOfMemoryError):
            calls.exact(call)
        out = calls.run(call)
    assert calls.error(out, call) < 0.002 and "in-slices" in found()


def test_with_no_room_for_the_result_the_error_stands_and_names_its_call():
    torch.cuda.empty_cache()
    spare = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()  # beside live tensors
    q = torch.zeros(1, 32 + spare // (2 * MIB), TOKENS, 128, dtype=torch.float16, device="cuda")
    with room_for(0), pytest.raises(torch.cuda.OutOfMemoryError) as raised:
        functional.scaled_dot_product_attention(q, q, q)
    assert errors.oom_info_of(raised.value).was_sliced


def test_the_peak_counter_follows_torchs_tensors():
    hardware = calls.router().hardware
    torch.cuda.reset_peak_memory_stats()
    before = hardware.peak_vram()
    torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    assert hardware.peak_vram() - before >= 64 * MIB and hardware.vram().outside_torch > 0
