"""The shortcut on one token's calls, whose keys grow, on a described GPU."""

import pytest
import torch
from attention_router.kernels.stock import HAS_GQA
from attention_router.runtime.calls.choice import Choice
from attention_router.runtime.routing import router as router_module
from support import callers, calls, described, faulty
from support.reasons import SELECTOR

ORIGIN = callers.TEXT_ENCODER._replace(any_layout=True)
USUAL = calls.make(1, 9, batch=2)


class TookTheLongWay(Exception):
    pass


def decode(call, origin=ORIGIN):
    options = call.mask.tensor, call.dropout_p, call.mask.causal, call.scale, call.gqa
    return calls.router().attend(origin, None, *call.qkv, *options)


def takes_it(call, origin=ORIGIN):
    def plan_for(*_):
        raise TookTheLongWay

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls.router(), "plan_for", plan_for)
        try:
            return torch.equal(decode(call, origin), calls.exact(call))
        except TookTheLongWay:
            return False


@pytest.fixture
def router():
    started = described.start([])
    decode(USUAL)
    assert takes_it(calls.make(1, 10, batch=2))
    return started


@pytest.mark.parametrize(
    ("kv_heads", "mask"), [(4, None), (4, "key_padding"), *[(2, None)] * HAS_GQA]
)
def test_each_token_gets_torchs_own_result_and_is_counted(kv_heads, mask):
    router = described.start([])
    for keys in range(200, 300):
        call = calls.make(1, keys, batch=2, heads=4, kv_heads=kv_heads, mask=mask)
        assert torch.equal(decode(call), calls.exact(call))
    (row,) = calls.rows()
    assert (row["count"], row["ranges"]) == (100, {"kv_len": [200, 299]})
    assert len(router.shortcuts) == 2


@pytest.mark.parametrize("name", "qkv")
@pytest.mark.parametrize(("start", "step", "gap"), [(1, 0, 1), (0, 1, 1), (0, 0, 2)])
def test_a_misaligned_view_does_not_take_it(router, name, start, step, gap):
    usual = getattr(USUAL, name)
    steps = [(1 + gap // 2) * stride + step for stride in usual.stride()[:3]] + [gap]
    view = usual.new_zeros(usual.numel() * 3).as_strided(usual.shape, steps, start)
    assert not takes_it(USUAL.replace(**{name: view}))


@pytest.mark.parametrize("mask", [torch.zeros(2, 1, 1, 10)[..., 1:], torch.zeros(2, 1, 1, 1)])
def test_a_mask_that_torch_could_not_read_does_not_take_it(router, mask):
    call = calls.make(1, 9, batch=2, dtype="float32", mask="key_padding")
    decode(call)
    assert takes_it(call) and not takes_it(calls.with_bias(call, mask))


@pytest.mark.parametrize(
    "call",
    [
        calls.make(2, 9, batch=2),
        calls.make(1, 1, batch=2),
        calls.make(1, 9, batch=2, dtype="bfloat16"),
        calls.make(1, 9, batch=2, mask="causal"),
        USUAL.replace(scale=1.0),
        USUAL.replace(q=USUAL.q[0]),
        USUAL.replace(v=USUAL.v.float()),
        USUAL.replace(v=USUAL.v.as_subclass(type("Tagged", (torch.Tensor,), {}))),
        *(
            USUAL.replace(k=USUAL.k[cut], v=USUAL.v[cut])
            for cut in (slice(1), (slice(2), slice(1)))
        ),
    ],
)
def test_no_other_call_takes_it_or_is_counted(router, call):
    assert not takes_it(call) and calls.counts() == {"sdpa": 2}


def test_it_is_closed_to_another_origin_under_cudnn_and_in_the_next_prompt(router, monkeypatch):
    assert not takes_it(USUAL, callers.SAMPLER)
    with monkeypatch.context() as patch:
        patch.setattr(router_module, "is_cudnn_on", lambda: True)
        assert not takes_it(USUAL)
    calls.next_prompt()
    assert not takes_it(USUAL)


def test_a_call_that_the_router_would_reshape_or_give_a_kernel_never_gets_one(public):
    kernel = faulty.Timed("triton", bits=16)
    router = described.start([kernel], has_flash=False)
    described.trust(router, [kernel])
    decode(calls.make(1, 9, heads=4, kv_heads=2))
    router.running.choice = Choice("triton", SELECTOR)
    decode(USUAL)
    assert not router.shortcuts
