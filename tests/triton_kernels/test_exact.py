"""The pack's own kernel: on the GPU where there is one, else in Triton's interpreter."""

import pytest
import torch
from support import calls, pack

pytest.importorskip("triton")
triton_kernels = pack.module("kernels.triton_kernels")
exact = pack.module("kernels.triton_kernels.exact")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LIMITS = {"float16": 6e-4, "bfloat16": 5e-3, "float32": 1.5e-5}
pytestmark = pytest.mark.usefixtures("runs_triton")


def make(*sizes, **more):
    return calls.make(*sizes, device=DEVICE, **more)


def attend(call):
    return triton_kernels.attend(call)


def assert_exact(call):
    assert calls.error(attend(call), call, 4096) <= LIMITS[str(call.q.dtype).removeprefix("torch.")]


@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize("head_dim", [3, 40, 64, 128, 160, 256, 320, 512])
def test_every_dtype_and_width_on_ragged_lengths(dtype, head_dim):
    assert_exact(make(70, 131, head_dim, dtype, heads=1))


@pytest.mark.parametrize("head_dim", [64, 320])
@pytest.mark.parametrize("lengths", [(200, 200), (70, 200), (200, 70), (3, 40)])
def test_causal_from_the_top_left_with_grouped_heads(lengths, head_dim):
    assert_exact(make(*lengths, head_dim, heads=4, kv_heads=2, mask="causal").replace(scale=0.07))


@pytest.mark.parametrize("head_dim", [32, 320])
@pytest.mark.parametrize("kind", ["bool", "additive"])
@pytest.mark.parametrize("shape", [(70, 90), (2, 1, 1, 90), (1, 2, 70, 90), (2, 1, 70, 1)], ids=str)
def test_masks_broadcast_and_fully_masked_rows_give_zeros(shape, kind, head_dim):
    generator = torch.Generator().manual_seed(0)
    mask = torch.rand(shape, generator=generator) > 0.3
    mask.view(-1, shape[-1])[0] = False
    if kind == "additive":
        mask = torch.randn(shape, generator=generator).masked_fill(~mask, float("-inf")).half()
    call = make(70, 90, head_dim, batch=2).replace(mask=calls.Bias(mask.to(DEVICE)))
    assert_exact(call)
    assert not attend(call)[0, 0, 0].any()


@pytest.mark.parametrize("head_dim", [32, 320])
def test_a_row_at_the_dtypes_minimum_averages_as_in_sdpa(head_dim):
    call = make(40, 64, head_dim, "bfloat16")
    mask = call.q.new_zeros(40, 64)
    mask[0] = torch.finfo(torch.bfloat16).min
    out = attend(calls.with_bias(call, mask))
    torch.testing.assert_close(out[:, :, 0], call.v.mean(2), atol=0.01, rtol=0.02)


@pytest.mark.parametrize("mask", ["key_padding", "causal_additive"])
def test_hidden_blocks_are_skipped(mask):
    call = make(512, 768, 32, heads=1, mask=mask)
    call.mask.tensor[..., 512:] = float("-inf")
    expected = attend(call)
    assert_exact(call)
    call.v[:, :, 512:] = float("nan")  # any read of these would show
    assert torch.equal(attend(call), expected)


@pytest.mark.parametrize("mask", ["causal", "causal_additive"])
def test_heads_that_start_in_runs_are_all_computed_when_the_last_run_is_short(mask, monkeypatch):
    call = make(520, 520, 16, heads=3, mask=mask)
    monkeypatch.setattr(triton_kernels, "_bound", {})
    monkeypatch.setattr(exact, "CACHED_BYTES", 4 * call.k[0, 0].nbytes)  # K and V of two heads
    assert_exact(call)


@pytest.mark.parametrize("mask", [None, "key_padding"])
@pytest.mark.parametrize("q_len", [1, 3])
def test_decoding_splits_the_keys(q_len, mask):
    assert_exact(make(q_len, 1100, 64, "bfloat16", batch=2, heads=8, kv_heads=2, mask=mask))


def test_a_mask_with_hidden_clear_and_biased_stretches():
    call = make(512, 1500, 16, heads=1, mask="key_padding")
    call.mask.tensor[..., 130:400] = float("-inf")
    call.mask.tensor[..., 600:650].normal_()
    assert_exact(call)


def test_a_cached_launch_serves_new_values_and_misaligned_views():
    store = torch.randn(3, 2 * 32 * 64 + 1, device=DEVICE).half()
    for start in (0, 0, 1):
        q, k, v = (row.clone()[start:][: 2 * 32 * 64].view(1, 2, 32, 64) for row in store.normal_())
        assert_exact(make().replace(q=q, k=k, v=v))


def test_fp32_stays_within_1e_5_over_thousands_of_keys():
    assert calls.error(attend(call := make(128, 4096, 64, "float32", heads=1)), call) <= 1e-5


@pytest.mark.parametrize("head_dim, mask", [(64, None), (72, "causal"), (20, "key_padding")])
def test_fp32_keys_and_values_halved_beforehand(head_dim, mask, monkeypatch):
    monkeypatch.setattr(triton_kernels, "_bound", {})
    monkeypatch.setattr(exact, "FEWEST_HALVED_ROWS", 300)
    monkeypatch.setattr(triton_kernels, "bind_exact", None)  # so that only the halved way can run
    assert_exact(make(150, 131, head_dim, "float32", batch=2, heads=4, kv_heads=2, mask=mask))


def test_only_long_fp32_calls_of_a_modest_size_are_halved_beforehand():
    def pays(q_len, kv_len, dtype=torch.float32):
        q, k = (torch.empty(1, 16, n, 64, dtype=dtype, device="meta") for n in (q_len, kv_len))
        return exact.halving_pays(q, k)

    assert pays(1024, 16384)
    assert not (pays(1023, 16384) or pays(1024, 16385) or pays(1024, 16384, torch.float16))


def test_strided_and_expanded_inputs():
    fused = torch.randn(1, 50, 3, 2, 41, device=DEVICE).half()
    q, k, v = (part.transpose(1, 2)[..., 1:] for part in fused.unbind(2))
    assert_exact(make().replace(q=q, k=k[:, :1].expand_as(k), v=v.mT.contiguous().mT))


def test_wide_heads_in_several_chunks_and_spans(monkeypatch):
    monkeypatch.setattr(triton_kernels, "_bound", {})
    monkeypatch.setattr(exact, "SPAN_BYTES", 256)
    monkeypatch.setattr(exact, "WEIGHT_BYTES", 2 * 128 * 256)
    assert_exact(make(200, 300, 384, batch=2, heads=1))
