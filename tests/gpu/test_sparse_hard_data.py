"""`sparse` at a fixed share on hard data, where only a GPU is quick enough for real lengths."""

import pytest
from attention_router.kernels.call import Sparsity
from support import calls, pack

HARD = {
    "one loud channel of K": (lambda q, k: k[..., 3].mul_(40), 0.04),
    "constant queries": (lambda q, k: q.fill_(0.5), 0.05),
}


@pytest.mark.parametrize("harm", HARD)
def test_a_fixed_share_holds_its_error(harm):
    call, (spoil, most) = calls.like_video(16_000, 30, dtype="bfloat16", device="cuda"), HARD[harm]
    spoil(call.q, call.k)
    out = pack.module("kernels.triton_kernels.sparse").attend(call, Sparsity(0.15, "int8"))
    assert calls.error(out, call, 16_000) < most
