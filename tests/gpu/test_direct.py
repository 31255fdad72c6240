"""The real SageAttention and comfy-kitchen, called as packs and models call them."""

import importlib

import pytest
import torch
from attention_router.kernels.backends import own
from support import by_hand, calls, pack
from support.by_hand import error

unrouted = pack.module("kernels.call").unrouted


@pytest.fixture
def library(sage):
    return importlib.import_module("sageattention")


def inputs(*shape):
    return by_hand.randn(3, *shape, device="cuda").clone()


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_the_result_is_the_librarys_own(library, layout):
    q, k, v = inputs(2, 1024, 4, 128) if layout == "NHD" else inputs(2, 4, 1024, 128)
    ours, theirs = library.sageattn(q, k, v, layout), unrouted(library.sageattn, q, k, v, layout)
    assert ours.stride() == theirs.stride() and error(ours, theirs.double()) < 1e-3
    assert calls.counts() == {"sage": 1}


def test_a_channel_of_zeros_a_mask_and_a_wide_head(library):
    q, k, v = inputs(1, 1024, 2, 128)
    v[..., 3] = 0
    mask, wide = by_hand.randn(1024, 1024, device="cuda") > 0, inputs(1, 256, 1, 512)
    assert error(library.sageattn(q, k, v, "NHD"), by_hand.batched(q, k, v)) < 0.05
    masked = library.sageattn(q, k, v, "NHD", attn_mask=mask)
    assert error(masked, by_hand.batched(q, k, v, mask=mask)) < 1e-3
    assert error(library.sageattn(*wide, "NHD"), by_hand.batched(*wide)) < 1e-3


def test_every_named_variant_is_right_whichever_gpu_it_is_for(library):
    q, k, v = inputs(1, 1024, 2, 128)
    names = [name for name in vars(library) if name.startswith("sageattn_qk")]
    if not names:
        pytest.skip("SageAttention 1 has no named variants")
    for name in names:
        out = getattr(library, name)(q, k, v, "NHD", is_causal=True, qk_quant_gran="per_warp")
        assert error(out, by_hand.batched(q, k, v, causal=True)) < 0.06
    assert {row["function"] for row in calls.rows() if row["guarded"]} == set(names)


def test_varlen_with_huge_values_and_bad_offsets(library):
    q, k, v = inputs(1000, 2, 128).bfloat16()
    cuts = by_hand.offsets(463, 37, 400, device="cuda")
    for values in (v, v * 1e5):  # Sage rounds V to fp16
        out = library.sageattn_varlen(q, k, values, cuts, cuts, 463, 463)
        assert error(out, by_hand.varlen(q, k, values, cuts, cuts)) < 0.05
    bad = cuts * 10**5
    with pytest.raises(ValueError, match="has only 1000 tokens"):
        library.sageattn_varlen(q, k, v, bad, bad, 463, 463)
        calls.router().offsets.read(wait=True)  # on a busy GPU the error comes later
    torch.cuda.synchronize()


def test_compiled_with_inductor(library):
    q, k, v = inputs(1, 1024, 2, 128)
    attend = library.sageattn
    out = torch.compile(lambda q: attend(q * 1, k, v, "NHD") + 0, fullgraph=True)(q)
    assert error(out, by_hand.batched(q, k, v)) < 0.05 and calls.counts() == {"sage": 1}


class TinyVAE(torch.nn.Module):
    def forward(self, attend, *tensors):
        return attend(*tensors)


def test_comfy_kitchens_int8_attention_is_guarded_and_heeds_precision_exact(working):
    working("kitchen")
    calls.configure(never_slower=False)
    attend = importlib.import_module("comfy_kitchen").int8_attention
    q, k, v = inputs(1, 4, 2048, 128)
    mask = (torch.arange(2048, device="cuda") < 2000).expand(1, 1, 1, -1)
    ours, theirs = attend(q, k, v, scale=0.05), unrouted(attend, q, k, v, scale=0.05)
    assert ours.stride() == theirs.stride() and error(ours, theirs.double()) < 1e-3
    exact = calls.NATIVE(q, k, v).double()
    backend = "inductor" if own.can_compile() else "aot_eager"
    compiled = torch.compile(lambda q: attend(q * 1, k, v), fullgraph=True, backend=backend)
    assert error(compiled(q), exact) < 0.05
    assert calls.counts() == {"kitchen": 2}
    assert {(row["function"], row["guarded"]) for row in calls.rows()} == {("int8_attention", True)}
    assert error(attend(q, k, v, attn_mask=mask), calls.NATIVE(q, k, v, mask).double()) < 0.05
    calls.next_prompt()
    assert error(TinyVAE()(attend, q, k, v), unrouted(attend, q, k, v).double()) < 1e-3
    calls.configure(precision="exact")
    assert error(attend(q, k, v), exact) < 1e-3 and calls.counts() == {"kitchen": 1, "sdpa": 1}
