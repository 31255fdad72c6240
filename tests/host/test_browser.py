"""The real frontend in headless Chromium: the nodes, their lists, the examples and the help."""

import json
from urllib.parse import quote

import pytest
from support import browser, pack, skips
from support.browser import LINKS, NODES, open_sidebar, queue
from support.released import RELEASES

expect = pytest.importorskip("playwright.sync_api").expect
pytest.importorskip("comfyui_frontend_package")
pytestmark = pytest.mark.skipif(not browser.chromium(), reason=skips.NO_BROWSER)
expect.set_options(timeout=30_000)


def test_a_selector_that_lost_says_so_on_its_node(page):
    core = {"core": ["ModelAttentionBackend", [0, 560]]}
    links = [["model", 0, "core", "model"], ["core", 0, "pick", "value"], *LINKS[1:]]
    browser.build(page, NODES | core, links)
    queue(page)
    status = page.locator(".ar-status:visible")
    expect(status).to_contain_text("overrides the selector “Attention Backend Select”")
    expect(status).not_to_contain_text("did the work")


@pytest.mark.parametrize(
    "page", [{**browser.NODES_2, "Comfy.Locale": "zh"}], ids=["nodes2-zh"], indirect=True
)
def test_a_wait_is_explained_on_the_node_and_cancel_ends_it(page, site):
    def in_server(code):
        site.run_code(f"from support import described, faulty, pack\n{code}")

    in_server(
        "described.start([faulty.Hangs()])\n"
        "pack.module('runtime.guards.self_test_cache').TIME_LIMIT = 15"
    )
    try:
        browser.build(page, NODES, LINKS)
        queue(page)
        waiting = page.get_by_text("正在自检 sage（本次安装只需一次）")
        expect(waiting).to_be_visible()
        (running,) = site.get("/queue")["queue_running"]
        page.get_by_role("button", name="取消当前任务").click()
        site.wait(running[1])
        assert site.events["execution_interrupted"]["node_type"] == "KSampler"
        expect(waiting).to_have_count(0)
    finally:
        in_server("described.api.start_over(described.Router())")


def test_each_example_opens_and_those_that_need_no_model_run(page, site):
    files = sorted((pack.ROOT / "example_workflows").glob("*.json"), reverse=True)
    assert sorted(site.get("/workflow_templates")["attention-router"]) == sorted(
        f.stem for f in files
    )
    for file in files:
        assert site.get(f"/api/workflow_templates/attention-router/{quote(file.stem)}.jpg")
        saved = json.loads(file.read_text())
        page.evaluate("(saved) => app.loadGraphData(saved)", saved)
        loaded = page.evaluate("app.graph.nodes.map((node) => node.comfyClass ?? node.type)")
        assert sorted(loaded) == sorted(node["type"] for node in saved["nodes"])
        assert page.evaluate("app.graph.links.size") == len(saved["links"])
        if file.stem in ("Diagnostics", "Benchmark"):
            queue(page)
            expect(page.locator(".ar-result:visible .ar-verdict")).to_be_visible()
    expect(page.locator(".ar-result:visible").first.locator("table .ar-bar").first).to_be_visible()


def test_the_sparse_example_renders_one_seed_both_ways(page, site):
    saved = json.loads((pack.ROOT / "example_workflows/Dense and sparse.json").read_text())
    page.evaluate("(saved) => app.loadGraphData(saved)", saved)
    models = {"UNETLoader": "TestWan", "CLIPTextEncode": "TestConditioning", "VAELoader": "TestVae"}
    smaller, graph = {"width": 32, "height": 32, "length": 1, "steps": 2}, {}
    for key, node in page.evaluate("app.graphToPrompt()")["output"].items():
        kind, inputs = node["class_type"], node["inputs"]
        inputs = {name: smaller.get(name, value) for name, value in inputs.items()}
        if kind != "CLIPLoader":
            graph[key] = (models[kind], {}) if kind in models else (kind, inputs)
    assert len({inputs["seed"] for kind, inputs in graph.values() if kind == "KSampler"}) == 1
    outputs = {graph[key][0]: output for key, output in site.run(graph).items()}
    assert "images" in outputs["SaveVideo"]
    assert outputs["AttentionCompare"]["attention_router"][0]["content"]["ssim"] > 0.99
    calls = [call for call in site.report()["calls"] if call["node_type"] == "KSampler"]
    assert {call["requested"] for call in calls} == {"auto", "sparse"}


@pytest.mark.parametrize("page", [{"Comfy.Locale": "zh"}], ids=["zh"], indirect=True)
def test_names_and_help_in_chinese(page, site):
    browser.build(page, {name: NODES[name] for name in ("pick", "report")})
    assert page.evaluate("app.graph.nodes.map((node) => node.title)") == [
        "注意力后端选择",
        "注意力诊断",
    ]
    expect(open_sidebar(page)).to_contain_text("重新自检")
    for node, translated in site.get("/i18n")["zh"]["nodeDefs"].items():
        inputs = site.get(f"/object_info/{node}")[node]["input"]
        described = {**inputs["required"], **inputs["optional"]}
        assert described.keys() == translated["inputs"].keys()
        assert all(options["tooltip"] for _, options in described.values())
        for name in (f"{node}.md", f"{node}/zh.md"):
            assert site.get(f"/extensions/attention-router/docs/{name}")


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_workflow_saved_by_a_release_gives_the_same_prompt(page, release):
    saved, queued = (
        json.loads((release / name).read_text()) for name in ("workflow.json", "prompt.json")
    )
    page.evaluate("(saved) => app.loadGraphData(saved)", saved)
    prompt = page.evaluate("app.graphToPrompt()")["output"]
    for key, node in queued.items():
        assert node["inputs"].items() <= prompt[key]["inputs"].items()
