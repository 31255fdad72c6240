"""What torch's fused kernels are handed, and the layout that comes back, on described GPUs."""

import pytest
import torch
from attention_router.kernels.backends import sdpa
from attention_router.runtime.routing import router as router_module
from support import callers, calls, described, faulty, views
from support.calls import NATIVE
from torch.nn.attention import SDPBackend, sdpa_kernel

FLASH, CUDNN = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION
EFFICIENT, MATH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH


@pytest.fixture
def handed(monkeypatch):
    """The arguments of each native call, and whether cuDNN was on."""
    seen = []

    def spy(q, k, v, mask=None, *args, **kwargs):
        seen.append((q, k, v, mask, torch.backends.cuda.cudnn_sdp_enabled()))
        return NATIVE(q, k, v, mask, *args, **kwargs)

    def start(*args, start=described.start, **kwargs):
        router = start(*args, **kwargs)
        seen.clear()  # of the call that tries the hook out
        return router

    monkeypatch.setattr(sdpa, "NATIVE", spy)
    monkeypatch.setattr(described, "start", start)
    return seen


@pytest.mark.parametrize("has_flash", [True, False])
def test_no_fused_kernel_is_handed_a_misaligned_view(handed, has_flash):
    described.start([], has_flash=has_flash)
    copied = 0
    for seed in range(300):
        call = views.random_call(seed, "cpu")
        assert calls.error(calls.run(call), call) < 0.01
        *inputs, mask, _ = handed.pop()
        if all(tensor.stride(3) == 1 for tensor in inputs):  # or else the math kernel runs
            for tensor in inputs:
                steps = [stride * tensor.element_size() for stride in tensor.stride()[:3]]
                assert not any(value % 16 for value in (tensor.data_ptr(), *steps)), seed
            assert mask is None or (not mask.data_ptr() % 16 and mask.shape[-1] == call.k.shape[2])
        copied += inputs[2] is not call.v
    assert 30 < copied < 270


def test_aligned_inputs_are_passed_as_they_are_and_an_fp32_mask_is_cast(handed):
    described.start([])
    call = calls.make(mask="causal_additive")
    calls.run(call)
    calls.run(calls.with_bias(call, call.mask.tensor.float()))
    assert all(a is b for a, b in zip(handed[0], call.tensors, strict=False))
    assert handed[1][3].dtype == torch.float16


def test_a_batch_past_cudas_grid_is_run_in_parts(handed, monkeypatch):
    monkeypatch.setattr(sdpa, "BATCH_LIMIT", 2)
    described.start([])
    call = calls.make(8, batch=5, mask="key_padding")
    assert calls.error(calls.run(call), call) < 1e-3
    assert [len(arguments[0]) for arguments in handed] == [2, 2, 1]


@pytest.mark.parametrize("mask", [None, "key_padding", "causal_additive", "causal"])
def test_gqa_without_flash_never_reaches_torch_as_gqa(handed, mask):
    """There only the quadratic math kernel would take it. Nor is cuDNN on."""
    described.start([], has_flash=False)
    call = calls.make(heads=16, kv_heads=4, mask=mask)
    with sdpa_kernel([FLASH, CUDNN, EFFICIENT, MATH]):
        assert calls.error(calls.run(call), call) < 1e-3
    ((q, k, _, _, cudnn),) = handed
    assert q.shape[1] == k.shape[1] and not cudnn


def test_a_list_of_cudnn_and_math_is_not_left_with_the_quadratic_kernel(handed):
    described.start([])
    with sdpa_kernel([CUDNN, MATH]):
        calls.run(calls.make())
    assert handed[0][-1] is True


HEADS_FIRST, TOKENS_FIRST = (4 * 8 * 64, 8 * 64, 64, 1), (4 * 8 * 64, 64, 4 * 64, 1)


@pytest.mark.parametrize(
    ("gpu", "order", "sizes", "expected"),
    [
        ({}, None, {}, HEADS_FIRST),
        ({"has_flash": False}, None, {}, TOKENS_FIRST),
        ({}, None, {"mask": "key_padding"}, TOKENS_FIRST),
        ({"prefers_cudnn": True}, None, {"mask": "key_padding"}, HEADS_FIRST),
        ({"has_flash": False}, ("flash", "cudnn", "efficient", "math"), {}, HEADS_FIRST),
        ({"has_flash": False, "arch": 75}, ("cudnn", "efficient", "math"), {}, TOKENS_FIRST),
    ],
)
def test_a_result_has_the_layout_that_stock_would_have_given(enlist, gpu, order, sizes, expected):
    kernel = enlist(faulty.Timed(support=faulty.contract.Support(masks=True)), gpu=gpu)
    kernel.spoil = lambda out, *_: torch.nn.functional.pad(out, (0, 32))[..., :64]
    calls.configure(backend="sage")
    calls.router().host.sdpa_order, call = order, calls.make(8, heads=4, **sizes)
    calls.router().host.had_cudnn = True
    call = call.replace(q=call.q.contiguous())
    assert calls.router().run(call, callers.SAMPLER).stride() == expected
    assert not calls.router().run(call, callers.Caller(any_layout=True)).is_contiguous()


def test_taking_cudnn_away_does_not_change_a_results_layout(monkeypatch):
    def memory_efficient(*args, **kwargs):
        return NATIVE(*args, **kwargs).transpose(1, 2).contiguous().transpose(1, 2)

    monkeypatch.setattr(sdpa, "NATIVE", memory_efficient)
    described.start([], prefers_cudnn=True).host.had_cudnn = True
    call = calls.make(8, heads=4, mask="key_padding")
    assert calls.run(call.replace(q=call.q.contiguous())).stride() == HEADS_FIRST


@pytest.mark.parametrize("name", ["q", "k", "v", "mask"])
@pytest.mark.parametrize("flaw", ["start", "step"])
def test_a_misaligned_view_does_not_follow_aligned_ones_down_their_shortcut(
    handed, monkeypatch, name, flaw
):
    monkeypatch.setattr(router_module, "NATIVE", sdpa.NATIVE)
    described.start([])
    call = calls.make(mask="causal_additive")
    for _ in range(3):
        calls.run(call)
    usual = call.mask.tensor if name == "mask" else getattr(call, name)
    steps = [step + (flaw == "step" and step > 1) for step in usual.stride()]
    view = usual.new_zeros(usual.numel() * 2).as_strided(usual.shape, steps, int(flaw == "start"))
    for _ in range(3):
        calls.run(calls.with_bias(call, view) if name == "mask" else call.replace(**{name: view}))
    # torch mends the steps of a mask itself.
    was_copied = all(tensor is not view for arguments in handed for tensor in arguments)
    assert len(handed) == 6 and was_copied != (name == "mask" and flaw == "step")


def test_a_shortcut_does_not_reach_cudnn_when_a_list_turns_it_back_on(handed, monkeypatch):
    monkeypatch.setattr(router_module, "NATIVE", sdpa.NATIVE)
    described.start([])
    for _ in range(3):
        calls.run(calls.make())
    with sdpa_kernel([FLASH, CUDNN, EFFICIENT, MATH]):
        calls.run(calls.make())
    assert [arguments[-1] for arguments in handed] == [False] * 4
