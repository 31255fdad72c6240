"""Attention in linear memory, the retry in slices, and the peak of a sliced kernel."""

import weakref

import pytest
import torch
from attention_router.kernels import slicing
from attention_router.kernels.backends import kitchen, sage, sdpa, sdpa_pieces
from attention_router.kernels.call import Call, Context
from attention_router.messages.message import say
from attention_router.runtime.calls import errors
from attention_router.runtime.routing import plan
from support import by_hand, calls, described, faulty, libraries, said
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

MOST = 2000  # scores at once, in place of millions
S = 70


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def inputs(q=(2, 4, S, 16), k=None, v=None, dtype=torch.float32):
    k = k or q
    return randn(*q, dtype=dtype), randn(*k, dtype=dtype).flip(-2), randn(*v or k, dtype=dtype) * 2


FORMS = {
    "plain": (inputs(), {}),
    "causal": (inputs(), {"is_causal": True}),
    "causal, more keys": (inputs(k=(2, 4, 99, 16)), {"is_causal": True}),
    "causal, fewer keys": (inputs(k=(2, 4, 41, 16)), {"is_causal": True}),
    "bias": (inputs(), {"attn_mask": randn(S, S), "scale": 0.1}),
    "padding": (inputs(), {"attn_mask": randn(2, 1, 1, S) > -1}),
    "bias by head": (inputs(), {"attn_mask": randn(4, S, S)}),
    "grouped": (inputs(k=(2, 2, S, 16)), {"enable_gqa": True}),
    "grouped, causal": (inputs(k=(2, 2, S, 16)), {"enable_gqa": True, "is_causal": True}),
    "narrow values": (inputs(v=(2, 4, S, 5)), {}),
    "short items": (inputs((40, 2, 9, 16)), {}),
    "2-D": (inputs((S, 16)), {}),
    "3-D": (inputs((3, S, 16)), {"attn_mask": randn(3, 1, S)}),
    "5-D": (inputs((2, 3, 2, S, 16)), {"attn_mask": randn(3, 1, S, S)}),
    "5-D, one mask": (inputs((2, 3, 2, S, 16)), {"attn_mask": randn(S, S)}),
    "shared keys": (inputs(k=(1, 1, S, 16)), {}),
}


@pytest.fixture
def card(monkeypatch):
    """torch's own operator, which records its calls and has room for only so many scores."""

    class Card:
        room = float("inf")
        ran, failed = [], 0  # whether on the math kernel, the scores, and the dtype

    def native(q, k, v, mask=None, dropout_p=0.0, is_causal=False, **more):
        call, scores = Call(q, k, v, mask, dropout_p, is_causal, **more), q[..., 0].numel()
        if (scores := scores * k.shape[-2]) > Card.room:
            Card.failed += 1
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        Card.ran.append((sdpa_pieces.lands_on_math(call), scores, q.dtype))
        return calls.NATIVE(q, k, v, mask, dropout_p, is_causal, **more)

    monkeypatch.setattr(sdpa, "NATIVE", native)
    for module in (sdpa, sdpa_pieces):
        monkeypatch.setattr(module, "MOST_SCORES", MOST)
    return Card


def finding(prefix):
    (found,) = [x for x in calls.router().ledger.current.findings.listed() if prefix in x.id]
    return said.by(found)


@pytest.mark.parametrize("kind", ["nvidia", "rocm", "xpu"])
@pytest.mark.parametrize("form", FORMS)
def test_with_no_fused_kernel_a_call_runs_in_pieces(card, kind, form):
    described.start([], kind=kind)
    qkv, options = FORMS[form]
    with sdpa_kernel(SDPBackend.MATH):
        out, whole = (
            f(*qkv, **options) for f in (functional.scaled_dot_product_attention, calls.NATIVE)
        )
    torch.testing.assert_close(out, whole)
    assert out.is_contiguous() and max(scores for _, scores, _ in card.ran) <= MOST
    assert "memory.in_pieces" in finding("no-fused-kernel")


def test_a_call_that_has_a_fused_kernel_stays_whole(card):
    described.start([])
    card.ran.clear()  # each hook makes a tiny call as it is installed
    functional.scaled_dot_product_attention(*inputs())
    assert card.ran == [(False, 8 * S * S, torch.float32)] and not calls.live_report()["findings"]


@pytest.mark.parametrize(
    "qkv", [inputs((2, 3, 2, S, 16)), [x.mT.contiguous().mT for x in inputs()]]
)
def test_a_form_that_no_fused_kernel_takes_is_changed_into_one(card, qkv):
    described.start([])
    torch.testing.assert_close(functional.scaled_dot_product_attention(*qkv), calls.NATIVE(*qkv))
    assert not any(is_math for is_math, *_ in card.ran)
    assert "memory.reshaped" in finding("no-fused-kernel")


@pytest.mark.parametrize("keys", [S, 2 * S])
def test_flash_attn_in_bfloat16_on_an_rtx_20_runs_in_fp32(card, keys):
    q, k, v = inputs((1, S, 4, 20), (1, keys, 4, 20), dtype=torch.bfloat16)
    with libraries.standing_in(), torch.autocast("cpu"):
        libraries.start(arch=75)
        import flash_attn

        card.ran.clear()  # each hook makes a tiny call as it is installed
        out = flash_attn.flash_attn_func(q, k, v, causal=True)
    sees = torch.ones(S, keys, dtype=torch.bool).tril(keys - S)
    exact = calls.NATIVE(*(x.transpose(1, 2).float() for x in (q, k, v)), sees).transpose(1, 2)
    torch.testing.assert_close(out, exact.bfloat16())
    assert {(is_math, dtype) for is_math, _, dtype in card.ran} == {(False, torch.float32)}
    assert finding("no-fused-kernel")["memory.in_dtype"] == {"dtype": "float32"}


@pytest.mark.parametrize(
    ("qkv", "options"),
    [
        (inputs(k=(2, 4, S, 14)), {}),
        (inputs(k=(2, 3, S, 16)), {}),
        (inputs(k=(2, 3, S, 16)), {"enable_gqa": True}),
        ((*inputs()[:2], randn(2, 4, S, 16).half()), {}),
        (inputs(), {"attn_mask": torch.ones(S, S, dtype=torch.int64)}),
        (inputs(), {"attn_mask": randn(S - 1, S)}),
    ],
)
def test_a_mistake_still_gets_torchs_error(card, qkv, options):
    described.start([], kind="rocm")
    with pytest.raises(RuntimeError) as stock:
        calls.NATIVE(*qkv, **options)
    with pytest.raises(RuntimeError) as ours:
        functional.scaled_dot_product_attention(*qkv, **options)
    assert str(ours.value) == str(stock.value)


@pytest.mark.parametrize("form", FORMS)
def test_out_of_memory_a_call_is_run_again_in_slices(card, form):
    described.start([])
    (qkv, options), card.room = FORMS[form], 500
    out = functional.scaled_dot_product_attention(*qkv, **options)
    torch.testing.assert_close(out, calls.NATIVE(*qkv, **options))
    assert say("route.in_slices") in calls.rows()[0]["reasons"] and "memory.in_slices" in finding(
        "in-slices"
    )


def test_variable_lengths_are_run_again_in_slices(card, public):
    described.start([])
    (q, k, v), offsets, card.room = inputs((S, 4, 16)), torch.tensor([0, 20, S]), 500
    out = public.attention_varlen(q, k, v, offsets, offsets, 50, 50)
    torch.testing.assert_close(out, by_hand.varlen(q, k, v, offsets, offsets).float())


def test_later_calls_go_straight_to_slices_and_whole_ones_come_back(card, enlist, pass_time):
    enlist(faulty.Raises(torch.cuda.OutOfMemoryError()))
    call, card.room = calls.make(), 500
    assert calls.error(calls.run(call), call) < 0.01
    failed, card.room = card.failed, float("inf")
    calls.run(call)
    assert card.failed == failed and card.ran[-1][1] <= 500
    pass_time(plan.SECONDS_IN_SLICES)
    calls.run(call)
    assert card.ran[-1][1] == 2 * 64 * 64 and calls.demotions() == []


@pytest.mark.parametrize("is_recording", [False, True])
def test_where_slices_cannot_help_the_error_stands_and_names_its_call(card, is_recording):
    described.start([]).host.is_recording, card.room = lambda: is_recording, 0
    with pytest.raises(torch.cuda.OutOfMemoryError) as raised:
        calls.run(calls.make())
    signature, was_sliced = errors.oom_info_of(raised.value)
    assert (signature.q_len, was_sliced) == (64, not is_recording)


class LiveBytes(TorchDispatchMode):
    now = peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        if "empty" in function.__name__:
            self.add(out.nbytes)
            weakref.finalize(out.untyped_storage(), self.add, -out.nbytes)
        return out

    def add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


@pytest.mark.parametrize(("library", "scratch"), [(sage, 3.5), (kitchen, 1.5)])
@pytest.mark.parametrize("shape", [(1, 40, 32760), (2, 40, 32760), (1, 40, 75600), (1, 56, 40000)])
@pytest.mark.parametrize("layout", [None, "tokens first"])
def test_in_slices_the_peak_on_video_is_within_a_tenth_of_sdpas(library, scratch, shape, layout):
    """`scratch` is what that library was measured to need, in Qs, beside its output."""
    q, heads = torch.empty(*shape, 128, dtype=torch.float16, device="meta"), []

    def attend(part):
        heads.append(part.q.shape[:2].numel())
        return (part.q.new_empty(int(part.q.numel() * scratch)), torch.empty_like(part.q))[1]

    call = Call(q, q, q).replace(context=Context(layout=layout))
    with LiveBytes() as live:
        out = slicing.in_head_slices(attend, library.SLICING, call)
        sdpa.laid_out(out, q, layout or "like the query")
    assert 3 + live.peak / q.nbytes <= 4.4 and sum(heads) == shape[0] * shape[1]


@pytest.mark.parametrize("most_scores", [1, 50, 200, 400, 700, 1300, 10**6])
def test_pieces_cover_each_row_once_and_stay_within_their_scores(most_scores):
    q, k = torch.arange(3 * 6 * 10.0).view(3, 6, 10, 1), torch.zeros(3, 3, 10, 1)
    sizes = []

    def attend(part):
        sizes.append(part.q.numel() * part.k.shape[2])
        return part.q

    assert torch.equal(slicing.in_pieces(attend, most_scores, "heads first", Call(q, k, k)), q)
    assert sum(sizes) == q.numel() * 10 and max(sizes) <= max(most_scores, 2 * 10)
