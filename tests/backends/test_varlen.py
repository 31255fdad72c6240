"""attention_varlen: on the GPU where there is one, else on a described one and the interpreter."""

import random
from contextlib import nullcontext

import pytest
import torch
from support import by_hand, calls, described, faulty, interpreter, pack, skips
from support.by_hand import error
from support.reasons import codes, say

public = pack.load()
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Triton = pack.module("kernels.backends.own").Triton
triton_kernels, inputs = (
    pack.module("kernels.triton_kernels"),
    pack.module("runtime.calls.describe"),
)
VARLEN = pack.module("runtime.calls.caller").VARLEN
on_gpu = pytest.mark.skipif(DEVICE == "cpu", reason=skips.NO_GPU)
# Empty segments on either side, more queries than keys, and tokens after the last segment.
RAGGED = (70, 0, 9, 140, 5), (90, 4, 0, 70, 5)


def offsets(*lengths, **options):
    return by_hand.offsets(*lengths, device=DEVICE, **options)


def tensors(q_tokens, k_tokens, head_dim=32, dtype=torch.float16):
    q = by_hand.randn(q_tokens, 4, head_dim, dtype=dtype, device=DEVICE)
    return q, *by_hand.randn(2, k_tokens, 2, head_dim, dtype=dtype, seed=1, device=DEVICE)


@pytest.fixture(params=["triton", "sdpa", "sdpa as on Windows"])
def backend(request, monkeypatch):
    if DEVICE == "cpu":
        interpreter.prepare(monkeypatch)
        if request.param == "sdpa as on Windows":
            pytest.skip(skips.NO_GPU)
        described.start([Triton()])
    elif "Windows" in request.param:
        described.start_without_flash()
    described.trust(calls.router(), [calls.router().kernels["triton"]])
    with public.use(request.param.split()[0], "error"):
        yield request.param.split()[0]


@pytest.mark.parametrize("mask", ["none", "causal", "causal from the end"])
def test_ragged_grouped_segments(backend, mask):
    q, k, v = tensors(230, 175)
    cuts = offsets(*RAGGED[0]), offsets(*RAGGED[1], dtype=torch.int64)
    options = {"causal": mask != "none", "scale": 0.2, "from_end": "end" in mask}
    call = inputs.varlen_call((q, k, v), (*cuts, 140, 90), **options)
    for _ in range(2):  # on a GPU, only the first call's offsets are surely known in time
        out = calls.router().run_varlen(call.replace(mask=fresh(call.mask)), VARLEN)
        assert error(out, by_hand.varlen(q, k, v, *cuts, **options)) < 1e-3
        assert out.is_contiguous() and not out[224:].any() and not out[70:79].any()
        keep_busy()
    assert calls.counts() == {backend: 2} and not calls.demotions()


def fresh(segments):
    return type(segments)(segments.q, segments.k, segments.causal, segments.from_end)


def keep_busy():
    if DEVICE == "cuda":
        torch.cuda._sleep(300_000_000)


@pytest.mark.parametrize(("head_dim", "dtype"), [(3, torch.float32), (72, torch.float16)])
def test_views_of_fused_qkv_with_shared_offsets_on_the_host(backend, head_dim, dtype):
    q, k, v = by_hand.randn(151, 3, 2, head_dim, dtype=dtype, device=DEVICE)[1:].unbind(1)
    cuts = by_hand.offsets(0, 100, 50)[1:]
    out = public.attention_varlen(q, k, v, cuts, cuts, 100, torch.tensor(128), is_causal=True)
    assert error(out, by_hand.varlen(q, k, v, cuts, cuts, causal=True)) < 1e-3
    assert calls.counts() == {backend: 1}


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({3: [0, 30, 20, 50]}, "cu_seqlens_q falls from 30 to 20 at index 2"),
        ({4: [0, 10, 20, 51]}, "cu_seqlens_k reaches 51 at index 3, but k has only 50 tokens"),
        ({3: [1, 10, 20, 50]}, "cu_seqlens_q starts at 1"),
        ({5: 29}, "segment of 30 tokens at index 3, but max_seqlen_q is 29"),
        ({6: -1}, "max_seqlen_k is -1"),
        ({6: 2.5}, "max_seqlen_k is 2.5, but must be an integer"),
        ({4: [0, 50]}, "cu_seqlens_q has 4 offsets, but cu_seqlens_k has 2"),
        ({3: [0.0, 10, 20, 50]}, "must be int32 or int64"),
        ({3: (0, 10, 20, 50)}, "cu_seqlens_q is a tuple"),
        ({0: (50, 3, 32)}, "3 heads, which is no multiple of k's 2"),
        ({0: (1, 50, 4, 32)}, r"must be \(tokens, heads, head_dim\)"),
    ],
    ids=str,
)
def test_bad_input_gets_a_clear_error(change, text):
    arguments = [*tensors(50, 50), offsets(10, 10, 30), offsets(10, 10, 30), 30, 30]
    ((place, value),) = change.items()
    if place == 0:
        value = arguments[0].new_zeros(value)
    arguments[place] = torch.tensor(value, device=DEVICE) if isinstance(value, list) else value
    with pytest.raises((ValueError, TypeError), match=text):
        public.attention_varlen(*arguments)


def test_no_tokens_or_no_keys_give_zeros():
    q, k, v = tensors(5, 0)
    assert not public.attention_varlen(q, k, v, offsets(5), offsets(0), 5, 0).any()
    assert public.attention_varlen(k, k, v, offsets(), offsets(), 0, 0).shape == k.shape


def test_gradients_flow():
    q, k, v = (x.requires_grad_() for x in tensors(20, 20, dtype=torch.float32))
    cuts = offsets(5, 15)
    outputs = (
        public.attention_varlen(q, k, v, cuts, cuts, 15, 15),
        by_hand.varlen(q, k, v, cuts, cuts),
    )
    ours, theirs = (torch.autograd.grad(out.square().sum(), k)[0] for out in outputs)
    assert error(ours, theirs) < 1e-4


def test_the_kernel_stays_inside_its_tensors_whatever_the_offsets_hold():
    q, k, v = tensors(60, 60)
    wild = torch.tensor([0, 20, -(2**31), 2**31 - 1, 7], dtype=torch.int32, device=DEVICE)
    out = triton_kernels.attend(inputs.varlen_call((q, k, v), (wild, wild, 60, 60), False, None))
    assert out.shape == (1, 4, 60, 32) and out.isfinite().all()


def test_the_device_and_the_host_agree_on_which_offsets_are_bad():
    segments, chance, found = pack.module("kernels.segments"), random.Random(0), set()
    for _ in range(2000):
        values = [0, *sorted(chance.choices(range(12), k=chance.randrange(4)))]
        if chance.random() < 0.5:
            wild = chance.choice([-(2**31), -1, 1, 5, 11, 2**31 - 1])
            values[chance.randrange(len(values))] = wild
        given = torch.tensor(values, dtype=chance.choice([torch.int32, torch.int64]), device=DEVICE)
        cuts = segments.Cuts("q", given, 10, chance.choice([0, 4, 10, 2**40]))
        found.add(is_bad := bool(cuts.are_bad()))
        with pytest.raises(segments.BadOffsets) if is_bad else nullcontext():
            cuts.checked(values)
    assert found == {True, False}


@pytest.fixture
def busy_gpu(monkeypatch):
    """The offsets do not reach the host in time."""
    audit = pack.module("kernels.segments").OffsetCheck
    monkeypatch.setattr(audit, "admit", lambda *_: None)


BAD_OFFSETS = [
    [0, 40, 20, 60],
    [0, 20, 40, 61],
    [5, 20, 40, 60],
    [0, 5, 10, 60],
    [0, 20, 2**32 + 40, 60],
]


@pytest.mark.parametrize("name", ["triton", "int8"])
def test_unread_bad_offsets_give_nan_and_no_kernel_is_blamed(name, busy_gpu, monkeypatch):
    if DEVICE == "cpu":
        interpreter.prepare(monkeypatch)
        described.start([Triton(), pack.module("kernels.backends.own").Int8()])
    described.trust(calls.router(), [calls.router().kernels[name]], repairable=name == "int8")
    monkeypatch.setattr(pack.module("runtime.guards.health"), "EXACT_CALLS_CHECKED", ())
    (q, k, v), good = tensors(60, 60, 64), offsets(20, 20, 20)
    with public.use(name, "error"):
        for place, values in enumerate(BAD_OFFSETS):
            bad = torch.tensor(values, device=DEVICE)
            cuts = [(bad, bad), (good, bad), (bad, good)][place % 3]
            assert public.attention_varlen(q, k, v, *cuts, 40, 40).isnan().all()
        out = public.attention_varlen(q, k, v, good, good, 40, 40)
    assert error(out, by_hand.varlen(q, k, v, good, good)) < 0.03
    assert calls.live_report()["repairs"] == [] and calls.notes() == []
    ((backend, count),) = calls.counts().items()  # a GPU runs one of int8's variants
    assert backend.startswith(name) and count == len(BAD_OFFSETS) + 1 and not calls.demotions()


def test_unread_bad_offsets_give_nan_where_nothing_is_to_compute(busy_gpu):
    cuts = offsets(5)
    assert public.attention_varlen(*tensors(5, 5), cuts, cuts, 0, 0).isnan().all()


def test_a_kernel_that_fails_on_unread_bad_offsets_is_not_blamed(enlist, busy_gpu, monkeypatch):
    kernel = enlist(Segmented())
    kernel.prepare = lambda _: faulty.Raises().run
    monkeypatch.setattr(faulty.sdpa, "prepare", lambda *_: lambda call: call.q)  # no wait
    bad = torch.tensor(BAD_OFFSETS[0])
    with pytest.raises(ValueError, match="falls from 40 to 20"):
        public.attention_varlen(*(x.cpu() for x in tensors(60, 60, 64)), bad, bad, 40, 40)
    assert not calls.demotions() and calls.notes() == []


class Segmented(faulty.Timed):
    support = faulty.contract.Support(causal=True, gqa=True, varlen_up_to=128)

    def prepare(self, signature):
        exact = faulty.sdpa.prepare(signature)

        def run(call):
            self.calls += 1
            return self.spoil(exact(call), *call.qkv)

        return run


class IgnoresSegments(Segmented):
    def prepare(self, signature):
        return faulty.sdpa.as_given


def test_a_kernel_that_mixes_segments_is_caught_saved_and_replayed(enlist, home):
    enlist(IgnoresSegments())
    calls.configure(capture_failures=True)
    (q, k, v), cuts = (x.cpu() for x in tensors(90, 90, 64)), by_hand.offsets(30, 60)
    out = public.attention_varlen(q, k, v, cuts, cuts, 60, 60)
    assert error(out, by_hand.varlen(q, k, v, cuts, cuts)) < 1e-3 and calls.demotions()
    (path,) = (home / "captures").iterdir()
    call, _ = pack.module("runtime.guards.capture").load(path, torch.device("cpu"))
    results = pack.module("runtime.tools").on_every_backend(calls.router(), call)
    assert [result[:5] for *_, result in results] == ["right", "WRONG"]


def test_a_build_that_fails_only_on_segments_keeps_its_other_calls(monkeypatch):
    self_test = pack.module("runtime.guards.self_test")
    monkeypatch.setattr(self_test, "_signature_of", described.DescribedGpu().signature_of)
    monkeypatch.setattr(self_test, "_repairable", lambda call: False)
    detail, traits = self_test.examine(IgnoresSegments(), torch.device("cpu"))
    assert not traits.varlen and "self_test.no_varlen" in codes(detail)
    assert self_test.examine(Segmented(), torch.device("cpu"))[1].varlen


@pytest.mark.parametrize(("seconds", "backend"), [(0.2, "triton"), (2.0, "sdpa")])
def test_auto_takes_the_quicker_exact_kernel_for_short_windows(
    enlist, monkeypatch, seconds, backend
):
    enlist(Segmented("sage", 0.1), Segmented("triton", seconds, bits=16))
    calls.configure(sage_min_tokens=1024, never_slower=True)
    monkeypatch.setattr(pack.module("runtime.routing.autotune.timings"), "SMALLEST_TIMED_FLOPS", 0)
    described.inject_times(monkeypatch)
    cuts = by_hand.offsets(30, 60)
    public.attention_varlen(*(x.cpu() for x in tensors(90, 90, 64)), cuts, cuts, 60, 60)
    assert calls.counts() == {backend: 1}


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("kitchen", {}, say("refusal.varlen")),
        ("triton", {"head_dim": 512}, say("refusal.varlen_head_dim", most=256)),
        ("flash", {"causal": True}, say("refusal.varlen_causal")),
        ("flash", {"causal": True, "from_end": True}, ""),
        ("flash", {"causal": True, "shares_offsets": True}, ""),
    ],
)
def test_refusals(name, changes, reason):
    gpu = described.DescribedGpu().described
    sizes = {"batch": 2, "heads": 2, "kv_heads": 2, "q_len": 9, "kv_len": 9, "head_dim": 64}
    signature = pack.module("kernels.signature").Signature(
        gpu, dtype="float16", varlen=True, **sizes | changes
    )
    kernel = calls.router().kernels[name]
    reasons = list(kernel._feature_refusals(signature, kernel.support_on(gpu)))
    assert reasons == [reason] * bool(reason)


@pytest.mark.parametrize("gpu", [True, False], ids=["operator", "graph break"])
def test_under_torch_compile(gpu):
    if gpu and DEVICE == "cpu":
        described.start([])
    (q, k, v), cuts = tensors(50, 50), offsets(20, 30)
    torch.compiler.reset()

    def model(q):
        return public.attention_varlen(q * 1, k, v, cuts, cuts, 30, 30, is_causal=True) * 1

    out = torch.compile(model, backend="aot_eager", fullgraph=gpu)(q)
    assert error(out, by_hand.varlen(q, k, v, cuts, cuts, causal=True)) < 1e-3
    assert calls.counts() == {"sdpa": 1}


@on_gpu
def test_a_call_does_not_wait_for_queued_work_and_bad_offsets_give_nan_and_then_an_error(backend):
    (q, k, v), good = tensors(600, 600, 64), offsets(200, 300, 100)
    bad = torch.tensor([0, 500, 100, 10**9], dtype=torch.int32, device=DEVICE)
    for _ in range(5):  # past the first sampled checks, which do wait
        public.attention_varlen(q, k, v, good, good, 300, 300)
        keep_busy()
    keep_busy()
    busy = torch.cuda.current_stream().record_event()
    out = public.attention_varlen(q, k, v, bad, bad, 300, 300)
    assert not busy.query()
    assert out.isnan().all()
    with pytest.raises(ValueError, match=r"In an earlier call.*segment of 500"):
        public.attention_varlen(q, k, v, good, good, 300, 300)
    with pytest.raises(ValueError, match=r"^cu_seqlens_q gives a segment of 500"):
        public.attention_varlen(q, k, v, bad, bad, 300, 300)


@on_gpu
def test_in_a_cuda_graph_the_offsets_are_read_at_each_replay(backend):
    (q, k, v), cuts = tensors(600, 600, 64), offsets(200, 300, 100)
    public.attention_varlen(q, k, v, cuts, cuts, 300, 300)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = public.attention_varlen(q, k, v, cuts, cuts, 300, 300)
    cuts.copy_(offsets(300, 10, 290))
    graph.replay()
    assert error(out, by_hand.varlen(q, k, v, cuts, cuts)) < 1e-3
    cuts.copy_(offsets(301, 9, 290))
    graph.replay()
    assert out.isnan().all()
