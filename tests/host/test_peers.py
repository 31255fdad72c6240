"""Beside the real KJNodes and SeedVR2 packs, where their checkouts are."""

import pytest
from support import graphs, server, skips
from support.graphs import link, sampler, script, select

KJ, SEEDVR2 = "ComfyUI-KJNodes", "ComfyUI-SeedVR2_VideoUpscaler"
WINDOWS_OF_THE_DIT = """
import sys
(module,) = [m for name, m in sys.modules.items() if name.endswith("models.dit_3b.attention")]
x, bounds = torch.randn(60, 20, 128), torch.tensor([0, 10, 60])
module.FlashAttentionVarlen(value["attention_mode"])(x, x, x, bounds, bounds, 50, 50)
"""


@pytest.fixture(scope="module")
def beside(newest, tmp_path_factory):
    if not {KJ, SEEDVR2} <= server.peers().keys():
        pytest.skip(skips.NO_PEERS)
    folder = tmp_path_factory.mktemp("peers")
    packs = [server.peers()[KJ], server.seedvr2_with_a_described_gpu(folder)]
    with server.Server(newest, folder / "base", packs=packs) as comfy:
        yield comfy


def test_seedvr2s_own_attention_follows_a_selector_on_its_dit(beside):
    inputs = {"model": "seedvr2_ema_3b_fp16.safetensors", "device": "cpu"}
    graph = {"dit": ("SeedVR2LoadDiTModel", inputs), "pick": select(link("dit"), "sage")}
    beside.run(
        graph
        | {"run": script(WINDOWS_OF_THE_DIT, value=link("pick")), "out": graphs.inspect("run")}
    )
    report = beside.report()
    assert [(call["q_len"], call["requested"]) for call in report["calls"]] == [
        (10, "sage"),
        (50, "sage"),
    ]
    (stub,) = [f for f in report["findings"] if f["id"] == "stub-planted:flash_attn"]
    assert stub["summary"].startswith("seedvr2 planted")


def test_kjnodes_sage_patch_decides_and_is_recorded_once(beside):
    # Sage cannot run on a CPU, so the function that the patch imports is swapped.
    swap = """
import sageattention
def sageattn(q, k, v, **_):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
sageattention.sageattn, result = sageattn, value
"""
    patch = ("PathchSageAttentionKJ", {"model": link("swap"), "sage_attention": "auto"})
    graph = graphs.wan(
        swap=script(swap, value=link("model")), patch=patch, sampler=sampler("patch")
    )
    assert beside.run(graph)["out"]["seen"][0]["finite"]
    calls = beside.report()["calls"]
    assert [(call["decided_by"], call["count"]) for call in calls] == [("model", 4), ("model", 4)]
