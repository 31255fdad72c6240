"""The check of sampled rows, in Triton and in plain torch, apart from the guard that acts on it."""

import random
from dataclasses import replace

import pytest
import torch
from attention_router.kernels import sampling, triton_kernels
from attention_router.kernels.backends import sdpa
from attention_router.runtime.guards import result_check
from attention_router.runtime.guards.result_check import SampledCheck, relative_errors
from support import calls, skips

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SEGMENTS = calls.samples.Shape("", 1, 2, 2, 0, 0, 32)


def exact(call):
    rows = torch.arange(call.q.shape[2], device=call.q.device)
    return calls.reference.in_float64(call, rows).to(call.q.dtype)


def in_torch(out, call, turn=0):
    return SampledCheck(calls.signature(call)).measure(out, call, turn)


@pytest.fixture(params=["torch", "triton"])
def measure(request):
    if request.param == "torch":
        return in_torch
    request.getfixturevalue("runs_triton")
    return lambda out, call, turn=0: triton_kernels.measure(out, call, turn).double()


def repaired(out, call, tolerance=0.06):
    tally = torch.zeros(4, dtype=torch.int32, device=DEVICE)
    return triton_kernels.repair(out.clone(), call, tally, 0, tolerance), tally.tolist()


@pytest.mark.parametrize("length", [1, 2, 3, 63, 64, 65, 1000, 4608, 32760])
def test_the_rows_are_distinct_and_hold_both_ends_on_every_turn(length):
    for turn in (0, 1, 7, 65535, 10**12, -5):
        rows = sampling.rows_for(length, turn).tolist()
        assert rows == sorted(set(rows)) and len(rows) == sampling.row_count(length)
        assert (rows[0], rows[-1]) == (0, length - 1)


@pytest.mark.parametrize("depth", [1, 30, 64])
def test_the_rows_change_so_that_a_layer_has_most_of_them_checked_in_time(depth):
    seen = {row for step in range(100) for row in sampling.rows_for(4608, step * depth).tolist()}
    assert len(seen) > 4608 * 0.9


@pytest.mark.parametrize(("frames", "places"), [(48, 576), (21, 1560), (224, 256)])
def test_the_rows_cover_the_frames_and_the_places_in_them(frames, places):
    rows = sampling.rows_for(frames * places, 0)[16:-16]
    assert len(set((rows % places * 8 // places).tolist())) == 8
    assert len(set((rows // places * 8 // frames).tolist())) == 8


@pytest.mark.parametrize("seed", range(8))
def test_each_heads_error_is_its_own_whatever_the_call(measure, seed):
    pick = random.Random(seed).choice
    call = calls.make(
        pick([1, 50, 150]),
        pick([7, 130, 1100]),
        pick([24, 64]),
        ("float16", "bfloat16", "float32")[seed % 3],
        DEVICE,
        seed,
        batch=pick([1, 2]),
        kv_heads=pick([1, 2]),
        mask=(None, "causal", "key_padding", "causal_additive")[seed % 4],
    )
    call.v[0, 0] *= 300
    wrong_by = torch.rand(*call.q.shape[:2], 1, 1, generator=torch.Generator().manual_seed(seed))
    out = (exact(call) * (1 + wrong_by.to(DEVICE))).to(call.q.dtype)
    found = relative_errors(measure(out, call, seed)).cpu()
    torch.testing.assert_close(found.flatten(), wrong_by.flatten().double(), atol=0.006, rtol=0)


@pytest.mark.parametrize(("length", "turn"), [(100, 3), (2100, 70000)])
def test_both_ways_look_at_the_same_rows(measure, length, turn):
    call = calls.make(length, 16, 16, "float32", DEVICE, heads=1)
    out = exact(call)
    out[..., 0] += torch.arange(length, device=DEVICE)
    rows = measure(out, call, turn)[..., 0].flatten().round().long()
    assert rows.tolist() == sampling.rows_for(length, turn).tolist()


@pytest.mark.parametrize("mask", [None, "causal"])
@pytest.mark.parametrize("wrong", range(3))
def test_every_segment_is_judged_alone(measure, mask, wrong):
    call = calls.samples.random_varlen(replace(SEGMENTS, mask=mask), [70, 64, 130], DEVICE)
    call.v[:, :, 70:134] *= 300
    out = exact(call)
    out[0, 1, slice(*[0, 70, 134, 264][wrong : wrong + 2])] *= 1.2
    found = relative_errors(measure(out, call))[0]
    assert (found > 0.06).nonzero().tolist() == [[1, wrong]] and found.median() < 0.002


@pytest.mark.parametrize(
    ("dtype", "size"), [("bfloat16", 1e25), ("bfloat16", 1e-25), ("float16", 1e-3)]
)
def test_the_size_of_the_values_does_not_matter(measure, dtype, size):
    call = calls.make(32, dtype=dtype, device=DEVICE)
    call.v *= size
    right, wrong = (relative_errors(measure(exact(call) * x, call)) for x in (1, 1.2))
    assert right.max() < 0.006 and wrong.min() > 0.19


@pytest.mark.parametrize("size", [0, 1e-6])
def test_a_head_too_faint_for_its_dtype_condemns_no_exact_kernel(measure, size):
    call = calls.make(32, device=DEVICE)
    call.v *= size
    assert relative_errors(measure(exact(call), call)).max() < 0.002


@pytest.mark.skipif(DEVICE == "cpu", reason=skips.NO_GPU)
@pytest.mark.parametrize(("keys", "kv_heads"), [(8192, 4), (9001, 2)])
def test_torch_splits_long_keys_and_finds_the_same(monkeypatch, keys, kv_heads):
    call = calls.make(4096, keys, 128, "bfloat16", DEVICE, batch=2, heads=4, kv_heads=kv_heads)
    call.q *= 8
    split, splits = result_check._over_split_keys, []
    monkeypatch.setattr(
        result_check, "_over_split_keys", lambda *given: splits.append(given[1]) or split(*given)
    )
    out = sdpa.prepare(calls.signature(call))(call)
    assert relative_errors(in_torch(out, call)).max() < 0.005 and splits[0] > 1


@pytest.mark.usefixtures("runs_triton")
class TestRepair:
    @pytest.fixture
    def call(self):
        return calls.make(256, 100, 32, device=DEVICE, batch=2)

    def test_a_right_result_is_left_bit_for_bit(self, call):
        out = exact(call) * 1.05
        after, tally = repaired(out, call)
        assert torch.equal(after, out) and tally == [0, 0, 0, 0]

    @pytest.mark.parametrize(("rows", "factor"), [(slice(None), 1.1), (0, 1.5), (-1, 1.5)])
    def test_only_the_head_that_is_wrong_is_recomputed(self, call, rows, factor):
        out = exact(call) * 1.01
        others = out.clone()
        out[1, 0, rows] = exact(call)[1, 0, rows] * factor
        after, tally = repaired(out, call)
        assert calls.reference.relative_error(after[1, 0], exact(call)[1, 0]) < 1e-3
        after[1, 0] = others[1, 0]
        assert torch.equal(after, others) and tally[:3] == [1, 0, 0] and 60 < tally[3] <= 500

    @pytest.mark.parametrize("tolerance", [None, 0.06])
    def test_a_nan_in_a_row_that_is_not_sampled_is_mended_in_its_tile(self, call, tolerance):
        row = max(set(range(256)) - set(sampling.rows_for(256, 0).tolist()))
        out = exact(call) * 1.01
        out[0, 1, row, 5] = float("inf")
        after, tally = repaired(out, call, tolerance)
        torch.testing.assert_close(after[0, 1, row], exact(call)[0, 1, row], atol=1e-3, rtol=1e-3)
        assert torch.equal(after[:, :, :128], out[:, :, :128]) and tally[:3] == [0, 1, 0]

    def test_inputs_that_hold_nan_are_counted_apart(self, call):
        call.v[0, 0, 0, 0] = float("nan")
        assert repaired(exact(call), call)[1][:3] == [0, 0, 1]

    @pytest.mark.parametrize(("factor", "counts"), [(1.2, [1, 0, 0]), (float("nan"), [0, 1, 0])])
    def test_only_the_segment_that_is_wrong_is_recomputed(self, factor, counts):
        call = calls.samples.random_varlen(SEGMENTS, [70, 0, 3, 130], DEVICE)
        out = exact(call) * 1.01
        out[0, 1, 70:73] *= factor
        after, tally = repaired(out, call)
        assert calls.reference.relative_error(after[0, 1, 70:73], exact(call)[0, 1, 70:73]) < 1e-3
        after[0, 1, 70:73] = out[0, 1, 70:73] = 0
        assert torch.equal(after, out) and tally[:3] == counts

    def test_causal_segments_that_end_at_their_bottom_right(self):
        q, k, v = (x[0].transpose(0, 1) for x in calls.make(50, 90, 32, device=DEVICE).qkv)
        cuts = (
            torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in ([0, 30, 50], [0, 10, 90])
        )
        inputs = calls.pack.module("runtime.calls.describe")
        call = inputs.varlen_call((q, k, v), (*cuts, 30, 80), True, None, from_end=True)
        assert repaired(exact(call), call, 0.01)[1] == [0, 0, 0, 0]
        assert relative_errors(in_torch(exact(call), call)).max() < 0.002
