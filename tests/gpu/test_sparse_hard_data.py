"""`sparse` at a fixed share on hard data, where only a GPU is quick enough for real lengths."""

import pytest
from attention_router.kernels.call import Sparsity
from support import calls, pack

HARD = {
    "one loud channel of K": lambda q, k: k[..., 3].mul_(40),
    "constant queries": lambda q, k: q.fill_(0.5),
}


@pytest.mark.parametrize("harm", HARD)
def test_a_fixed_share_holds_its_error(harm):
    # One head's error varies twofold with the seed.
    call = calls.like_video(16_000, topics=30, heads=12, dtype="bfloat16", device="cuda")
    HARD[harm](call.q, call.k)
    out = pack.module("kernels.triton_kernels.sparse").attend(call, Sparsity(0.15, "int8"))
    exact = calls.NATIVE(*(x.float() for x in call.qkv))
    assert (out - exact).norm() < 0.05 * exact.norm()
