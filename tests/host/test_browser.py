"""The real frontend in headless Chromium. SCREENSHOTS may name a folder for pictures of it."""

import getpass
import json
import os
from pathlib import Path

import pytest
from support import browser, graphs, pack, skips
from support.released import RELEASES
from support.server import Server

expect = pytest.importorskip("playwright.sync_api").expect
pytest.importorskip("comfyui_frontend_package")
pytestmark = pytest.mark.skipif(not browser.chromium(), reason=skips.NO_BROWSER)
expect.set_options(timeout=30_000)

NODES = {
    "model": ["TestWan", [0, 0], {"dim": 256, "ffn": 256, "layers": 2, "dtype": "bfloat16"}],
    "text": ["TestConditioning", [0, 290], {"tokens": 16}],
    "latent": ["EmptyHunyuanLatentVideo", [0, 400], {"width": 64, "height": 64, "length": 5}],
    "pick": ["AttentionBackendSelect", [300, 0], {"backend": "sage"}],
    "sampler": ["KSampler", [300, 290], {"steps": 2, "cfg": 1}],
    "report": ["AttentionDiagnostics", [620, 0]],
}
LINKS = [
    ["model", 0, "pick", "value"],
    ["pick", 0, "sampler", "model"],
    ["text", 0, "sampler", "positive"],
    ["text", 0, "sampler", "negative"],
    ["latent", 0, "sampler", "latent_image"],
    ["sampler", 0, "report", "after"],
]
MARKUP = "<img src=x> <b>bold</b>"
DEMOTE = f"""
from support import calls, faulty
signature = calls.signature(calls.make())
calls.router().safety.demotions.add(faulty.Lossy(), signature, {MARKUP!r})
"""


@pytest.fixture(scope="module")
def site(newest, tmp_path_factory):
    with Server(newest, tmp_path_factory.mktemp("site"), frontend=True) as comfy:
        yield comfy


def look(**more):
    return {"Comfy.VueNodes.Enabled": False, "Comfy.ColorPalette": "dark", **more}


@pytest.fixture
def page(site, request):
    with browser.opened(site, **look(**getattr(request, "param", {}))) as opened:
        yield opened
        if folder := os.environ.get("SCREENSHOTS"):
            opened.screenshot(path=Path(folder, f"{request.node.name}.png"))
        assert opened.errors == []


def queue(page):
    page.evaluate("app.queuePrompt(0)")


def open_sidebar(page):
    page.locator(".attention-router-tab-button").click()
    return page.locator(".ar-sidebar")


@pytest.mark.parametrize(
    "page",
    [{}, {"Comfy.VueNodes.Enabled": True, "Comfy.ColorPalette": "light"}],
    ids=["classic-dark", "nodes2-light"],
    indirect=True,
)
def test_queue_read_switch_tabs_save_and_reload(page):
    browser.build(page, NODES, LINKS)
    page.evaluate("app.graph.nodes[4].widgets[0].value = Date.now()")
    result, status = page.locator(".ar-result:visible"), page.locator(".ar-status:visible")
    expect(status).to_contain_text("no NVIDIA GPU")
    queue(page)
    expect(result.locator(".ar-verdict")).to_have_text("All clear.")
    expect(result).to_contain_text("1 x 2 heads of 128, 32 x 32 tokens, bfloat16")
    expect(status).to_contain_text("Last ran: comfy x 8")
    result.get_by_text("Copy for a bug report").click()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert "| KSampler 5 |" in copied and f"/{getpass.getuser()}/" not in copied

    saved = page.evaluate("JSON.parse(JSON.stringify(app.graph.serialize()))")
    assert [node.get("widgets_values", []) for node in saved["nodes"][3::2]] == [
        ["sage", "fallback", 0, 1],
        [],
    ]
    page.evaluate("(saved) => app.loadGraphData({...saved, id: crypto.randomUUID()})", saved)
    expect(result).to_contain_text("Run the workflow")
    expect(status).to_contain_text("Not run yet")
    prompt = page.evaluate("app.graphToPrompt()")["output"]
    assert prompt["4"]["inputs"]["backend"] == "sage" and prompt["6"]["inputs"] == {
        "after": ["5", 0]
    }
    page.evaluate("app.extensionManager.command.execute('Workspace.PreviousOpenedWorkflow')")
    expect(result).to_contain_text("KSampler #5")
    expect(status).to_contain_text("Last ran: comfy x 8")


@pytest.mark.parametrize(
    "page", [{}, {"Comfy.VueNodes.Enabled": True}], ids=["classic", "nodes2"], indirect=True
)
def test_backends_that_are_lacking_are_marked_in_the_list(page):
    browser.build(page, {"pick": ["AttentionBackendSelect", [100, 100], {"backend": "flash"}]})
    expect(page.locator(".ar-status:visible")).to_contain_text("flash_attn is not installed")
    box = page.locator(".ar-status:visible").bounding_box()
    page.mouse.click(
        box["x"] + box["width"] * 0.6, box["y"] - (100 if page.locator(".lg-node").count() else 94)
    )
    expect(page.get_by_text("sage3 (sageattn3 is not installed)")).to_be_visible()


def test_the_sidebar_refreshes_toasts_once_and_clears_demotions(page, site):
    sidebar = open_sidebar(page)
    expect(sidebar.locator(".ar-verdict")).to_have_text("All clear.")
    browser.build(
        page,
        {"code": ["TestScript", [300, 0], {"code": DEMOTE}], "out": ["TestInspect", [700, 0]]},
        [["code", 0, "out", "value"]],
    )
    for _ in range(2):
        with page.expect_response("**/attention_router/page"):
            queue(page)
    expect(sidebar).to_contain_text(MARKUP)
    expect(page.locator(".p-toast-message").filter(has_text=MARKUP)).to_have_count(1)
    assert page.locator("img[src=x]").count() == 0
    sidebar.get_by_text("Clear demotions").click()
    expect(sidebar.locator(".ar-verdict")).to_have_text("All clear.")
    with page.expect_response("**/attention_router/self_test") as answer:
        sidebar.get_by_text("Run the self-test again").click()
    assert answer.value.ok
    sidebar.get_by_text("Backends", exact=True).click()


def test_a_selector_that_lost_says_so_on_its_node(page):
    core = {"core": ["ModelAttentionBackend", [0, 560]]}
    links = [["model", 0, "core", "model"], ["core", 0, "pick", "value"], *LINKS[1:]]
    browser.build(page, NODES | core, links)
    queue(page)
    status = page.locator(".ar-status:visible")
    expect(status).to_contain_text("ModelAttentionBackend #7 overrides selector 4")
    expect(status).not_to_contain_text("Last ran")


@pytest.mark.parametrize("page", [{"Comfy.VueNodes.Enabled": True}], ids=["nodes2"], indirect=True)
def test_a_wait_is_explained_on_the_node_and_cancel_ends_it(page, site):
    def in_server(code):
        code = f"from support import described, faulty, pack\n{code}"
        site.run({"code": graphs.script(code), "out": graphs.inspect("code")})

    in_server(
        "described.start([faulty.Hangs()]); pack.module('runtime.guards.verdicts').TIME_LIMIT = 15"
    )
    try:
        browser.build(page, NODES, LINKS)
        page.evaluate("app.graph.nodes[4].widgets[0].value = Date.now()")
        queue(page)
        expect(page.get_by_text("Self-testing sage (once for this install)")).to_be_visible()
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder, "waiting.png"))
        (running,) = site.get("/queue")["queue_running"]
        page.get_by_role("button", name="Cancel current run").click()
        site.wait(running[1])
        assert site.events["execution_interrupted"]["node_type"] == "KSampler"
    finally:
        in_server("described.api.start_over(described.Router())")


def test_settings_come_from_the_file_and_the_dialog_changes_them(site):
    site.request("/attention_router/settings", {"backend": "sdpa"})
    with browser.opened(site, **look(**{"AttentionRouter.backend": "sage"})) as page:
        page.wait_for_function(
            "app.extensionManager.setting.get('AttentionRouter.backend') === 'sdpa'"
        )
        page.evaluate("app.extensionManager.command.execute('Comfy.ShowSettingsDialog')")
        page.get_by_role("dialog").get_by_text("Attention Router").click()
        page.locator("[id='AttentionRouter.backend']").click()
        with page.expect_response("**/attention_router/settings"):
            page.get_by_role("option", name="fastest").click()
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder, "settings.png"))
    site.run(graphs.wan())
    requested = {call["requested"] for call in site.report()["calls"]}
    site.request("/attention_router/settings", {"backend": "auto"})
    assert requested == {"fastest"}


def test_each_example_opens_and_those_that_need_no_model_run(page, site):
    files = sorted((pack.ROOT / "example_workflows").glob("*.json"), reverse=True)
    assert sorted(site.get("/workflow_templates")["attention-router"]) == sorted(
        f.stem for f in files
    )
    for file in files:
        saved = json.loads(file.read_text())
        page.evaluate("(saved) => app.loadGraphData(saved)", saved)
        loaded = page.evaluate("app.graph.nodes.map((node) => node.comfyClass ?? node.type)")
        assert sorted(loaded) == sorted(node["type"] for node in saved["nodes"])
        assert page.evaluate("app.graph.links.size") == len(saved["links"])
        if file.stem in ("Diagnostics", "Benchmark"):
            queue(page)
            expect(page.locator(".ar-result:visible .ar-verdict")).to_be_visible()
    expect(page.locator(".ar-result:visible").first.locator("table .ar-bar").first).to_be_visible()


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
