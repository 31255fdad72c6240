"""Real packs with shrunk models, on the GPU with the real SageAttention."""

import pytest
from support import graphs, peers, server, skips
from support.graphs import link, sampler
from support.peers import KJ, QWEN, SEEDVR2, WAN, ran


@pytest.fixture(scope="module")
def beside(has_gpu, tmp_path_factory):
    if not (checkouts := server.with_text_generate()):
        pytest.skip(skips.NO_HOST)
    folder, flags = tmp_path_factory.mktemp("peers"), ["--disable-dynamic-vram"]
    with peers.serve(checkouts[-1], folder, flags=flags) as comfy:
        peers.prepare(comfy)
        yield comfy


@pytest.fixture(autouse=True)
def second_generation(sage):
    if sage.load().startswith("1."):
        pytest.skip("it needs SageAttention 2")


def result(comfy, graph):
    seen = comfy.run(graph)["out"]["seen"][0]
    assert seen.get("finite", True)
    return seen.get("sample")


def test_seedvr2_in_every_attention_mode(beside):
    exact = None
    for mode, function in {
        "sdpa": None,
        "flash_attn_2": "flash_attn_varlen_func",
        "flash_attn_3": "flash_attn_varlen_func",  # the pack itself steps down to version 2
        "sageattn_2": "sageattn_varlen",
        "sageattn_3": "sageattn_varlen",
    }.items():
        picture = result(beside, peers.seedvr2(beside, mode, "cuda:0", 512))
        (windows,) = {row for row in ran(beside, "mask", "function", "backend", "pack") if row[0]}
        assert windows[1] == function and (windows[2] == "sage") == ("sage" in mode)
        assert windows[3] == SEEDVR2 and picture == pytest.approx(
            exact := exact or picture, abs=0.03
        )
    result(beside, peers.seedvr2(beside, "sageattn_2", "cuda:0", 512, "sdpa", "triton"))
    assert ran(beside, "mask", "backend") == {("varlen", "sdpa"), (None, "triton")}


def test_wan_video_wrapper(beside):
    exact = result(beside, peers.wan(beside, "sageattn", 512, "sdpa"))
    assert ran(beside, "function", "backend") <= {("sageattn", "sdpa"), (None, "sdpa")}
    assert result(beside, peers.wan(beside, "sageattn", 512)) == pytest.approx(exact, abs=0.1)
    assert ran(beside, "pack", "function", "backend") >= {(WAN, "sageattn", "sage")}
    assert result(beside, peers.wan(beside, "flash_attn_2", 512)) == pytest.approx(exact, abs=0.1)
    assert ran(beside, "function") >= {("flash_attn_varlen_func",)}


def test_qwen_vl(beside):
    result(beside, peers.qwen(beside, "auto", 512))
    assert ran(beside, "pack", "mask", "backend") >= {(QWEN, "causal", "sage_fp8")}
    result(beside, peers.qwen(beside, "auto", 512, "sdpa"))
    assert ran(beside, "backend") == {("sdpa",)}
    result(beside, peers.qwen(beside, "flash_attention_2", 512))
    assert ran(beside, "function") == {("flash_attn_func",), ("flash_attn_varlen_func",)}


def patched(kind, **inputs):
    patch = (kind, {"model": link("model"), **inputs})
    model = {"dead_channel": True}
    return graphs.wan(512, 512, 5, model, patch=patch, sampler=sampler("patch", seed=1))


def test_kjnodes_patches_on_a_channel_of_zeros(beside):
    exact = result(beside, patched("PathchSageAttentionKJ", sage_attention="disabled"))
    for mode in ("auto", *(f"sageattn_qk_int8_pv_{x}" for x in ("fp16_triton", "fp8_cuda++"))):
        latent = result(beside, patched("PathchSageAttentionKJ", sage_attention=mode))
        assert latent == pytest.approx(exact, abs=0.2) and ran(beside, "pack") == {(KJ,)}
    assert result(beside, patched("PatchFlashAttentionKJ")) == pytest.approx(exact, abs=0.2)


def test_kjnodes_private_kernels_are_named(beside):
    beside.run(patched("WanVideoMemoryEfficientSageAttentionPatch"))
    summaries = [finding["summary"] for finding in beside.report()["findings"]]
    assert any(f"{KJ} ran SageAttention's private kernels" in text for text in summaries)
