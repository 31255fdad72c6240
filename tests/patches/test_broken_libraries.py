"""A library that has failed is not reached by a pack's own call, on any GPU, compiled or not."""

from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch
from attention_router.kernels.backends import xformers as adapter
from attention_router.messages.message import say
from attention_router.runtime.patches.library_calls import BrokenLibrary
from support import by_hand, calls, described, libraries

Q, K, V = torch.randn(3, 2, 24, 4, 64, generator=torch.Generator().manual_seed(0)).half()
CRASHED = described.Verdict(
    "broken", say("self_test.process", ending="it was aborted"), ended_its_process=True
)


@pytest.fixture(autouse=True)
def stand_ins():
    adapter._ops.cache_clear()
    torch.compiler.reset()
    with libraries.standing_in():
        yield
    adapter._ops.cache_clear()


def condemn(router):
    verdicts = router.self_tests
    for kernel in router.kernels.values():
        verdicts.store.put(verdicts.key(kernel, router.hardware.main_device()), asdict(CRASHED))


def assert_exact(out, q=Q, k=K, v=V, **options):
    exact = calls.NATIVE(*(x.transpose(1, 2).float() for x in (q, k, v)), **options)
    torch.testing.assert_close(out.float(), exact.transpose(1, 2), atol=4e-3, rtol=0)


def was_replaced():
    return any(x["id"].startswith("library-replaced") for x in calls.live_report()["findings"])


@pytest.fixture
def xformers():
    kernel = adapter.Xformers()
    router = described.start([kernel], arch=120)
    described.trust(router, [kernel])
    import xformers.ops

    return xformers.ops


def test_a_sound_xformers_runs_its_own_calls(xformers):
    assert_exact(xformers.memory_efficient_attention(Q, K, V))
    assert xformers.RAN == [Q.shape] and not was_replaced()


@pytest.mark.slow
def test_an_xformers_that_ends_its_process_is_found_out_before_its_first_call(monkeypatch):
    monkeypatch.setenv("XFORMERS_FAULT", "abort")
    monkeypatch.setenv("PYTHONPATH", str(libraries.SITE))
    kernel = libraries.AnyXformers()
    described.start([kernel], arch=120)
    import xformers.ops

    assert_exact(xformers.ops.memory_efficient_attention(Q, K, V))
    assert xformers.ops.RAN == [] and was_replaced()
    with pytest.raises(BrokenLibrary):
        xformers.ops.memory_efficient_attention_partial(Q, K, V)


@pytest.mark.parametrize("fault", ["self-test", "exception"])
def test_every_form_of_a_call_of_a_failed_xformers_is_exact(xformers, monkeypatch, fault):
    monkeypatch.setenv("XFORMERS_FAULT", "raise")
    if fault == "self-test":
        condemn(calls.router())
    attend, bias = xformers.memory_efficient_attention, torch.randn(2, 4, 24, 24).half()
    assert_exact(attend(Q, K, V, xformers.LowerTriangularMask()), is_causal=True)
    assert_exact(attend(Q, K, V, attn_bias=bias, scale=0.1), attn_mask=bias.float(), scale=0.1)
    other = SimpleNamespace(materialize=lambda shape, dtype, device: bias.expand(shape))
    assert_exact(attend(Q, K, V, other), attn_mask=bias.float())
    one_head = [x[:, :, :1] for x in (Q, K, V)]
    assert_exact(attend(*(x[:, :, 0] for x in one_head))[:, :, None], *one_head)
    assert_exact(attend(*(x.unflatten(2, (2, 2)) for x in (Q, K, V))).flatten(2, 3))
    cuts = SimpleNamespace(seqstart=torch.tensor([0, 24, 48], dtype=torch.int32), max_seqlen=24)
    blocks = type("BlockDiagonalMask", (), {"q_seqinfo": cuts, "k_seqinfo": cuts})()
    assert_exact(attend(*(x.flatten(0, 1)[None] for x in (Q, K, V)), blocks).view(Q.shape))
    assert was_replaced() and bool(xformers.RAN) == (fault == "exception")


def test_a_failed_xformers_stays_out_of_a_compiled_graph(xformers):
    condemn(calls.router())

    def model(*qkv):
        return xformers.memory_efficient_attention(*qkv)

    assert_exact(torch.compile(model, backend="eager", fullgraph=True)(Q, K, V))
    assert xformers.RAN == []


@pytest.mark.parametrize("is_compiled", [False, True])
def test_options_that_only_a_failed_library_knows_get_exact_attention(is_compiled):
    condemn(libraries.start())
    import flash_attn
    import sageattention

    def model(q, k, v):
        windowed = flash_attn.flash_attn_func(q, k, v, window_size=(3, 0))
        return windowed, *sageattention.sageattn(q, k, v, "NHD", return_lse=True)

    windowed, out, sums = (torch.compile(model, backend="eager") if is_compiled else model)(Q, K, V)
    assert_exact(windowed, attn_mask=torch.ones(24, 24, dtype=torch.bool).tril().triu(-3))
    assert_exact(out)
    scores = torch.einsum("bqhd,bkhd->bhqk", Q.float(), K.float()) / 8
    torch.testing.assert_close(sums, scores.logsumexp(3))
    assert sageattention.core.RAN == [] and was_replaced()
    with pytest.raises(BrokenLibrary):
        sageattention.core.per_thread_int8_triton(Q, K)


@pytest.mark.parametrize("kind", ["rocm", "xpu"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_on_other_vendors_a_library_runs_until_it_raises(kind, is_compiled):
    described.start(kind=kind)
    import sageattention

    def model(q, k, v):
        return sageattention.sageattn(q, k, v, "NHD", is_causal=True, sm_scale=0.1)

    attend = torch.compile(model, backend="eager", fullgraph=True) if is_compiled else model
    own = by_hand.batched(Q, K, V, causal=True, scale=0.1).half() * 1.01
    assert torch.equal(attend(Q, K, V), own)
    sageattention.core.FAULT.append(RuntimeError("HIP error: invalid device function"))
    assert_exact(attend(Q, K, V), is_causal=True, scale=0.1)
    assert calls.counts() == {"sage": 1, "sdpa": 1}
