"""One part of a call is right whatever the other parts hold, with no guard above the kernel."""

from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from attention_router.kernels.call import Sparsity
from support import by_hand, calls, neighbours, pack

pytest.importorskip("triton", minversion="3.3")
pytestmark = pytest.mark.usefixtures("runs_triton")
int8, sparse = (
    pack.module("kernels.triton_kernels.int8"),
    pack.module("kernels.triton_kernels.sparse"),
)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_GPU = DEVICE == "cuda"
TOKENS = 4100 if ON_GPU else 60
LIMITS = {"fp16": 0.018, "int8": 0.025, "fp8": 0.048}


@pytest.fixture(params=LIMITS)
def values(request):
    if request.param == "fp8" and ON_GPU and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    return request.param


def cases(part, values, few):
    """On a GPU, each harm alone. The interpreter is slow, so there the variants share out the
    kinds of harm, and each is done to Q, K and V at once."""
    harms, turn = neighbours.harms_for(part), list(LIMITS).index(values)
    sets = [[harm] for harm in harms]
    if not ON_GPU:
        kinds = list(dict.fromkeys(kind for _, kind in harms))
        kinds = (kinds * 3)[turn * few :][:few]
        sets = [[harm for harm in harms if harm[1] == kind] for kind in kinds]
    for seed, chosen in enumerate(sets, 100 * turn):
        yield neighbours.case(seed, DEVICE, TOKENS, part, chosen)


def assert_right(attend, case, limit):
    assert case.error(attend(case.call)) <= limit, case.about


@pytest.mark.parametrize("part", neighbours.PARTS)
def test_int8(values, part):
    for case in cases(part, values, few=3 if part in ("segment", "masked keys") else 2):
        assert_right(partial(int8.attend, values=values), case, LIMITS[values])


@pytest.mark.parametrize(
    ("values", "part"),
    [("fp16", "grouped head"), ("int8", "item"), ("fp8", "head")],
    indirect=["values"],
)
def test_sparse_with_every_block(values, part):
    for each in ("item", "head", "grouped head") if ON_GPU else (part,):
        for case in cases(each, values, few=1):
            assert_right(
                partial(sparse.attend, sparsity=Sparsity(1.0, values)), case, LIMITS[values]
            )


def test_a_head_does_not_set_the_balance_of_another_that_shares_its_keys():
    case = neighbours.case(1, DEVICE, TOKENS, "grouped head", [("q", "one loud channel")], 128)
    assert_right(partial(int8.attend, values="fp16"), case, LIMITS["fp16"])


def test_the_exact_kernel_skips_no_key_whose_score_makes_up_for_its_bias():
    call = calls.make(512, 768, 16, heads=1, device=DEVICE)
    mask = call.q.new_zeros(1, 1, 1, 768)
    mask[..., 512:] = -1e4
    call.q[0, 0, -1, 0], call.k[0, 0, 600, 0] = 200, 240
    out = pack.module("kernels.triton_kernels").attend(calls.with_bias(call, mask))
    assert torch.equal(out[0, 0, -1], call.v[0, 0, 600])


def rounding_like_sage(q, k, v, q_offsets, k_offsets, *_, is_causal, sm_scale, smooth_k=True):
    """It takes one mean of all the keys, and rounds each segment's to eight bits."""
    k = (k - k.mean(0) if smooth_k else k).float()
    for first, end in pairwise(k_offsets.tolist()):
        step = k[first:end].abs().max() / 127
        k[first:end] = (k[first:end] / step).round() * step
    q, k, v, q_offsets, k_offsets = (x.cpu() for x in (q, k, v, q_offsets, k_offsets))
    out = by_hand.varlen(q, k, v, q_offsets, k_offsets, causal=is_causal, scale=sm_scale)
    return out.to(DEVICE, q.dtype)


@pytest.mark.parametrize("harm", neighbours.HARMS)
def test_sage_centres_each_segment_s_keys_on_their_own_mean(harm, monkeypatch):
    sage = pack.module("kernels.backends.sage")
    monkeypatch.setattr(sage, "core", lambda: SimpleNamespace(sageattn_varlen=rounding_like_sage))
    case = neighbours.case(len(harm), DEVICE, 200, "segment", [("k", harm)])
    for call in case.call, case.calm:
        call.k[case.quiet] -= 20
    assert_right(sage._attend_varlen, case, 0.02)


def test_a_segment_keeps_its_own_balance_and_means():
    case = neighbours.case(1, DEVICE, TOKENS, "segment", [("k", "one loud channel")])
    for call in case.call, case.calm:
        call.k[case.quiet][..., 5] *= 100
        call.q[case.quiet][..., 5] /= 100
        call.k[case.quiet][..., 9] += 100
    assert_right(partial(int8.attend, values="fp16"), case, LIMITS["fp16"])


def test_heads_that_share_keys_do_not_spoil_their_order_for_each_other():
    call = calls.like_video(16_000 if ON_GPU else 900, heads=3, kv_heads=1, device=DEVICE)
    case = neighbours.Case(call.with_copied_inputs(), (slice(1), slice(1), slice(None)), call, "")
    neighbours.HARMS["one loud channel"](case.call.q[:, 1])
    neighbours.HARMS["nan"](case.call.q[:, 2])
    # The order is shared, so it suits this head less well. With no regard to it, the error is 0.8.
    assert_right(partial(sparse.attend, sparsity=Sparsity(0.5, "fp16")), case, 0.2)
