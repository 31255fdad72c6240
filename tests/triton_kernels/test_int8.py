"""The pack's 8-bit kernel: on the GPU where there is one, else in Triton's interpreter."""

import pytest
import torch
from support import calls, pack

pytest.importorskip("triton", minversion="3.3")
pytestmark = pytest.mark.usefixtures("runs_triton")
int8, packing = (
    pack.module("kernels.triton_kernels.int8"),
    pack.module("kernels.triton_kernels.int8.packing"),
)
Segments = pack.module("kernels.segments").Segments
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LIMITS = {"fp16": 0.015, "int8": 0.025, "fp8": 0.045}  # on random inputs


@pytest.fixture(autouse=True)
def nothing_bound(monkeypatch):
    monkeypatch.setattr(int8, "_bound", {})


@pytest.fixture(params=LIMITS)
def values(request):
    if request.param == "fp8" and DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    return request.param


def make(*sizes, **more):
    return calls.make(*sizes, device=DEVICE, **{"heads": 1, **more})


def checked(call, values):
    before = call.with_copied_inputs()
    out = int8.attend(call, values)
    assert all(map(torch.equal, call.qkv, before.qkv)) and out.dtype == call.q.dtype
    assert calls.error(out, call, 4096) <= LIMITS[values]
    return out


@pytest.mark.parametrize(
    "sizes", [(70, 300, 128, "float16"), (130, 128, 40, "bfloat16"), (1, 1, 64, "float16")], ids=str
)
def test_any_length_width_and_half_dtype(values, sizes):
    checked(make(*sizes), values)


@pytest.mark.parametrize("lengths", [(300, 300), (70, 200), (200, 70)], ids=str)
def test_causal_from_the_top_left_with_grouped_heads(values, lengths):
    checked(make(*lengths, heads=2, kv_heads=1, mask="causal").replace(scale=0.07), values)


def test_hidden_keys_may_hold_anything_and_an_item_with_none_gives_zeros(values):
    call, mask = make(70, 300, batch=2), torch.zeros(2, 1, 1, 300, dtype=torch.bool, device=DEVICE)
    mask[0, ..., 140:290] = True
    call = calls.with_bias(call, mask)
    out = checked(call, values)
    call.k[:, :, :140], call.v[:, :, 290:] = 6e4, float("nan")
    assert torch.equal(int8.attend(call, values), out) and not out[1].any()


def test_keys_under_a_bias_near_the_least_value_may_be_too_long_to_measure():
    call = make(40, 150, dtype="bfloat16")
    mask = call.q.new_zeros(1, 1, 1, 150)
    mask[..., 100:], call.k[:, :, 100:] = torch.finfo(torch.bfloat16).min / 4, 1e25
    checked(calls.with_bias(call, mask), "fp16")


def test_a_bias_for_each_key():
    call = make(70, 300)
    checked(calls.with_bias(call, call.v[..., :1].mT - 2000), "fp16")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_an_item_wholly_masked_with_the_least_value_gives_what_torch_gives(values, dtype):
    """In fp32, fp16's least value leaves the scores, and the others swallow them."""
    call = make(40, 150, dtype="float16" if dtype == torch.float16 else "bfloat16", batch=2)
    mask = torch.full((2, 1, 1, 150), torch.finfo(dtype).min, dtype=dtype, device=DEVICE)
    mask[0, ..., :100] = 0
    expected = calls.NATIVE(*(x.cpu().float() for x in (*call.qkv, mask)))
    out = int8.attend(calls.with_bias(call, mask), values).cpu()
    assert max(map(calls.reference.relative_error, out, expected)) <= 1.5 * LIMITS[values]


@pytest.mark.parametrize("scale", [0.125, -2.0])
def test_a_key_whose_score_makes_up_for_its_bias_counts(values, scale):
    """Only the last row of the last head scores it so."""
    call = make(200, 384, heads=4, kv_heads=2).replace(scale=scale)
    mask = call.q.new_zeros(1, 1, 1, 384)
    mask[..., 256:] = -1e4
    call.q[0, 3, -1, 0], call.k[0, 1, 300, 0] = 100, 120 / scale
    out = int8.attend(calls.with_bias(call, mask), values)
    assert calls.reference.relative_error(out[0, 3, -1], call.v[0, 1, 300]) <= LIMITS[values]


@pytest.mark.parametrize("mask", [None, "causal"])
def test_variable_lengths(values, mask):
    shape = calls.samples.Shape("", 1, 2, 1, 0, 0, 64, mask=mask)
    checked(calls.samples.random_varlen(shape, [150, 0, 1, 77], DEVICE), values)


def test_channels_of_zeros_and_inputs_that_are_all_zero(values):
    call = make(64, 200)
    call.q[..., 1], call.k[..., 2], call.v[..., 3] = 0, 0, 0
    assert not checked(call, values)[..., 3].any()
    zeros = call.replace(q=call.q * 0, k=call.k * 0, v=call.v * 0)
    assert not int8.attend(zeros, values).any()


@pytest.mark.parametrize(("dtype", "size"), [("float16", 65504), ("bfloat16", 1e30)])
def test_huge_v(values, dtype, size):
    call = make(64, 200, dtype=dtype)
    call.v.clamp_(-3, 3).mul_(size / 3.01)[..., 0] = size
    checked(call, values)


def test_outlier_channels_and_a_large_mean_in_k(values):
    call = make(64, 256, 128)
    call.k[..., 5] *= 100
    call.q[..., 5] /= 100
    call.k[..., 9] += 200
    checked(call, values)


@pytest.mark.parametrize("spoilt", range(3))
def test_rounding_hides_no_nan(spoilt):
    call = make(64, 200)
    call.qkv[spoilt][0, 0, 33, 7] = float("nan")
    assert int8.attend(call, "int8")[0, 0, 33].isnan().any()


def test_an_infinite_key_spoils_every_row_and_drops_no_block_unseen():
    call = make(64, 600)
    call.k[0, 0, 33, 7] = float("inf")  # not one that the statistics sample
    assert int8.attend(call, "int8")[0, 0].isnan().any(1).all()


def test_sums_in_fp16_as_on_geforce_cards_do_not_overflow(monkeypatch):
    monkeypatch.setattr(packing, "sums_in_half", lambda *_: True)
    call = make(64, 512)
    call.q.zero_()
    call.v[:, :, :256], call.v[:, :, 256:] = 6e4, -3e4
    checked(call, "fp16")


def test_slices_of_heads_give_what_one_launch_gives(monkeypatch):
    call = make(40, 70, batch=2, heads=3, mask="key_padding")
    call.mask.tensor[1, ..., :9] = -1e4
    whole = checked(call, "int8")
    int8._bound.clear()
    monkeypatch.setattr(int8, "SMALLEST_SCRATCH", 60_000)
    assert torch.equal(int8.attend(call, "int8"), whole)
    assert len(next(iter(int8._bound.values())).launches) > 1


def test_slices_of_heads_give_what_one_launch_gives_on_long_segments(monkeypatch):
    shape = calls.samples.Shape("", 1, 2, 2, 0, 0, 64)
    short, long = (calls.samples.random_varlen(shape, x, DEVICE) for x in ([5, 9], [1000, 70]))
    call = long.replace(q=short.q, mask=Segments(short.mask.q, long.mask.k, False))
    call.v[:, :, 65:1000:128] *= 5  # beyond the range that the first chunk finds
    whole = checked(call, "fp16")
    int8._bound.clear()
    monkeypatch.setattr(int8, "SMALLEST_SCRATCH", 1)
    assert torch.equal(int8.attend(call, "fp16"), whole)


def test_a_bound_launch_follows_the_scale_and_the_strides():
    call = make(40, 70, heads=2)
    for each in call, call.replace(scale=0.05), call.replace(k=call.k.contiguous()):
        checked(each, "fp16")


def test_a_causal_segment_that_ends_at_the_bottom_right():
    shape = calls.samples.Shape("", 1, 1, 1, 0, 0, 64, mask="causal")
    short, long = (calls.samples.random_varlen(shape, x, DEVICE) for x in ([5, 140], [200, 70]))
    mask = Segments(short.mask.q, long.mask.k, True, True)
    checked(long.replace(q=short.q, mask=mask), "fp16")
