"""The sparse kernel: on the GPU where there is one, else in Triton's interpreter."""

import pytest
import torch
from attention_router.kernels.call import Context, Span, Sparsity
from support import calls, pack

pytest.importorskip("triton", minversion="3.3")
pytestmark = pytest.mark.usefixtures("runs_triton")
sparse, packing = (
    pack.module("kernels.triton_kernels.sparse"),
    pack.module("kernels.triton_kernels.int8.packing"),
)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS = 16_000 if DEVICE == "cuda" else 1100


def make(*sizes, **more):
    return calls.make(*sizes, device=DEVICE, **{"heads": 1, **more})


def error(call, keep, values="fp16"):
    return calls.error(sparse.attend(call, values, keep), call, 4096)


@pytest.mark.parametrize(
    ("values", "sizes", "more"),
    [
        ("fp16", (130, 333, 40), {"heads": 2, "kv_heads": 1, "dtype": "bfloat16"}),
        ("int8", (260, 256, 128), {}),
        ("fp16", (1, 1, 64), {"batch": 2}),
    ],
    ids=str,
)
def test_with_every_block_it_is_the_dense_kernel_at_any_length(values, sizes, more):
    assert error(make(*sizes, **more).replace(scale=0.07), 1.0, values) < 0.025


def test_grouping_finds_the_blocks_that_matter_and_the_same_inputs_give_the_same_output():
    call = calls.like_video(TOKENS, heads=1, device=DEVICE)
    before = call.with_copied_inputs()
    out = sparse.attend(call, "fp16", 0.5)
    assert calls.error(out, call, 4096) < 0.05 and all(map(torch.equal, call.qkv, before.qkv))
    assert torch.equal(sparse.attend(before, "fp16", 0.5), out)


def test_each_side_s_centres_are_chained_to_the_nearest_that_is_left():
    grouping = pack.module("kernels.triton_kernels.sparse.kmeans")
    generator, tensors = torch.Generator().manual_seed(0), []
    for heads, count in (2, 64), (1, 128):
        scores = torch.randperm(heads * count * count, generator=generator) - count * count // 2
        closeness = scores.float().view(heads, count, count).to(DEVICE)
        tensors += [closeness, *closeness.new_empty(2, heads, count, dtype=torch.int32)]
    kernel = grouping.kernels.chain_kernel
    grouping.bind(kernel, (2, 2, 1), grouping.ONE_WARP, tuple(tensors), (1, 2, 1), ())(*tensors)
    for closeness, chains, places in tensors[:3], tensors[3:]:
        assert torch.equal(chains.argsort(), places.long())
        for rows, chain in zip(closeness.tolist(), chains.tolist(), strict=True):
            nearest = [
                max(chain[n + 1 :], key=rows[c].__getitem__) for n, c in enumerate(chain[:-1])
            ]
            assert chain == [0, *nearest]


def test_a_smaller_share_really_skips_blocks():
    call = make(256, TOKENS)
    assert error(call, 0.3) > 10 * error(call, 1.0)


def test_skipped_blocks_still_count_as_their_means():
    call = make(256, TOKENS)
    call.q.mul_(0.01)
    call.v.add_(3 * call.k)  # blocks of like keys then differ in V
    assert error(call, 0.05) < 0.2


def test_a_few_text_tokens_among_the_video_are_not_sacrificed():
    call, few = calls.like_video(TOKENS, heads=1, device=DEVICE), slice(500, 506)
    call.q[:, :, few] = make(6, seed=2).q * 3  # they read from all over the video
    call.k[:, :, few] = make(6, seed=3).k * 4  # and some of the video reads each of them
    out, exact = sparse.attend(call, "fp16", 0.4).float(), calls.exact(call).float()
    assert (out - exact)[:, :, few].norm() < 0.04 * exact[:, :, few].norm()
    assert (out - exact).norm() < 0.06 * exact.norm()


def test_marked_keys_are_always_computed_and_only_text_and_sound_have_dense_queries():
    call, text, reference = make(TOKENS), Span("text", 300, 450), Span("reference", 700, 1000)
    call.context = Context(query_spans=(text, reference), key_spans=(text, reference))
    for _, start, stop in text, reference:
        call.v[:, :, start:stop] *= 100  # so that every row shows a lost key of these
    out, exact = sparse.attend(call, "fp16", 0.03).float(), calls.exact(call).float()
    errors = ((out - exact).norm(dim=3) / exact.norm(dim=3))[0, 0]
    assert errors[300:450].max() < 0.04 and errors[700:1000].median() > 0.06
    assert torch.cosine_similarity(out, exact, 3).quantile(0.01) > 0.98


def test_a_kept_order_is_used_again_but_not_for_other_marks():
    call, orders = make(140, 400), {}
    call.context = Context(sparsity=Sparsity(0.5, "fp16", orders))
    first = sparse.attend(call, "fp16", 0.5)
    ((key, (queries, keys)),) = orders.items()
    orders[key] = queries.cpu(), keys.flip(1).cpu()
    assert not torch.equal(sparse.attend(call, "fp16", 0.5), first)
    call.context = call.context._replace(key_spans=(Span("text", 9, 20),))
    sparse.attend(call, "fp16", 0.5)
    assert len(orders) == 2


@pytest.mark.parametrize("spoilt", range(2))
def test_a_nan_comes_out_as_nan_and_reads_nothing_out_of_bounds(spoilt):
    call = make(140, 400)
    call.qkv[spoilt][0, 0, 0, 7] = float("nan")
    assert sparse.attend(call, "int8", 0.3)[0, 0, 0].isnan().any()


def test_slices_of_heads_give_what_one_launch_gives(monkeypatch):
    call = make(140, 400, heads=2)
    whole = sparse.attend(call, "int8", 0.5)
    monkeypatch.setattr(sparse, "_bound", {})
    monkeypatch.setattr(packing, "SMALLEST_BUDGET", 1)
    monkeypatch.setattr(sparse, "SMALLEST_SCRATCH", 1)
    assert torch.equal(sparse.attend(call, "int8", 0.5), whole)
    assert len(next(iter(sparse._bound.values())).slices) == 2
