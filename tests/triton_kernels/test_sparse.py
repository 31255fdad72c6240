"""The sparse kernel: on the GPU where there is one, else in Triton's interpreter."""

import pytest
import torch
from attention_router.kernels.call import Context, Span, Sparsity
from attention_router.kernels.sparse.budget import Budget, Terms
from support import calls, pack

pytest.importorskip("triton", minversion="3.3")
pytestmark = pytest.mark.usefixtures("runs_triton")
sparse = pack.module("kernels.triton_kernels.sparse")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS = 16_000 if DEVICE == "cuda" else 1100


def make(*sizes, **more):
    return calls.make(*sizes, device=DEVICE, **{"heads": 1, **more})


def attend(call, values, keep, budget=None):
    return sparse.attend(call, Sparsity(keep, values, budget))


def error(call, keep, values="fp16"):
    return calls.error(attend(call, values, keep), call, 4096)


def budget_of(call, error):
    ones = torch.ones(call.q.shape[:2], dtype=torch.float64)
    return Budget(Terms(ones[:, :1] * error, ones[:, :1] * error * 3, ones, ones), {})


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


def test_k_means_finds_the_blocks_that_matter_and_the_same_inputs_give_the_same_output():
    call = calls.like_video(TOKENS, heads=1, device=DEVICE)
    before = call.with_copied_inputs()
    out = attend(call, "fp16", 0.5)
    assert calls.error(out, call, 4096) < 0.05 and all(map(torch.equal, call.qkv, before.qkv))
    assert torch.equal(attend(before, "fp16", 0.5), out)


def test_each_side_s_centres_are_chained_to_the_nearest_that_is_left():
    kmeans = pack.module("kernels.triton_kernels.sparse.kmeans")
    generator, tensors = torch.Generator().manual_seed(0), []
    for heads, count in (2, 64), (1, 128):
        scores = torch.randperm(heads * count * count, generator=generator) - count * count // 2
        closeness = scores.float().view(heads, count, count).to(DEVICE)
        tensors += [closeness, *closeness.new_empty(2, heads, count, dtype=torch.int32)]
    kernel = "chain_kernel"
    kmeans.bind(kernel, (2, 2, 1), kmeans.ONE_WARP, tuple(tensors), (1, 2, 1), ())(*tensors)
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


@pytest.mark.parametrize("values", ["fp16", "int8"])
def test_a_skipped_block_s_value_shifts_as_its_keys_and_values_vary_together(values):
    call = make(384, TOKENS)
    call.q.mul_(0.5)
    call.v.mul_(0.1).add_(call.k.roll(1, 3))
    assert error(call, 0.01, values) < 0.15


def test_a_skipped_block_weighs_more_for_the_variance_of_its_scores():
    call, half = make(384, TOKENS), TOKENS // 2
    call.k[:, :, :half] *= 0.01
    call.v[:, :, :half], call.v[:, :, half:] = 0, 1  # so the result is the wide blocks' weight
    assert error(call, 0.01) < 0.08


HARD = {
    "huge scores": lambda q, k, v: q.mul_(200),
    "outlier keys": lambda q, k, v: k[:, :, ::7].mul_(30),
    "outlier values": lambda q, k, v: v[:, :, ::50].mul_(1000),
    "constant keys": lambda q, k, v: k.fill_(3),
    "constant queries": lambda q, k, v: q.fill_(0.5),
    "zero queries": lambda q, k, v: q.zero_(),
    "constant values": lambda q, k, v: v.fill_(-7),
}


@pytest.mark.parametrize("harm", HARD)
def test_on_hard_data_a_result_stays_among_the_values(harm):
    call = calls.like_video(TOKENS // 2, heads=1, device=DEVICE)
    HARD[harm](*call.qkv)
    out, reach = attend(call, "int8", 0.4), call.v.abs().amax(2, keepdim=True)
    assert (out.abs() <= 1.05 * reach).all()
    if harm in ("constant keys", "zero queries", "constant values"):  # pooling loses nothing there
        assert calls.error(attend(call, "fp16", 0.4), call) < 0.01


@pytest.mark.parametrize("harm", ["outlier keys", "constant queries"])
def test_blocks_that_seem_to_cost_nothing_are_still_ranked(harm, monkeypatch):
    call, seen = calls.like_video(TOKENS, heads=1, device=DEVICE), []
    thresholds = sparse._Sparse._thresholds
    monkeypatch.setattr(sparse._Sparse, "_thresholds", lambda *x: seen.append(x) or thresholds(*x))
    HARD[harm](*call.qkv)
    attend(call.replace(q=call.q[:, :, :256]), "int8", 0.1)
    assert seen[0][1].min() > 0  # at the lowest level, chance would choose among them


def test_means_keep_their_digits_where_a_result_averages_all_the_values():
    call = calls.like_video(TOKENS, heads=1, device=DEVICE, dtype="bfloat16")
    call = call.replace(q=call.q[:, :, :384].zero_())
    assert error(call, 0.15, "int8") < 0.03


def test_wide_blocks_of_stray_keys_do_not_make_the_others_look_harmless():
    call = calls.like_video(TOKENS, topics=30, heads=1, device=DEVICE, dtype="bfloat16")
    call.k[..., 3] *= 40
    out = attend(call, "int8", 1.0, budget_of(call, 0.05))
    assert calls.error(out, call, 4096) < 0.08


@pytest.mark.parametrize("loudness", [2.0**-70, 2.0**70])
def test_the_blocks_that_are_kept_do_not_depend_on_the_scale_of_the_values(loudness):
    call = calls.like_video(TOKENS // 2, heads=1, device=DEVICE, dtype="bfloat16")
    scaled = attend(call.replace(v=call.v * loudness), "int8", 0.5) / loudness
    assert calls.reference.relative_error(scaled, attend(call, "int8", 0.5)) < 0.005


def test_a_hard_head_takes_its_blocks_from_an_easy_one_and_the_share_is_as_asked(monkeypatch):
    call, kept, schedule = make(512, TOKENS, heads=2), [], sparse._Sparse._schedule
    call.q[:, 0] /= 30
    monkeypatch.setattr(sparse._Sparse, "_schedule", lambda x, n: kept.append(n) or schedule(x, n))
    attend(call, "fp16", 0.4)
    tiles = kept[0].view(2, -1).float()  # of which the first quarter is dense
    easy, hard = (tiles[:, tiles.shape[1] // 4 :] / tiles.max()).mean(1).tolist()
    assert hard > 4 * easy and (easy + hard) / 2 == pytest.approx(0.4, abs=0.03)


def test_under_a_budget_an_item_gets_the_same_bits_whatever_another_holds():
    call = calls.like_video(TOKENS // 2, heads=1, batch=2, device=DEVICE)
    before = attend(call, "int8", 0.9, run := budget_of(call, 0.1))
    call.q[1], call.v[1, 0, 5] = call.q[1] * 9, torch.nan
    assert torch.equal(attend(call, "int8", 0.9, budget_of(call, 0.1))[0], before[0])
    assert 0 < run.forecasts[0].shares[0] == run.forecasts[0].needed[0] < 0.9


def test_a_few_text_tokens_among_the_video_are_not_sacrificed():
    call, few = calls.like_video(TOKENS, heads=1, device=DEVICE), slice(500, 506)
    call.q[:, :, few] = make(6, seed=2).q * 3  # they read from all over the video
    call.k[:, :, few] = make(6, seed=3).k * 4  # and some of the video reads each of them
    out, exact = attend(call, "fp16", 0.4).float(), calls.exact(call).float()
    assert (out - exact)[:, :, few].norm() < 0.04 * exact[:, :, few].norm()
    assert (out - exact).norm() < 0.06 * exact.norm()


def test_marked_keys_are_always_computed_and_only_text_and_sound_have_dense_queries():
    call, text, reference = make(TOKENS), Span("text", 300, 450), Span("reference", 700, 1000)
    call.context = Context(query_spans=(text, reference), key_spans=(text, reference))
    for _, start, stop in text, reference:
        call.v[:, :, start:stop] *= 100  # so that every row shows a lost key of these
    out, exact = attend(call, "fp16", 0.03).float(), calls.exact(call).float()
    errors = ((out - exact).norm(dim=3) / exact.norm(dim=3))[0, 0]
    assert errors[300:450].max() < 0.04
    assert errors[700:1000].median() > 1.5 * errors[300:450].median()
    assert torch.cosine_similarity(out, exact, 3).quantile(0.01) > 0.98


def test_a_repeat_takes_its_order_from_the_first_run(monkeypatch):
    call = make(140, 400)
    first = attend(call, "fp16", 1.0, run := budget_of(call, 0.5))
    monkeypatch.setattr(sparse.KMeans, "__call__", lambda *_: pytest.fail("it ran again"))
    assert torch.equal(attend(call, "fp16", 1.0, Budget(run.terms, run.found)), first)


@pytest.mark.parametrize("spoilt", range(2))
def test_a_nan_comes_out_as_nan_and_reads_nothing_out_of_bounds(spoilt):
    call = make(140, 400)
    call.qkv[spoilt][0, 0, 0, 7] = float("nan")
    assert attend(call, "int8", 0.3)[0, 0, 0].isnan().any()


def test_slices_of_heads_give_what_one_launch_gives(monkeypatch):
    call = make(140, 400, heads=2)
    whole = attend(call, "int8", 0.5)
    monkeypatch.setattr(sparse, "_bound", {})
    monkeypatch.setattr(sparse, "SMALLEST_SCRATCH", 1)
    assert torch.equal(attend(call, "int8", 0.5), whole)
    assert len(next(iter(sparse._bound.values())).slices) == 2
