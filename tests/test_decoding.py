"""The shortcut for one token's call in ComfyUI's language models, on a described GPU."""

import pytest
import torch
from attention_router.kernels.stock import HAS_GQA
from attention_router.runtime.calls.scope import (
    INSIDE_NODE,
    OVERRIDDEN,
    Choice,
    Origin,
    Overridden,
    Scope,
)
from attention_router.runtime.hooks.comfy import decoding
from attention_router.runtime.routing import router as router_module
from support import calls, described, faulty

ORIGIN = Origin(hosted=True, host_exact=True, text_encoder=True, any_layout=True)
USUAL = calls.make(1, 9, batch=2)


def decode(call, origin=ORIGIN, **more):
    kwargs = {"mask": None, "skip_reshape": True, **({"enable_gqa": True} if call.gqa else {})}
    return decoding.decode(calls.router(), origin, (*call.qkv, call.q.shape[1]), kwargs | more)


@pytest.fixture
def router():
    started = described.start([])
    assert decode(USUAL) is not None
    return started


@pytest.mark.parametrize("kv_heads", [4, 2][: 1 + HAS_GQA])
def test_each_token_gets_torchs_own_result_and_is_counted(kv_heads):
    router = described.start([])
    for keys in range(200, 300):
        call = calls.make(1, keys, batch=2, heads=4, kv_heads=kv_heads)
        assert torch.equal(decode(call), calls.exact(call).transpose(1, 2).flatten(2))
    (row,) = calls.rows()
    assert (row["count"], row["ranges"]) == (100, {"kv_len": [200, 299]})
    assert len(router.decoding_shortcuts) == 2


@pytest.mark.parametrize("name", "qkv")
@pytest.mark.parametrize(("start", "step", "gap"), [(1, 0, 1), (0, 1, 1), (0, 0, 2)])
def test_a_misaligned_view_does_not_take_it(router, name, start, step, gap):
    usual = getattr(USUAL, name)
    steps = [2 * stride + step for stride in usual.stride()[:3]] + [gap]
    view = usual.new_zeros(usual.numel() * 3).as_strided(usual.shape, steps, start)
    assert decode(USUAL.replace(**{name: view})) is None


@pytest.mark.parametrize(
    "more",
    [{"mask": torch.zeros(1, 9)}, {"scale": 1.0}, {"skip_reshape": False}, {"unknown": 1}],
    ids=lambda more: next(iter(more)),
)
def test_no_other_keyword_takes_it(router, more):
    assert decode(USUAL, **more) is None


def test_a_mask_given_by_position_does_not_take_it(router):
    args = *USUAL.qkv, 2, torch.zeros(1, 9)
    assert decoding.decode(router, ORIGIN, args, {"skip_reshape": True}) is None


@pytest.mark.parametrize(
    "call",
    [
        calls.make(2, 9, batch=2),
        calls.make(1, 1, batch=2),
        USUAL.replace(q=USUAL.q[0]),
        USUAL.replace(v=USUAL.v.float()),
        USUAL.replace(v=USUAL.v.as_subclass(type("Tagged", (torch.Tensor,), {}))),
    ],
    ids=["two tokens", "one key", "three dimensions", "refused by torch", "a subclass"],
)
def test_no_other_call_takes_it_or_is_counted(router, call):
    assert decode(call) is None and calls.counts() == {"sdpa": 1}


def test_a_prompts_many_tokens_never_get_one(router):
    for _ in range(3):
        assert decode(calls.make(2, 9, batch=2)) is None
    assert len(router.decoding_shortcuts) == 1


def test_it_is_closed_under_autocast_an_override_or_cudnn(router, monkeypatch):
    with torch.autocast("cpu", torch.bfloat16):
        assert decode(USUAL) is None
    token = OVERRIDDEN.set(Overridden("a node", None))
    try:
        assert decode(USUAL) is None
    finally:
        OVERRIDDEN.reset(token)
    monkeypatch.setattr(decoding, "is_cudnn_on", lambda: True)
    assert decode(USUAL) is None


def test_a_call_that_the_router_would_reshape_or_give_a_kernel_does_not_take_it(public):
    kernel = faulty.Timed("triton", bits=16)
    described.trust(described.start([kernel], has_flash=False), [kernel])
    assert decode(calls.make(1, 9, heads=4, kv_heads=2)) is None
    assert decode(USUAL) is not None
    with public.use("triton"):
        assert decode(USUAL) is None
    calls.router().running.choice = Choice("triton", "a selector")
    assert decode(USUAL) is None


def test_each_kind_of_call_has_its_own_and_they_are_bounded(router, monkeypatch):
    others = [
        calls.make(1, 9, batch=2, dtype="bfloat16"),
        calls.make(1, 9, batch=2, heads=4),
        *(USUAL.replace(k=USUAL.k[cut], v=USUAL.v[cut]) for cut in (slice(1), (..., slice(8)))),
        USUAL.replace(k=USUAL.k[:, :1], v=USUAL.v[:, :1]),
        *[USUAL.replace(gqa=True)] * HAS_GQA,
    ]
    for call in others:
        decode(call)
    decode(USUAL, Origin(hosted=True))
    decode(USUAL.replace(**{name: getattr(USUAL, name).to("meta") for name in "qkv"}))
    token = INSIDE_NODE.set(Scope("7"))
    try:
        decode(USUAL)
    finally:
        INSIDE_NODE.reset(token)
    assert len(router.decoding_shortcuts) == len(others) + 4
    monkeypatch.setattr(router_module, "MOST_PLANS", len(router.decoding_shortcuts))
    assert decode(calls.make(1, 999)) is None
    calls.next_prompt()
    assert not router.decoding_shortcuts
