"""Calls that torch refuses: those with one meaning run, and the others keep torch's error."""

import pytest
import torch
import torch.nn.functional as F
from support import by_hand, calls, described, faulty, pack, skips
from support.reasons import say, within
from torch.nn.attention import SDPBackend, sdpa_kernel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Q, K, V = by_hand.randn(3, 2, 3, 24, 64, device=DEVICE)
SHOWN = torch.arange(24, device=DEVICE) % 3 != 1
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def bias(dtype):
    return torch.zeros(24, 24, dtype=dtype, device=DEVICE).masked_fill(
        ~SHOWN, torch.finfo(dtype).min
    )


def assert_ran(out, fault, count=1):
    exact = by_hand.batched(*(x.transpose(1, 2) for x in (Q, K, V)), mask=SHOWN)
    assert by_hand.error(out.transpose(1, 2), exact) < 2e-3
    (row,), (finding,) = calls.rows(), calls.live_report()["findings"]
    assert row["count"] == count and row["reasons"][-1] == say("route.retried")
    assert fault in within(row["reasons"]) and fault in within(finding["summary"])


@pytest.mark.parametrize(
    ("mask", "fault"),
    [
        (bias(torch.bfloat16), say("fixup.mask_dtype", mask="bfloat16", q="float16")),
        (bias(torch.float64), say("fixup.mask_dtype", mask="float64", q="float16")),
        (SHOWN, say("fixup.mask_rank", rank=1)),
        (SHOWN.expand(1, 1, 1, 24, 24), say("fixup.mask_rank", rank=5)),
        pytest.param(
            bias(torch.float16).cpu(),
            say("fixup.mask_device", mask="cpu", q=Q.device),
            marks=pytest.mark.skipif(DEVICE == "cpu", reason=skips.NO_GPU),
        ),
    ],
    ids=["bf16", "fp64", "1-D", "5-D", "on the CPU"],
)
def test_a_mask_with_one_meaning(public, mask, fault):
    try:
        calls.NATIVE(Q, K, V, mask)
        pytest.skip("this torch takes such a mask itself")
    except (IndexError, RuntimeError):
        pass
    for _ in range(3):
        out = F.scaled_dot_product_attention(Q, K, V, mask)
    assert_ran(out, fault, 3)


def test_a_kernel_list_that_cannot_run_it_even_after_a_shortcut_was_made(public):
    mask, lacking = (
        bias(Q.dtype),
        SDPBackend.FLASH_ATTENTION if Q.is_cuda else SDPBackend.EFFICIENT_ATTENTION,
    )
    for _ in range(3):
        F.scaled_dot_product_attention(Q, K, V, mask)
    (plain,) = calls.router().ledger.current.rows()
    with sdpa_kernel([lacking]):
        with pytest.raises(RuntimeError, match=r"No (available|viable)"):
            calls.NATIVE(Q, K, V, mask)
        out = F.scaled_dot_product_attention(Q, K, V, mask)
        assert not torch.backends.cuda.math_sdp_enabled()
    assert plain.count == 3
    plain.count = 0
    assert_ran(out, say("fixup.kernel_list"))


def test_such_a_list_asked_for_exact_attention(enlist):
    enlist(faulty.Lossy())
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION]):
        F.scaled_dot_product_attention(Q.cpu(), K.cpu(), V.cpu())
    assert calls.counts() == {"sdpa": 1}


@pytest.mark.parametrize(
    "arguments",
    [
        (Q, K, V, SHOWN.long().expand(24, 24)),
        (Q, K, V, SHOWN.expand(2, 24, 24)),
        (Q, K, V, SHOWN.expand(2, 1, 1, 24, 24)),
        (Q, K.float(), V),
        (Q, K[:, :2], V[:, :2]),
    ],
    ids=["integer mask", "by batch or by head", "a real fifth axis", "dtypes", "heads"],
)
def test_an_ambiguous_call_keeps_torchs_error(public, arguments):
    with pytest.raises(RuntimeError) as theirs:
        calls.NATIVE(*arguments)
    with pytest.raises(RuntimeError) as ours:
        F.scaled_dot_product_attention(*arguments)
    assert str(ours.value) == str(theirs.value) and calls.live_report()["findings"] == []


@pytest.mark.parametrize("mask", [None, SHOWN.cpu()[None], bias(torch.bfloat16).cpu()])
@pytest.mark.parametrize(
    ("device", "words"),
    [
        ({"arch": 52}, "CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasGemmEx(...)`"),
        ({"arch": 61}, "CUDA error: CUBLAS_STATUS_ARCH_MISMATCH when calling `cublasGemmEx(...)`"),
        ({"kind": "rocm"}, "CUDA error: HIPBLAS_STATUS_NOT_SUPPORTED when calling `hipblasGemm`"),
        ({"kind": "cpu"}, "\"addmm_impl_cpu_\" not implemented for 'BFloat16'"),
    ],
)
def test_a_dtype_that_the_device_lacks_runs_in_float32(monkeypatch, device, words, mask):
    def native(q, *args, **kwargs):
        if q.dtype is torch.bfloat16:
            raise RuntimeError(words)
        return calls.NATIVE(q, *args, **kwargs)

    described.start([], has_flash=False, **device)
    for module in (faulty.sdpa, pack.module("runtime.routing.router")):
        monkeypatch.setattr(module, "NATIVE", native)
    inputs = [x.cpu().bfloat16() for x in (Q, K, V)]
    exact = calls.NATIVE(*(x.float() for x in inputs), None if mask is None else SHOWN.cpu()[None])
    for _ in range(3):
        out = F.scaled_dot_product_attention(*inputs, mask)
        assert out.dtype is torch.bfloat16 and by_hand.error(out, exact) < 5e-3
    assert say("fixup.dtype", dtype="bfloat16") in within(calls.rows()[0]["reasons"])
