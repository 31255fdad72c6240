"""Beside real packs, on a described GPU with a stand-in for Sage. tests/gpu has the real one."""

import shutil

import pytest
from support import browser, graphs, libraries, peers, skips, trials
from support.graphs import link, sampler, select
from support.peers import KJ, QWEN, SEEDVR2, WAN, ran
from support.server import PromptFailed

START = "from support import libraries; libraries.start()"
FAIL = f"{START}\nimport sageattention.core as core; core.FAULT[:] = {{}}"


@pytest.fixture(scope="module")
def beside(newest, tmp_path_factory):
    folder = tmp_path_factory.mktemp("peers")
    shutil.copytree(libraries.SITE / "sageattention", folder / "site/sageattention")
    options = {"env": {"PYTHONPATH": str(folder / "site")}, "frontend": True}
    with peers.serve(newest, folder, **options) as comfy:
        comfy.settle()
        peers.prepare(comfy)
        yield comfy


def run(comfy, graph, fault=None):
    code = FAIL.format([fault] if fault else [])
    comfy.run_code(code)
    seen = comfy.run(graph)["out"]["seen"][0]
    assert seen.get("finite", True)
    return seen


def findings(comfy):
    return {finding["id"]: finding for finding in comfy.report()["findings"]}


@pytest.mark.parametrize(
    ("mode", "function", "backend"),
    [
        ("sdpa", None, "sdpa"),
        ("flash_attn_2", "flash_attn_varlen_func", "sdpa"),
        ("sageattn_2", "sageattn_varlen", "sage"),
    ],
)
def test_seedvr2s_windows_are_one_call_a_layer(beside, mode, function, backend):
    run(beside, peers.seedvr2(beside, mode, "cpu", 64))
    (windows,) = [call for call in beside.report()["calls"] if call["mask"] == "varlen"]
    assert (windows["function"], windows["backend"]) == (function, backend)
    assert (windows["pack"], windows["count"]) == (SEEDVR2, 2)
    assert "stub-planted:flash_attn" not in findings(beside)


def test_seedvr2s_dit_and_vae_follow_their_own_selectors(beside):
    run(beside, peers.seedvr2(beside, "sageattn_2", "cpu", 64, "sdpa", "sage"), fault="nan")
    assert ran(beside, "mask", "decided_by") == {
        ("varlen", "selector on_dit"),
        (None, "selector on_vae"),
    }
    run(beside, peers.seedvr2(beside, "sdpa", "cpu", 64, vae="sdpa"))
    assert ran(beside, "mask", "requested") == {("varlen", "auto"), (None, "sdpa")}


def test_wan_video_wrapper_on_a_sage_that_gives_nan(beside):
    run(beside, peers.wan(beside, "sageattn", 64), fault="nan")
    assert ran(beside, "pack", "function", "backend") >= {(WAN, "sageattn", "sdpa")}
    assert any(name.startswith("demoted:sage") for name in findings(beside))


def test_wan_video_wrapper_follows_a_selector_but_not_its_step_range(beside):
    run(beside, peers.wan(beside, "sageattn", 64, "sdpa", start_percent=0.5), fault="nan")
    assert ran(beside, "backend", "decided_by") == {("sdpa", "selector pick")}
    assert "ran sdpa throughout" in findings(beside)["selector-range:pick:run"]["summary"]


def test_wan_video_wrappers_first_steps_stay_dense_under_sparse(beside):
    settings = beside.report()["settings"]
    beside.run_code("from support import joint_models; joint_models.start()")
    graph = peers.wan(beside, "sdpa", 64, "sparse", dense_percent=0.3)
    graph["run"][1]["steps"] = 5
    beside.run(graph)
    shares = {each["backend"]: each["calls"] for each in beside.report()["shares"]}
    assert shares == {"sage": 2 * 4, "sparse": 3 * 4}
    assert "sparse:no-steps:run" not in findings(beside)
    beside.run_code(f"from support import calls; calls.configure(**{settings})")


def test_wan_video_wrapper_runs_on_the_stand_in_for_flash_attn(beside):
    flash = run(beside, peers.wan(beside, "flash_attn_2", 64))
    assert ran(beside, "function", "backend") >= {("flash_attn_varlen_func", "sdpa")}
    exact = run(beside, peers.wan(beside, "sdpa", 64))
    assert flash["sample"] == pytest.approx(exact["sample"], abs=0.05)


def test_qwen_vl_follows_a_selector_on_its_image(beside):
    run(beside, peers.qwen(beside, "auto", 64, "sdpa"))
    assert ran(beside, "pack", "decided_by") == {(QWEN, "selector pick")}


def test_kjnodes_sage_patch_is_guarded_and_the_selector_says_that_it_lost(beside):
    patch = ("PathchSageAttentionKJ", {"model": link("model"), "sage_attention": "auto"})
    graph = graphs.wan(patch=patch, pick=select(link("patch"), "sdpa"), sampler=sampler("pick"))
    run(beside, graph)
    label = "Patch Sage Attention KJ"
    assert ran(beside, "backend", "decided_by", "pack", "override", "lost", "count") == {
        ("sage", "model", KJ, label, "selector pick", 4)
    }
    assert label in findings(beside)["selector-lost:pick:sampler"]["summary"]
    run(beside, graph | {"sampler": sampler("pick")}, fault="nan")
    assert beside.report()["demotions"]


def test_with_kjnodes_sage_patch_the_offers_name_it_and_following_them_works(beside):
    settings, start = beside.report()["settings"], "from support import calls, clocked as c"
    beside.run_code(
        f"""{start}; import pytest; c.undone = pytest.MonkeyPatch()
c.start(c.undone, c.Sage, c.Kitchen, c.Sparse, c.Int8)
calls.configure(sparse_min_tokens=32, never_slower=False)"""
    )
    try:
        patch = ("PathchSageAttentionKJ", {"model": link("model"), "sage_attention": "auto"})
        beside.run(graphs.wan(patch=patch, sampler=sampler("patch")))
        assert [gain["id"] for gain in beside.report()["gains"]] == ["try-sparse"]
        assert "Bypass Patch Sage Attention KJ" in findings(beside)["try-sparse"]["fix"]
        beside.run(graphs.wan(pick=select(link("model"), "sparse"), sampler=sampler("pick")))
        assert ("sparse",) in ran(beside, "backend")
    finally:
        beside.run_code(f"{start}; c.undone.undo(); calls.configure(**{settings})")


@pytest.mark.skipif(not browser.chromium(), reason=skips.NO_BROWSER)
def test_the_seedvr2_and_qwen3_vl_examples_run_from_the_page(beside):
    shutil.copy(beside.checkout / "input/example.png", beside.base / "input")
    beside.run_code(FAIL.format([]))
    smaller = {"device": "cpu", "resolution": 64, "max_length": 4}
    with browser.opened(beside) as page:
        for name, node in (
            ("SeedVR2", "SeedVR2VideoUpscaler"),
            ("Qwen3-VL TextGenerate", "TextGenerate"),
        ):
            page.evaluate("(saved) => app.loadGraphData(saved)", peers.example(name))
            graph = {}
            for key, each in page.evaluate("app.graphToPrompt()")["output"].items():
                inputs = {name: smaller.get(name, value) for name, value in each["inputs"].items()}
                is_loader = each["class_type"] == "CLIPLoader"
                graph[key] = ("TestQwen", {}) if is_loader else (each["class_type"], inputs)
            outputs = beside.run(graph).values()
            (report,) = [
                out["attention_router"][0]["content"]
                for out in outputs
                if "attention_router" in out
            ]
            assert {(call["node_type"], call["requested"]) for call in report["calls"]} == {
                (node, "fastest")
            }
            assert not any(f["id"].startswith(("non-finite", "unseen")) for f in report["findings"])


def with_seedvr2(comfy):
    graph = peers.seedvr2(comfy, "sageattn_2", "cpu", 32)
    return graph | {"out": ("PreviewImage", {"images": link("run")})}


def with_the_wan_wrapper(comfy):
    decode = ("TestDecode", {"samples": link("run")})
    preview = ("PreviewImage", {"images": link("decode")})
    return peers.wan(comfy, "sageattn", 64) | {"decode": decode, "out": preview}


def with_kjnodes(comfy):
    patch = ("PathchSageAttentionKJ", {"model": link("model"), "sage_attention": "auto"})
    return trials.video("patch", patch=patch)


@pytest.mark.parametrize("workflow", [with_seedvr2, with_the_wan_wrapper, with_kjnodes])
def test_a_packs_own_choice_of_sage_decides_only_the_trial_of_the_workflow_as_it_is(
    beside, workflow
):
    beside.run_code(FAIL.format([]))
    found = trials.search(beside, workflow(beside), trials=["again", "now"])
    exact, now = (found["rows"][name] for name in ("exact", "now"))
    assert exact["backends"] == ["sdpa"] and "sage" in now["backends"], found["markdown"]
    assert [note["severity"] for note in found["notes"]] == ["info"] and now["measure"]["psnr"]


H3 = """
from support import joint_models
model, x, more = joint_models.h3()
holder = torch.nn.Module()
holder.diffusion_model, holder.inputs = model, (x, more)
result = comfy.model_patcher.ModelPatcher(holder, torch.device("cpu"), torch.device("cpu"))
"""
WITH_ONE_MORE_KEYWORD = """
from support.joint_models import TEXT, noise
value.patch_model(load_weights=False)
model, (x, more) = value.model.diffusion_model, value.model.inputs
model.blocks[0].register_forward_pre_hook(
    lambda _, args, kwargs: (args, kwargs | {"attention": None}), with_kwargs=True
)
model(x, torch.ones(1), context=noise(1, TEXT, 32), **more)
"""


def test_kjnodes_low_vram_attention_is_named_once_the_host_passes_one_more_keyword(beside):
    graph = {
        "model": graphs.script(H3),
        "patch": ("MiniMaxLowVRAMAttention", {"model": link("model"), "head_chunks": 1}),
        "run": graphs.script(WITH_ONE_MORE_KEYWORD, value=link("patch")),
    }
    with pytest.raises(PromptFailed, match="unexpected keyword argument 'attention'"):
        beside.run(graph | {"out": graphs.inspect("run")})
    failure = findings(beside)["node-failed:run"]
    assert "another version of ComfyUI" in failure["summary"]
    assert failure["fix"].startswith("Bypass MiniMax H3 Low VRAM Attention")
