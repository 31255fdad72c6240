"""Packs that call SageAttention or flash-attn themselves. Real Sage is in gpu/test_direct.py."""

import functools
import importlib
import inspect
import itertools
import sys
import types

import pytest
import torch
from support import by_hand, calls, described, libraries, pack
from support.by_hand import error, offsets, randn
from support.reasons import say, values

public = pack.load()
Q, K, V = randn(3, 2, 40, 4, 64)  # each is (batch, tokens, heads, head_dim)
EXACT = by_hand.batched(Q, K, V)
BY_THE_CALL = say("who.library", caller=say("who.in_pack", function="sageattn", pack="patches"))


@pytest.fixture(autouse=True)
def stand_ins():
    with libraries.standing_in():
        yield


@pytest.fixture
def sage():
    libraries.start()
    return importlib.import_module("sageattention")


@pytest.fixture
def flash():
    libraries.start()
    return importlib.import_module("flash_attn")


def seen(*keys):
    return [tuple(row[key] for key in keys) for row in calls.rows()]


def is_sages(out, exact=EXACT):
    return 0.008 < error(out, exact) < 0.012


def test_every_way_of_holding_the_function_is_routed_and_restored():
    from sageattention import sageattn as early

    def in_a_closure(function=early):
        return lambda *inputs: function(*inputs, "NHD")

    @torch.library.custom_op("tests::sage", mutates_args=())
    def operator(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return early(q, k, v, attn_mask=None, dropout_p=0.0, tensor_layout="NHD")

    holders = [in_a_closure(), functools.partial(early, tensor_layout="NHD"), operator]
    code, signature, finders = early.__code__, inspect.signature(early), list(sys.meta_path)
    libraries.start()
    assert inspect.signature(early) == signature
    assert all(is_sages(holder(Q, K, V)) for holder in holders)
    assert seen("function", "pack", "requested", "backend", "decided_by", "count") == [
        (
            "sageattn",
            "patches",
            "sage",
            "sage",
            BY_THE_CALL,
            3,
        )
    ]
    public.uninstall()
    assert early.__code__ is code and not vars(early) and sys.meta_path == finders
    assert is_sages(holders[0](Q, K, V)) and calls.counts() == {"sage": 3}


@pytest.mark.parametrize("fault", ["nan", RuntimeError("SM89 kernel is not available")], ids=str)
@pytest.mark.parametrize("kind", ["dense", "varlen"])
def test_a_failing_sage_is_replaced_and_demoted(sage, fault, kind):
    sage.core.FAULT.append(fault)
    cuts = offsets(40, 40)
    for _ in range(2):
        if kind == "dense":
            out = sage.sageattn(Q, K, V, "NHD")
        else:
            inputs = (x.flatten(0, 1) for x in (Q, K, V))
            out = sage.sageattn_varlen(*inputs, cuts, cuts, 40, 40).view(Q.shape)
        assert error(out, EXACT) < 0.002 or calls.counts().get("sage_fp16_cuda")
    assert "sage" not in calls.counts() and calls.demotions()[0].backend == "sage"


def test_a_selector_outranks_the_library_and_comfy_leaves_it(sage):
    with public.use("sdpa", "error"):
        assert error(sage.sageattn(Q, K, V, "NHD"), EXACT) < 0.002
    assert sage.core.RAN == []
    calls.configure(backend="sdpa", precision="exact")
    with public.use("comfy"):
        assert is_sages(sage.sageattn(Q, K, V, "NHD"))
    assert seen("backend", "decided_by") == [
        ("sdpa", say("who.use")),
        ("sage", BY_THE_CALL),
    ]


@pytest.mark.parametrize("backend", ["sage", "sdpa"])
@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_the_result_has_the_librarys_layout_and_dtype(sage, backend, layout):
    inputs = [x if layout == "NHD" else x.transpose(1, 2) for x in (Q, K[:, :, :2], V[:, :, :2])]
    with public.use(backend), torch.autocast("cpu", torch.bfloat16):
        out = sage.sageattn(*inputs, layout, True, 0.1)
    exact = by_hand.batched(Q, K[:, :, :2], V[:, :, :2], causal=True, scale=0.1)
    assert out.is_contiguous() and out.dtype == Q.dtype and calls.counts() == {backend: 1}
    assert error(out if layout == "NHD" else out.transpose(1, 2), exact) < 0.012


@pytest.mark.parametrize(("dtype", "head_dim"), [(torch.float32, 64), (torch.float16, 512)])
def test_a_call_that_would_crash_sage_runs_exactly(sage, dtype, head_dim):
    q = randn(1, 9, 2, head_dim, dtype=dtype)
    assert error(sage.sageattn(q, q, q, "NHD"), by_hand.batched(q, q, q)) < 0.002
    assert calls.counts() == {"sdpa": 1} and not calls.demotions()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1, 40), (40, 40)], ids=["keys", "dense"])
def test_a_mask_that_sage_would_drop_is_honoured(sage, shape, causal):
    mask = randn(*shape) > -0.5
    mask[..., 0] = True
    out = sage.sageattn(Q, K, V, "NHD", causal, attn_mask=mask)
    assert error(out, by_hand.batched(Q, K, V, causal=causal, mask=mask.view(-1, 40))) < 0.012
    assert calls.counts() == {"sage" if len(shape) == 4 and not causal else "sdpa": 1}


@pytest.mark.parametrize("backend", ["comfy", "sdpa"])
@pytest.mark.parametrize("dtype", ["bool", "float16", "bfloat16", "float32", "float64"])
def test_causality_holds_beside_a_mask_of_every_shape_that_broadcasts(sage, dtype, backend):
    full = itertools.product((1,), (1, 2), (1, 4), (1, 40), (1, 40))
    for shape in sorted({each[start:] for each in full for start in range(6)}):
        kept = randn(*shape) > -0.5 if shape[-1:] == (40,) else torch.ones(shape, dtype=torch.bool)
        kept.view(-1, *shape[-1:] or (1,))[:, 0] = True
        mask = kept if dtype == "bool" else kept.double().log().to(getattr(torch, dtype))
        with public.use(backend):
            out = sage.sageattn(Q, K, V, "NHD", True, attn_mask=mask)
        items = zip(Q, K, V, kept.expand(1, 2, 4, 40, 40)[0], strict=True)
        exact = [by_hand.attend(*qkv, causal=True, mask=own) for *qkv, own in items]
        assert error(out, torch.stack(exact)) < 0.012, shape


@pytest.mark.parametrize("causal", [False, True])
def test_a_mask_that_is_a_parameter_is_honoured(sage, causal):
    kept = (randn(40, 40) > 0) | torch.eye(40, dtype=torch.bool)
    mask = torch.nn.Parameter(kept.half().log())
    out = sage.sageattn(Q, K, V, "NHD", causal, attn_mask=mask)
    assert error(out, by_hand.batched(Q, K, V, causal=causal, mask=kept)) < 0.002


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", [(7, 7), (7, 40), (40, 7), (7, 1), (3, 1, 40, 40)], ids=str)
def test_a_mask_that_fits_nothing_is_ignored_as_before_and_reported(sage, shape, causal):
    out = sage.sageattn(Q, K, V, "NHD", causal, attn_mask=torch.ones(shape, dtype=torch.bool))
    assert is_sages(out, by_hand.batched(Q, K, V, causal=causal))
    assert seen("backend", "guarded") == [("sage", False)]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64], ids=str)
@pytest.mark.parametrize("shape", [(40, 1), (40, 40)], ids=str)
def test_causality_holds_beside_an_integer_mask(sage, shape, dtype):
    out = sage.sageattn(Q, K, V, "NHD", True, attn_mask=torch.ones(shape, dtype=dtype))
    assert is_sages(out, by_hand.batched(Q, K, V, causal=True))


def test_a_variant_runs_with_its_callers_options(sage):
    sage.sageattn_qk_int8_pv_fp8_cuda(Q, K, V, "NHD", qk_quant_gran="per_warp")
    sage.sageattn_qk_int8_pv_fp16_cuda(Q, K, V, tensor_layout="NHD", pv_accum_dtype="fp16")
    assert sage.core.RAN == [
        ("fp8", {"grain": "per_warp", "sums": "fp32+fp16"}),
        ("fp16", {"sums": "fp16"}),
    ]
    assert calls.counts() == {"sage_fp8": 1, "sage_fp16_cuda": 1} and not calls.notes()


def test_a_variant_for_another_gpu_is_not_run():
    libraries.start(arch=86)
    from sageattention import core

    assert error(core.sageattn_qk_int8_pv_fp8_cuda(Q, K, V, "NHD"), EXACT) < 0.002
    assert core.RAN == [] and values(calls.rows(), "refusal.arch_old")["least"] == 89


def test_sage_3_keeps_its_option_and_no_longer_alters_k():
    libraries.start(arch=120)
    import sageattn3

    q, k, v = (x.transpose(1, 2).clone() for x in (Q, K + 1, V))
    out = sageattn3.sageattn3_blackwell(q, k, v, per_block_mean=False)
    assert error(out.transpose(1, 2), EXACT) < 0.005 and torch.equal(k.transpose(1, 2), K + 1)
    assert sageattn3.RAN == [False] and calls.counts() == {"sage3": 1}


def test_one_token_decoding_is_not_worth_a_guarded_sage(sage):
    sage.sageattn(Q[:, :1], K, V, "NHD")
    calls.configure(never_slower=False)
    sage.sageattn(Q[:, :1], K, V, "NHD")
    assert calls.counts() == {"sdpa": 1, "sage": 1}


def test_sage_varlen_leaves_no_row_unwritten(sage):
    q, k, v = (x.flatten(0, 1) for x in (Q, K, V))
    cu_q, cu_k = offsets(30, 0, 20), offsets(10, 5, 65)
    out = sage.sageattn_varlen(q, k, v, cu_q, cu_k, 30, 65, False, 0.1)
    assert is_sages(out, by_hand.varlen(q, k, v, cu_q, cu_k, scale=0.1))
    assert seen("backend", "mask", "batch", "kv_len") == [("sage", "varlen", 3, 65)]


@pytest.mark.parametrize("backend", ["flash", "sdpa"])
@pytest.mark.parametrize("lengths", [(40, 40), (7, 40), (40, 7), (1, 40)], ids=str)
def test_flashs_causal_mask_ends_at_the_bottom_right(flash, backend, lengths):
    q, k, v = Q[:, : lengths[0]], K[:, : lengths[1]], V[:, : lengths[1]]
    with public.use(backend, "error"):
        out = flash.flash_attn_func(q, k, v, 0.0, 0.2, True, window_size=[-1, -1])
    assert error(out, by_hand.batched(q, k, v, causal=True, from_end=True, scale=0.2)) < 0.002
    assert calls.counts() == {backend: 1} and len(flash.RAN) == (backend == "flash")


def test_flashs_packed_and_varlen_functions(flash):
    assert error(flash.flash_attn_qkvpacked_func(torch.stack((Q, K, V), 2)), EXACT) < 0.002
    given = dict(zip("qkv", (x.flatten(0, 1) for x in (Q, K, V)), strict=True))
    cuts = {"cu_seqlens_q": offsets(30, 50), "cu_seqlens_k": offsets(60, 20)}
    out = flash.flash_attn_varlen_func(
        **given, **cuts, max_seqlen_q=50, max_seqlen_k=60, causal=True, deterministic=True
    )
    exact = by_hand.varlen(*given.values(), *cuts.values(), causal=True, from_end=True)
    assert error(out, exact) < 0.002 and calls.counts() == {"flash": 2}


def test_what_the_router_cannot_honour_passes_through_and_is_not_all_clear(sage):
    import flash_attn

    cuts, flat = offsets(80), Q.flatten(0, 1)
    with public.use("sdpa"):
        assert sage.sageattn(Q, K, V, "NHD", return_lse=True)[1] == "lse"
    windowed = flash_attn.flash_attn_func(Q, K, V, window_size=(3, 3))
    flash_attn.flash_attn_varlen_func(flat, K, V, cuts, cuts, 80, 80, block_table=cuts)
    flash_attn.flash_attn_with_kvcache(Q, K, V)
    flash_attn.flash_attn_func(Q, K, V, dropout_p=0.1)
    assert flash_attn.flash_attn_func(Q.clone().requires_grad_(), K, V).requires_grad
    assert error(windowed, by_hand.batched(Q, K, V, window=(3, 3))) < 0.002
    assert [(row["guarded"], row["reasons"][0]) for row in calls.rows()] == [
        (False, say("route.library_option", option="return_lse")),
        (False, say("route.library_option", option="window_size")),
        (False, say("route.library_option", option="block_table")),
        (False, say("route.library_cache")),
        (False, say("route.library_option", option="dropout_p")),
        (False, say("irregular.gradients")),
    ]
    found = [finding["id"].split(":")[0] for finding in calls.live_report()["findings"]]
    assert found.count("unseen") == 4 and "selector-lost" in found
    with public.use("sdpa", "error"), pytest.raises(public.UnsupportedAttention, match="lse"):
        sage.sageattn(Q, K, V, "NHD", return_lse=True)


def test_on_another_vendors_gpu_the_library_runs_as_before():
    libraries.described.start(kind="rocm")
    import sageattention

    assert is_sages(sageattention.sageattn(Q, K, V, "NHD"))
    assert seen("backend", "guarded") == [("sage", False)]


def test_private_kernels_are_named_but_not_when_sage_itself_uses_them(sage):
    sage.sageattn(Q, K, V, "NHD")
    assert calls.live_report()["findings"] == []
    sage.core.per_thread_int8_triton(Q, K)
    (finding,) = calls.live_report()["findings"]
    assert finding["severity"] == "warning"
    assert values(finding, "hook.unseen_in_pack").items() >= {
        ("pack", "patches"),
        ("what", say("who.private_sage")),
    }


def test_a_function_that_cannot_be_redirected_is_named(sage):
    sage.sageattn = functools.partial(sage.core.sageattn)
    public.install()
    assert [note.id for note in calls.notes()] == ["unseen:sageattention.sageattn"]


@pytest.mark.parametrize(
    ("inputs", "text"),
    [
        ((Q, K[:, :, :3], V[:, :, :3]), "4 heads, which is no multiple of k's 3"),
        ((Q, K, V[:, :9]), "does not match"),
        ((Q, K[:1], V[:1]), "batch is 2 in q, but 1 in k"),
        ((Q, K[..., :8], V), "head_dim is 64 in q, but 8 in k"),
        ((Q, K.float(), V), "need one floating-point dtype"),
    ],
)
def test_bad_input_gets_a_clear_error_and_reaches_no_kernel(sage, inputs, text):
    with pytest.raises(ValueError, match=text):
        sage.sageattn(*inputs, "NHD")
    assert sage.core.RAN == []


def test_arguments_that_do_not_fit_get_the_librarys_own_error(flash):
    for arguments in ({"q": Q}, {"q": Q, "k": K, "v": V, "scale": 1.0}):
        with pytest.raises(TypeError, match="flash_attn_func"):
            flash.flash_attn_func(**arguments)


def test_in_a_compiled_graph_the_call_is_still_guarded_and_governed(sage):
    attend, cuts = sage.sageattn_qk_int8_pv_fp8_cuda, offsets(80)

    def model(q, k, v):
        dense = attend(q, k, v, tensor_layout="NHD", pv_accum_dtype="fp32")
        packed = (x.flatten(0, 1) for x in (q, k, v))
        return dense, sage.sageattn_varlen(*packed, cuts, cuts, 80, 80)

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert is_sages(compiled(Q, K, V)[0]) and sage.core.RAN[0][1]["sums"] == "fp32"
    with public.use("sdpa"):
        assert error(compiled(Q, K, V)[0], EXACT) < 0.002
    sage.core.FAULT.append("nan")
    assert all(out.isfinite().all() for out in compiled(Q, K, V))


@pytest.mark.parametrize("installed_first", [False, True])
def test_a_compiled_call_goes_on_working_as_the_router_comes_and_goes(
    sage, monkeypatch, installed_first
):
    def kernel(name, q, *_, **__):  # one that the compiler can trace
        return q * 2

    def model(x):
        return sage.sageattn(x, x, x, is_causal=True)

    monkeypatch.setattr(sage.core, "_kernel", kernel)
    torch.compiler.reset()
    # With its own globals, where the compiler pins modules that each test here loads anew.
    own = {"__name__": __name__, "__builtins__": __builtins__}
    model = types.FunctionType(model.__code__, own, closure=model.__closure__)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for turn, tokens in enumerate((8, 9, 9, 8)):
        is_installed = installed_first == (turn % 2 == 0)
        public.install() if is_installed else public.uninstall()
        x = Q[:, :tokens]
        with public.use("sdpa"):
            out = compiled(x.transpose(1, 2)).transpose(1, 2)
        assert error(out, by_hand.batched(x, x, x, causal=True) if is_installed else x * 2) < 0.002


def test_every_kind_of_parameter_reaches_the_library_as_it_was_given(sage):
    closed_over = object()

    def sageattn(q, /, k, v=None, *more, return_lse=False, named=3, **others):
        return q, k, v, more, return_lse, named, others, closed_over

    sage.sageattn, signature = sageattn, inspect.signature(sageattn)
    given = [((1, 2), {}), ((1,), {"k": 2, "q": 0}), ((1, 2, 3, 4), {"named": 5, "other": 6})]
    expected, code = [sageattn(*args, **kwargs) for args, kwargs in given], sageattn.__code__
    public.install()
    assert sageattn.__code__ is not code and inspect.signature(sageattn) == signature
    assert [sageattn(*args, **kwargs) for args, kwargs in given] == expected


def test_under_precision_exact_the_report_says_that_a_packs_own_sage_ran(sage):
    calls.configure(precision="exact")
    assert is_sages(sage.sageattn(Q, K, V, "NHD"))
    (finding,) = [each for each in calls.live_report()["findings"] if "not-exact" in each["id"]]
    assert finding["severity"] == "warning" and "sageattn in patches" in str(finding["summary"])


def test_on_another_vendors_gpu_a_library_that_raises_is_replaced():
    described.start([], kind="rocm")
    sage = importlib.import_module("sageattention")
    assert is_sages(sage.sageattn(Q, K, V, "NHD"))
    sage.core.FAULT.append(RuntimeError("invalid device function"))
    assert error(sage.sageattn(Q, K, V, "NHD"), EXACT) < 0.002
    assert calls.counts() == {"sage": 1, "sdpa": 1} and calls.live_report()["repairs"]
