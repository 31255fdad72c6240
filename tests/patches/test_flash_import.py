"""provide_flash_attn. This file counts as a pack, since pip did not install it."""

import builtins
import importlib
import importlib.metadata
import importlib.util
import json
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from support import by_hand, calls, libraries, pack, skips
from support.by_hand import error, offsets, randn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Q, K, V = randn(3, 2, 40, 4, 32, device=DEVICE)
pytestmark = pytest.mark.skipif(
    bool(importlib.util.find_spec("flash_attn")), reason="a real flash-attn is installed"
)


@pytest.fixture
def shim():
    calls.configure(provide_flash_attn=True)
    pack.load().install()


def test_it_is_off_by_default_and_goes_with_uninstall(public):
    before = builtins.__import__, importlib.import_module
    with pytest.raises(ImportError):
        import flash_attn
    calls.configure(provide_flash_attn=True)
    public.install()
    import flash_attn.bert_padding
    import flash_attn_2_cuda  # noqa: F401

    assert flash_attn.bert_padding is importlib.import_module("flash_attn.bert_padding")
    assert importlib.util.find_spec("flash_attn") and "flash_attn" not in sys.modules
    assert importlib.metadata.version("flash-attn") == flash_attn.__version__
    with pytest.raises(ImportError, match="stand-in for flash_attn lacks it"):
        import flash_attn.ops.fused_dense
    public.uninstall()
    assert (builtins.__import__, importlib.import_module) == before
    assert importlib.util.find_spec("flash_attn") is None


def test_a_working_install_wins(shim):
    with libraries.standing_in():
        import flash_attn

        assert flash_attn.RAN == []


def test_a_broken_install_and_a_planted_stub_do_not(shim, tmp_path, monkeypatch):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text("raise ImportError('DLL load failed')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "flash_attn", types.ModuleType("flash_attn"))
    from flash_attn import flash_attn_func

    assert error(flash_attn_func(Q, K, V), by_hand.batched(Q, K, V)) < 2e-3


OPTIONS = {
    "plain": ({}, {}),
    "causal": ({"causal": True, "softmax_scale": 0.1}, {"causal": True, "scale": 0.1}),
    "window": ({"window_size": (5, 2)}, {"window": (5, 2)}),
    "causal window": ({"window_size": (5, 5), "causal": True}, {"window": (5, 5), "causal": True}),
    "softcap": ({"softcap": 1.5}, {"softcap": 1.5}),
    "alibi": ({"alibi_slopes": (slopes := torch.rand(4, device=DEVICE))}, {"slopes": slopes}),
}


@pytest.mark.parametrize(("given", "meant"), OPTIONS.values(), ids=OPTIONS)
def test_the_six_functions(shim, given, meant, monkeypatch):
    import flash_attn as fa

    monkeypatch.setattr(pack.module("kernels.flash_shim.by_definition"), "SCORES_AT_ONCE", 1)
    meant = {**meant, "from_end": True}
    few, kv, qkv = Q[:, :9], torch.stack((K, V), 2)[:, :, :, :2], torch.stack((Q, K, V), 2)
    q, flat, cu_q, cu_k = Q.flatten(0, 1), kv.flatten(0, 1), offsets(50, 30), offsets(20, 60)
    grouped = by_hand.varlen(q, *flat.unbind(1), cu_q, cu_k, **meant)
    pairs = [
        (
            fa.flash_attn_func(Q, *kv[:, :9].unbind(2), **given),
            by_hand.batched(Q, *kv[:, :9].unbind(2), **meant),
        ),
        (
            fa.flash_attn_kvpacked_func(few, kv, **given),
            by_hand.batched(few, *kv.unbind(2), **meant),
        ),
        (fa.flash_attn_qkvpacked_func(qkv, **given), by_hand.batched(Q, K, V, **meant)),
        (fa.flash_attn_varlen_func(q, *flat.unbind(1), cu_q, cu_k, 50, 60, **given), grouped),
        (fa.flash_attn_varlen_kvpacked_func(q, flat, cu_q, cu_k, 50, 60, **given), grouped),
        (
            fa.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), cu_q, 50, **given),
            by_hand.varlen(*qkv.flatten(0, 1).unbind(1), cu_q, cu_q, **meant),
        ),
    ]
    assert max(error(*pair) for pair in pairs) < 2e-3
    assert calls.counts() == {"sdpa": 6} and len({row["function"] for row in calls.rows()}) == 6


@pytest.mark.parametrize("autocast", [False, True], ids=["", "autocast"])
@pytest.mark.parametrize("slopes_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("lengths", [(1024, 77), (4096, 512)], ids=str)
def test_alibi_keeps_its_bits_far_from_the_diagonal(shim, lengths, slopes_dtype, autocast):
    from flash_attn import flash_attn_func

    q = randn(1, lengths[0], 2, 16, dtype=torch.bfloat16, device=DEVICE)
    k, v = randn(2, 1, lengths[1], 2, 16, dtype=torch.bfloat16, device=DEVICE, seed=1)
    slopes = torch.tensor([0.7, 0.09], device=DEVICE).to(slopes_dtype)
    with torch.autocast(DEVICE, torch.bfloat16, autocast):
        out = flash_attn_func(q, k, v, alibi_slopes=slopes)
    assert error(out, by_hand.batched(q, k, v, from_end=True, slopes=slopes.double())) < 3e-3


@pytest.mark.parametrize("name", ["softcap", "window"])
def test_autocast_takes_no_bits_from_large_scores(shim, name):
    from flash_attn import flash_attn_func

    given, meant = OPTIONS[name] if name == "window" else [{"softcap": 50.0}] * 2
    with torch.autocast(DEVICE, torch.bfloat16):
        out = flash_attn_func(Q * 8, K, V, **given)
    assert out.dtype == Q.dtype and error(out, by_hand.batched(Q * 8, K, V, **meant)) < 1e-3


@pytest.mark.parametrize(("given", "meant"), OPTIONS.values(), ids=OPTIONS)
def test_the_log_sum_exp_from_each_function_that_gives_it(shim, given, meant, monkeypatch):
    from flash_attn import flash_attn_interface as fa

    monkeypatch.setattr(pack.module("kernels.flash_shim.by_definition"), "SCORES_AT_ONCE", 1)
    k, v, meant = K[:, :25, :2], V[:, :25, :2], {**meant, "from_end": True}
    sums = torch.stack([by_hand.scores(*x, **meant).logsumexp(-1) for x in zip(Q, k, strict=True)])
    sums = sums.float().masked_fill(sums.isinf(), float("inf"))
    exact = by_hand.batched(Q, k, v, **meant)
    private = {"dropout_p": 0.0, "softmax_scale": 32**-0.5, "causal": False, "softcap": 0.0}
    private |= {"alibi_slopes": None, "return_softmax": False, **given}
    private["window_size_left"], private["window_size_right"] = private.pop("window_size", (-1, -1))
    packed = *(x.flatten(0, 1) for x in (Q, k, v)), offsets(40, 40), offsets(25, 25), 40, 25
    results = [
        fa._flash_attn_forward(Q, k, v, **private),
        fa.flash_attn_func(Q, k, v, **given, return_attn_probs=True),
        fa._flash_attn_varlen_forward(*packed, **private),
        fa.flash_attn_varlen_func(*packed, **given, return_attn_probs=True),
    ]
    assert [len(result) for result in results] == [4, 3, 4, 3]
    for out, found, *_ in results:
        expected = sums if out.ndim == 4 else sums.transpose(0, 1).flatten(1)
        torch.testing.assert_close(found, expected)
        assert error(out.reshape(Q.shape), exact) < 2e-3


def test_gradients_pass_through_alibi_and_a_soft_cap(shim):
    from flash_attn import flash_attn_func

    q = Q.float().requires_grad_()
    ours = flash_attn_func(q, K.float(), V.float(), causal=True, softcap=2.0, alibi_slopes=slopes)
    exact = by_hand.batched(q, K, V, causal=True, softcap=2.0, slopes=slopes)
    assert error(*(torch.autograd.grad(x.square().sum(), q)[0] for x in (ours, exact))) < 1e-4


@pytest.mark.parametrize("version", ["2.1.0", "2.8.3", "2.8.4", "2.10", "3.0.0", "new"])
def test_a_probe_of_the_version_is_answered_for_2_8_3(shim, version):
    pytest.importorskip("transformers")
    from transformers.utils import (
        is_flash_attn_3_available,
        is_flash_attn_greater_or_equal,
        is_flash_attn_greater_or_equal_2_10,
    )

    answer = is_flash_attn_greater_or_equal(library_version=version)
    assert answer == (version in ("2.1.0", "2.8.3"))
    assert is_flash_attn_greater_or_equal_2_10() and not is_flash_attn_3_available()


def test_what_it_cannot_do_says_so(shim):
    import flash_attn

    with pytest.raises(NotImplementedError, match="no return_attn_probs with dropout"):
        flash_attn.flash_attn_func(Q, K, V, 0.1, return_attn_probs=True)
    private, flat, cuts = flash_attn.flash_attn_interface, Q[0], offsets(40)
    for name in ("block_table", "leftpad_k", "seqused_k"):
        with pytest.raises(NotImplementedError, match=f"no {name}"):
            private._flash_attn_varlen_forward(
                flat, flat, flat, cuts, cuts, 40, 40, 0.0, 1.0, False, **{name: cuts}
            )
    with pytest.raises(NotImplementedError, match="no _flash_attn_backward"):
        private._flash_attn_backward(Q, Q, K, V)
    with pytest.raises(NotImplementedError, match="no flash_attn_with_kvcache"):
        flash_attn.flash_attn_with_kvcache(Q, K, V)


def test_padding_helpers(shim):
    from flash_attn import bert_padding as padding

    states, mask = torch.arange(8.0).view(2, 4, 1), torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]])
    tokens, indices, cuts, longest, used = padding.unpad_input(states, mask)
    assert tokens[:, 0].tolist() == indices.tolist() == [0, 1, 5, 6, 7]
    assert (cuts.tolist(), cuts.dtype, longest, used.tolist()) == (
        [0, 2, 5],
        torch.int32,
        3,
        [2, 3],
    )
    assert torch.equal(padding.pad_input(tokens, indices, 2, 4), states * mask[..., None])
    assert torch.equal(padding.index_first_axis(states.flatten(0, 1), indices), tokens)
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    _, indices, cuts, longest = padding.unpad_input_for_concatenated_sequences(states, lengths)
    assert (indices.tolist(), cuts.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_turns_each_pair_by_its_angle(shim, interleaved):
    from flash_attn.layers.rotary import apply_rotary_emb

    x, angles = randn(2, 5, 3, 10, dtype=torch.float32), randn(7, 4, dtype=torch.float32)
    out = apply_rotary_emb(x, angles.cos(), angles.sin(), interleaved, seqlen_offsets=2)
    parts = (slice(0, 8, 2), slice(1, 8, 2)) if interleaved else (slice(0, 4), slice(4, 8))
    before, after = (torch.complex(*(each[..., part] for part in parts)) for each in (x, out))
    torch.testing.assert_close(after, before * torch.exp(1j * angles[2:, None]))
    packed = apply_rotary_emb(
        x.flatten(0, 1), angles.cos(), angles.sin(), interleaved, False, 2, offsets(5, 5)
    )
    assert torch.equal(packed, out.flatten(0, 1)) and torch.equal(out[..., 8:], x[..., 8:])


def turned(x, angles, interleaved=False):
    """By complex numbers, in float64. `angles` has a row for each token, and covers the head."""
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    z = torch.complex(a.double(), b.double()) * torch.exp(1j * angles)[..., None, :]
    return torch.view_as_real(z).flatten(-2) if interleaved else torch.cat((z.real, z.imag), -1)


@pytest.mark.parametrize("inplace", [False, True])
def test_rotary_leaves_tokens_that_have_no_position(shim, inplace):
    from flash_attn.layers.rotary import apply_rotary_emb

    x, angles = randn(20, 2, 8, dtype=torch.float32), randn(6, 4, dtype=torch.float32)
    tables, cuts = (angles.cos(), angles.sin()), offsets(3, 0, 5)
    for shift, rows in [
        (0, [0, 1, 2, 0, 1, 2, 3, 4]),
        (torch.tensor([1, 0, 3]), [1, 2, 3, 3, 4, 5]),
    ]:
        out = apply_rotary_emb(x.clone(), *tables, False, inplace, shift, cuts, 5)
        assert error(out[: len(rows)], turned(x[: len(rows)], angles[rows])) < 1e-6
        assert torch.equal(out[len(rows) :], x[len(rows) :])
    with pytest.raises(ValueError, match="have 6 positions, but 7 are needed"):
        apply_rotary_emb(x, *tables, False, inplace, 2, cuts, 5)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotarys_plain_form_and_its_operator(shim, interleaved):
    from flash_attn.layers.rotary import apply_rotary_emb_torch
    from flash_attn.ops.triton.rotary import apply_rotary

    x, angles = randn(2, 5, 3, 10, dtype=torch.float32), randn(2, 5, 4, dtype=torch.float32)
    out = apply_rotary_emb_torch(x, angles.cos(), angles.sin(), interleaved)
    assert error(out[..., :8], turned(x[..., :8], angles, interleaved)) < 1e-6
    tables = angles[0].cos(), angles[0].sin()
    back = apply_rotary(out[:1], *tables, interleaved=interleaved, conjugate=True)
    torch.testing.assert_close(back, x[:1])


@pytest.mark.parametrize("scale_base", [None, 2048])
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rotary_module_in_each_layout_even_when_cast(shim, interleaved, scale_base):
    from flash_attn.layers.rotary import RotaryEmbedding

    module = RotaryEmbedding(8, 100, interleaved, scale_base).bfloat16()
    qkv, shares = randn(2, 6, 3, 2, 8, dtype=torch.float32), torch.arange(4).double() / 4
    module(qkv.clone())  # its tables must grow
    positions = torch.arange(3000, 3006)[:, None]
    angles, (q, k, v) = positions * 100**-shares, qkv.unbind(2)
    if scale_base:  # a real factor is an imaginary angle
        damping = 1j * ((shares + 0.4) / 1.4).log() * (positions - 1503) / scale_base
    else:
        damping = 0
    q, k = turned(q, angles - damping, interleaved), turned(k, angles + damping, interleaved)
    expected, given = torch.stack((q, k, v), 2), qkv.clone()
    assert module(given, seqlen_offset=3000) is given and error(given, expected) < 1e-3
    one_key_head = [0, 1, 2, 4]
    out = module(qkv.flatten(2, 3)[:, :, one_key_head], seqlen_offset=3000, num_heads_q=2)
    assert error(out, expected.flatten(2, 3)[:, :, one_key_head]) < 1e-3
    q, kv = module(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), torch.tensor([3000, 3000]), 3006)
    assert error(torch.cat((q[:, :, None], kv), 2), expected) < 1e-3 and not module.state_dict()


BESIDE_LIBRARIES = """
import json, os, sys, torch
from support import calls, pack
calls.configure(provide_flash_attn=True)
pack.load().install()
import flash_attn
import diffusers.models.attention_dispatch as dispatch, diffusers.utils, transformers
from transformers.utils import is_flash_attn_2_available
device = "cuda" if torch.cuda.is_available() else "cpu"
sizes = dict(hidden_size=64, intermediate_size=64, num_attention_heads=4, num_key_value_heads=2)
ids = torch.randint(5, 50, (2, 12), generator=torch.Generator().manual_seed(0)).to(device)
mask = (torch.arange(12) >= torch.tensor([[0], [4]])).long().to(device)
def logits(**asked):
    torch.manual_seed(0)
    config = transformers.Qwen2Config(vocab_size=50, num_hidden_layers=1, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, **asked).half().to(device).eval()
    text = model.generate(
        ids, attention_mask=mask, max_new_tokens=2, min_new_tokens=2, do_sample=False,
        output_logits=True, return_dict_in_generate=True, pad_token_id=0,
    )
    return model.config._attn_implementation, torch.stack(text.logits)
(usual, exact), (asked, ours) = logits(), logits(attn_implementation="flash_attention_2")
print(json.dumps({
    "pack": is_flash_attn_2_available(),
    "libraries": [
        transformers.utils.is_flash_attn_2_available(),
        diffusers.utils.is_flash_attn_available(),
        dispatch.flash_attn_func is not None,
        "flash_attn" in sys.modules,
    ],
    "implementations": [usual, asked],
    "error": float((ours - exact).norm() / exact.norm()),
    "functions": sorted({str(row["function"]) for row in calls.rows()}),
}))
"""


@pytest.mark.slow
def test_libraries_find_none_and_yet_transformers_runs_on_it_when_asked():
    pytest.importorskip("diffusers")
    ran = subprocess.run(
        [sys.executable, "-c", BESIDE_LIBRARIES], cwd=pack.ROOT / "tests", capture_output=True
    )
    assert ran.returncode == 0, ran.stderr.decode()
    found = json.loads(ran.stdout.splitlines()[-1])
    assert found.pop("error") < 5e-3 and found == {
        "pack": True,
        "libraries": [False] * 4,
        "implementations": ["sdpa", "flash_attention_2"],
        "functions": ["None", "flash_attn_varlen_func"],
    }


BESIDE_XFORMERS = """
import sys, torch
from support import calls, pack
sys.path.insert(0, sys.argv[1])
calls.configure(provide_flash_attn=True)
pack.load().install()
import flash_attn
from xformers.ops.fmha import flash
assert flash._USE_PT_FLASH_ATTN == flash._TRY_PT_FLASH_ATTN and flash._flash_attn_cuda is None
assert flash.FLASH_VERSION in ("0.0.0", torch.nn.attention._get_flash_version())
"""


@pytest.mark.slow
def test_xformers_finds_none_and_keeps_torchs_own_flash_kernel():
    folder = Path(sys.prefix, "apart")
    if not (folder / "xformers").is_dir():
        pytest.skip(skips.NO_XFORMERS)
    command = [sys.executable, "-c", BESIDE_XFORMERS, folder]
    ran = subprocess.run(command, cwd=pack.ROOT / "tests", capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()
