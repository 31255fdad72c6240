"""Sparse attention with no Triton: on comfy-kitchen's kernel on a GPU, else on a stand-in."""

import pytest
import torch
from attention_router.kernels.backends.kitchen import SparseKitchen
from attention_router.kernels.call import Context, Span, Sparsity
from attention_router.kernels.signature import Device
from attention_router.kernels.sparse import kmeans, on_kitchen
from attention_router.kernels.sparse.budget import Budget, Terms
from attention_router.kernels.sparse.orders import Marked, order_by, pinned_count
from support import calls, skips

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS = 16_000 if DEVICE == "cuda" else 2000


def skipping(q, k, v, scale, sink_blocks, sink_q, topk_ratio, key_order_from):
    """Drops the blocks whose mean keys score lowest for each block's mean query."""
    assert q.shape[1] <= k.shape[1] and 0 < topk_ratio < 1
    if key_order_from is not None:  # the real one would regroup any more than a block
        assert q.shape == k.shape and key_order_from % 64 == 0
        assert 0 < k.shape[1] - key_order_from <= 64
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    means = [torch.stack([part.float().mean(2) for part in x.split(64, 2)], 2) for x in (q, k)]
    scores = means[0] @ means[1].mT
    scores[..., : sink_blocks[1]] = torch.inf
    count = min(scores.shape[3], sink_blocks[1] + round(topk_ratio * scores.shape[3]))
    kept = scores >= scores.topk(count).values[..., -1:]
    kept[:, :, : sink_q[1]] = True
    mask = kept.repeat_interleave(64, 2).repeat_interleave(64, 3)[..., : q.shape[2], : k.shape[2]]
    out = calls.NATIVE(q.float(), k.float(), v.float(), mask, scale=scale)
    return out.to(q.dtype).transpose(1, 2).contiguous()


@pytest.fixture
def attend():
    kernel = skipping
    if DEVICE == "cuda":
        library = pytest.importorskip("comfy_kitchen")
        if SparseKitchen().library_refusals(calls.router().hardware.main_device()):
            pytest.skip(f"sparse_kitchen: it needs {skips.NO_BACKEND}")
        kernel = library.sol_attn
    return lambda call, keep, budget=None: on_kitchen.attend(
        kernel, calls.exact, call, Sparsity(keep, "", budget)
    )


@pytest.mark.parametrize(
    ("sizes", "more"),
    [((300, 333), {"batch": 2, "dtype": "bfloat16"}), ((700, 200, 128), {}), ((70, 1), {})],
    ids=str,
)
def test_with_every_block_it_is_dense_attention_at_any_length(attend, sizes, more):
    call = calls.make(*sizes, device=DEVICE, **more).replace(scale=0.07)
    assert calls.error(attend(call, 1.0), call) < 0.03


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_k_means_finds_the_blocks_that_matter_and_the_same_inputs_repeat(attend, dtype):
    call = calls.like_video(TOKENS, device=DEVICE, dtype=dtype)
    call.k.add_(20)  # which changes no result
    before, out = call.with_copied_inputs(), attend(call, 0.4)
    assert calls.error(out, call, 4096) < 0.06 and all(map(torch.equal, call.qkv, before.qkv))
    assert torch.equal(attend(before, 0.4), out)
    unordered = calls.make(TOKENS, device=DEVICE)
    assert calls.error(attend(unordered, 0.4), unordered, 4096) > 0.2


@pytest.mark.parametrize(
    ("q_len", "expected"),
    [(640, [(640, 576)]), (700, [(60, None), (640, 576)]), (600, [(600, None)])],
)
def test_skipped_blocks_are_weighed_by_query_wherever_the_kernel_allows(q_len, expected):
    seen = []

    def noting(q, **options):
        seen.append((q.shape[1], options["key_order_from"]))
        return skipping(q, **options)

    on_kitchen.attend(noting, calls.exact, calls.make(q_len, 640), Sparsity(0.3, ""))
    assert seen == expected


def test_stray_queries_come_out_exact_in_every_item_and_head(attend):
    call = calls.like_video(TOKENS, heads=3, batch=2, device=DEVICE)
    strays = torch.randint(TOKENS, [2, 3, 9, 1], generator=torch.manual_seed(0)).to(DEVICE)
    strays = strays.expand(-1, -1, -1, 64)
    call.q.scatter_(2, strays, calls.make(9, heads=3, batch=2, device=DEVICE).q * 2)
    out, exact = (x.gather(2, strays).float() for x in (attend(call, 0.05), calls.exact(call)))
    assert ((out - exact).norm(dim=3) < 0.01 * exact.norm(dim=3)).float().mean() > 0.9


def test_slices_of_heads_give_what_one_call_gives(attend, monkeypatch):
    call = calls.like_video(700, heads=3, batch=2, device=DEVICE)
    orders = kmeans.find_orders(call.q, call.k, Marked((), ()))
    monkeypatch.setattr(on_kitchen, "find_orders", lambda *_: orders)
    whole = attend(call, 0.3)
    monkeypatch.setattr(on_kitchen, "SMALLEST_SCRATCH", 1)
    assert torch.equal(attend(call, 0.3), whole)


def test_the_head_that_was_measured_as_hard_gets_the_blocks(attend, monkeypatch):
    monkeypatch.setattr(on_kitchen, "SMALLEST_SCRATCH", 1)
    call, gains = calls.make(TOKENS, heads=3, device=DEVICE), torch.tensor([[1.0, 300.0, 0.5]])
    terms = Terms(gains[:, :1] * 0.06, gains[:, :1] * 0.18, gains, torch.ones_like(gains))
    out, exact = attend(call, 0.9, Budget(terms, {})).float(), calls.exact(call).float()
    errors = ((out - exact).norm(dim=(2, 3)) / exact.norm(dim=(2, 3)))[0]
    assert 2 * errors[1] < min(errors[0], errors[2])


def test_text_and_sound_are_computed_in_full_even_with_more_queries_than_keys(attend):
    call = calls.make(TOKENS + 90, TOKENS, device=DEVICE)
    spans = Span("text", 0, 70), Span("audio", 900, 1230)
    call.context = Context(query_spans=spans, key_spans=spans)
    call.v[:, :, 900:1230] *= 100  # so that every row shows a lost key of these
    out, exact = attend(call, 0.05).float(), calls.exact(call).float()
    errors = (out - exact).norm(dim=3) / exact.norm(dim=3)
    most = 0.15 if DEVICE == "cuda" else 0.05  # the real kernel gives V 8 bits
    assert errors[..., :70].max() < most and errors[..., 900:1230].max() < most
    assert torch.cosine_similarity(out, exact, 3).quantile(0.01) > 0.98


@pytest.mark.parametrize("seed", range(6))
def test_an_order_holds_each_token_once_and_the_marked_first_whatever_the_values(seed):
    q_len, kv_len, first = torch.randint(50, 900, [3], generator=torch.manual_seed(seed)).tolist()
    call = calls.make(q_len, kv_len, device=DEVICE, seed=seed)
    spoilt = call.qkv[seed % 2][0, 0, :: 1 + 40 * (seed % 3)]
    spoilt.fill_([torch.nan, 0, 6e4, torch.inf, -1e-7, 1][seed])
    spans = (Span("text", first % 20, 45),)
    orders = kmeans.find_orders(call.q, call.k, Marked(spans, spans))
    for order, tokens in zip(orders, (q_len, kv_len), strict=True):
        assert order.sort().values.tolist() == [list(range(tokens))] * 2
        assert order[:, : 45 - first % 20].tolist() == [list(range(first % 20, 45))] * 2
        assert pinned_count(tokens, spans) >= 45


def test_more_heads_than_one_sort_takes_are_each_sorted_by_their_own_labels():
    labels = torch.randint(2**22, [300, 200], generator=torch.manual_seed(0), dtype=torch.int32)
    distances = -torch.arange(200.0).repeat(300, 1)  # so the first 128 are the strays
    order = order_by(labels.to(DEVICE, copy=True), distances.to(DEVICE), ()).cpu()
    assert torch.equal(order[:, 128:].long(), labels[:, 128:].argsort(stable=True) + 128)


def test_a_head_s_order_does_not_depend_on_another_head():
    call = calls.like_video(900, device=DEVICE)
    clean = kmeans.find_orders(call.q, call.k, Marked((), ()))
    call.q[:, 0], call.k[:, 0] = torch.nan, 6e4
    for before, after in zip(
        clean, kmeans.find_orders(call.q, call.k, Marked((), ())), strict=True
    ):
        assert torch.equal(before[1], after[1])


def test_an_old_comfy_kitchen_is_met_with_advice_to_update_comfyui(monkeypatch):
    monkeypatch.setattr(SparseKitchen, "load", lambda _: "0.2.31")
    (reason,) = SparseKitchen().device_refusals(Device("nvidia", 0, "RTX 2060", arch=75))
    assert reason.code == "refusal.kitchen_no_sparse"


@pytest.mark.parametrize(("cuda", "code"), [("12.8", "switched_off"), ("13.0", "sparse_unbuilt")])
def test_kernels_that_comfyui_switched_off_are_not_laid_on_the_gpu(monkeypatch, cuda, code):
    library = pytest.importorskip("comfy_kitchen")
    monkeypatch.setattr(SparseKitchen, "load", lambda _: "0.2.44")
    monkeypatch.setattr(library, "sol_attn_is_available", lambda *_: False, raising=False)
    monkeypatch.setattr(library, "int8_attention_is_available", lambda *_: True)
    monkeypatch.setattr(library.registry, "_disabled", {"cuda"} if cuda < "13" else set())
    monkeypatch.setattr(torch.version, "cuda", cuda)
    (reason,) = SparseKitchen().device_refusals(Device("nvidia", 0, "RTX 4090", arch=89))
    assert reason.code == f"refusal.kitchen_{code}"
