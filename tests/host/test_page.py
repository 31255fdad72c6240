"""The page in Chromium, on a described GPU: it gives the answer, and is never stale or wrong."""

import getpass
import json
import re
from functools import reduce

import pytest
from support import browser, pack, skips
from support.browser import LINKS, NODES, command, open_sidebar, queue
from support.server import PromptFailed

expect = pytest.importorskip("playwright.sync_api").expect
pytest.importorskip("comfyui_frontend_package")
pytestmark = pytest.mark.skipif(not browser.chromium(), reason=skips.NO_BROWSER)
expect.set_options(timeout=30_000)

ENGLISH = r"(?:\b[A-Za-z][a-z']+[,.]? ){2}[a-z]+\b"
CHINESE = {"Comfy.Locale": "zh", "Comfy.Sidebar.Size": "normal"}  # which shows the tabs' labels
PROGRAMS = {"ptxas", "ptxas-blackwell"}
MARKUP = "<img src=x> <b>{0}</b>"
WAIT_SHOWN = "app.graph.nodes.flatMap((n) => n.widgets ?? []).find((w) => w.name[0] == '$')?.value"
NOTE_FIRST_WAIT = f"""app.api.addEventListener(
    "attention_router.wait", () => queueMicrotask(() => (window.told ||= {WAIT_SHOWN})))"""
ANSWER = (
    "Attention took about 16 s of this 24 s run. "
    "Without Attention Router, that part would have taken about 28 s"
)
START = """
import pytest
from support import calls, clocked, described, faulty
clocked.patches = getattr(clocked, "patches", None) or pytest.MonkeyPatch()
clocked.patches.undo()
for file in calls.router().home.folder.glob("*.json"):
    file.unlink()
"""
UNTIL_CANCELLED = """
import time
for _ in range(600):
    time.sleep(0.1)
    comfy.model_management.throw_exception_if_processing_interrupted()
"""
SERVICE = "(await import('/extensions/attention-router/core/service.js'))"
IS_IN_SIGHT = """(within, words) => {
    const texts = document.createTreeWalker(within, NodeFilter.SHOW_TEXT);
    while (texts.nextNode() && !texts.currentNode.data?.includes(words));
    const range = new Range();
    range.setStart(texts.currentNode, 0);
    range.setEnd(texts.currentNode, texts.currentNode.data.indexOf(words) + words.length);
    const { bottom } = within.closest(".ar-panel").getBoundingClientRect();
    return range.getBoundingClientRect().bottom <= bottom;
}"""
BOTH_LOOKS = pytest.mark.parametrize(
    "page", [{}, browser.NODES_2], ids=["classic", "nodes2"], indirect=True
)


@pytest.fixture
def on_gpu(site):
    def on_gpu(arguments="", then=""):
        site.run_code(f"{START}clocked.start(clocked.patches, {arguments})\n{then}")
        site.report()  # the first examines the machine, which a busy one is slow to do

    yield on_gpu
    site.run_code(f"{START}described.api.start_over(described.Router())")


def panels(page):
    return page.locator(".ar-result:visible"), page.locator(".ar-last-run:visible")


def build(page, title="High noise"):
    browser.build(page, NODES | {"pick": [*NODES["pick"][:2], {"backend": "auto"}]}, LINKS)
    page.evaluate("(title) => { app.graph.nodes[4].title = title }", title)


def open_template(page, name):
    saved = json.loads((pack.ROOT / "example_workflows" / f"{name}.json").read_bytes())
    page.evaluate("([saved, name]) => app.loadGraphData(saved, true, true, name)", [saved, name])


def selected(page):
    return page.evaluate("Object.values(app.canvas.selected_nodes).map((node) => node.title)")


def stored(site):
    return json.loads((site.home / "settings.json").read_text())


def test_from_the_answer_to_a_quicker_run_by_a_benchmark(page, site, on_gpu):
    on_gpu()
    plain = {name: NODES[name] for name in NODES if name not in ("pick", "report")}
    links = [["model", 0, "sampler", "model"], *LINKS[2:5], ["sampler", 0, "out", "value"]]
    browser.build(page, plain | {"out": ["TestInspect", [700, 0]]}, links)
    page.evaluate("(title) => { app.graph.nodes[3].title = title }", MARKUP)
    sidebar = open_sidebar(page)
    page.evaluate(NOTE_FIRST_WAIT)
    queue(page)
    expect(sidebar.locator(".ar-lead")).to_contain_text(ANSWER)
    assert page.evaluate("window.told").startswith("Timing sdpa (1 of ")
    assert page.evaluate(WAIT_SHOWN) is None
    expect(sidebar.locator(".ar-names")).to_contain_text("sage: SageAttention, a quick 8-bit")
    expect(sidebar.get_by_text("32 queries, 32 keys")).to_be_hidden()
    sidebar.get_by_text("Sizes and reasons").click()
    browser.photograph(page, "answer")

    browser.clear(page)
    sidebar.get_by_role("button", name=MARKUP).click()
    page.wait_for_function("Object.keys(app.canvas.selected_nodes).length")
    assert selected(page) == [MARKUP] and page.locator("img[src=x]").count() == 0

    expect(page.get_by_role("button", name=re.compile("fastest"))).to_have_count(1)
    open_template(page, "Benchmark")
    queue(page)
    report = page.locator(".ar-result:visible").filter(has=page.locator(".ar-verdict"))
    expect(report.get_by_text("would save an estimated 6.0 s")).to_be_visible()
    expect(page.get_by_role("button", name="Find the fastest setting")).to_have_count(1)
    expect(page.locator(browser.TOAST).filter(has_text="would save")).to_have_count(1)
    browser.photograph(page, "offer")
    sidebar.get_by_text("Switch to fastest").click()
    expect(sidebar).to_contain_text("The default backend is now fastest")
    assert stored(site)["backend"] == "fastest"
    page.wait_for_function(
        "app.extensionManager.setting.get('AttentionRouter.backend') == 'fastest'"
    )
    sidebar.get_by_role("button", name=MARKUP).click()
    page.wait_for_function("app.graph.nodes.some((node) => node.type == 'KSampler')")
    queue(page)
    expect(sidebar.locator(".ar-lead")).to_contain_text("Attention took about 10 s")
    expect(sidebar.get_by_text("32 queries, 32 keys")).to_be_visible()  # the fold stayed open
    expect(sidebar).not_to_contain_text("Switch to fastest")
    sidebar.get_by_text("Copy for a bug report").click()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert "| setting backend | fastest |" in copied and f"/{getpass.getuser()}/" not in copied


def test_a_node_that_lacks_triton_gets_the_script_for_it(page, site, on_gpu):
    on_gpu("clocked.Sage", "clocked.without_sage_or_triton()")
    with pytest.raises(PromptFailed):
        site.run_code("raise ImportError('Cannot find a working triton installation')")
    sidebar = open_sidebar(page)
    with page.expect_download() as download:
        sidebar.get_by_text("Download the script for Triton alone").click()
    assert download.value.suggested_filename == "install-triton.bat"
    assert b"install-step plan --triton-only" in download.value.path().read_bytes()


def test_a_demotion_a_failed_self_test_the_script_and_a_second_tab(page, site, on_gpu):
    demote = "calls.router().health.ban(clocked.Sage(), calls.signature(calls.make()), "
    then = f"{demote}{MARKUP!r})\nclocked.without_sage_or_triton()"
    on_gpu("clocked.Sage, broken=True", then)
    sidebar = open_sidebar(page)
    expect(sidebar.locator(".ar-verdict")).to_have_text("2 warnings to look at.")
    expect(sidebar).to_contain_text(MARKUP)
    expect(page.locator(browser.TOAST).filter(has_text="failed its self-test")).to_have_count(1)
    with page.expect_download() as download:
        sidebar.get_by_text("Download the install script").click()
    assert download.value.suggested_filename.endswith(".bat")
    assert b"install-step plan" in download.value.path().read_bytes()
    expect(sidebar).to_contain_text("Close ComfyUI, then double-click")
    browser.photograph(page, "trouble")

    other = browser.new_tab(page.context, site)
    beside = open_sidebar(other)
    expect(beside).not_to_contain_text(re.compile("demot", re.I))
    beside.get_by_role("button", name="Try the set-aside backends again").click()
    expect(beside.locator(".ar-dock")).to_have_text("These will be tried again: sage.")
    expect(beside.get_by_role("button", name="Try the set-aside backends again")).to_have_count(0)
    expect(sidebar.locator(".ar-verdict")).to_have_text("1 warning to look at.")
    other.evaluate("app.extensionManager.setting.set('AttentionRouter.guards', false)")
    page.wait_for_function("app.extensionManager.setting.get('AttentionRouter.guards') === false")
    expect(sidebar).to_contain_text("Guards is off")
    other.close()

    page.set_viewport_size({"width": 1500, "height": 420})
    progress = browser.record(page, ".ar-sidebar .ar-busy")
    sidebar.get_by_role("button", name="Run the self-test again").click()
    expect(sidebar.locator(".ar-busy")).to_be_in_viewport(ratio=1)
    sidebar.locator("h3").scroll_into_view_if_needed()
    failed = sidebar.locator(".ar-outcome.ar-warning")
    expect(failed).to_contain_text("These did not pass: xformers.", timeout=120_000)
    expect(failed).to_be_in_viewport(ratio=1)
    expect(sidebar.get_by_text("Run the self-test again", exact=True)).not_to_be_in_viewport()
    assert progress()[:2] == ["Starting", "Self-testing sage (1 of 2)"]


@BOTH_LOOKS
def test_panels_follow_an_undo_other_workflows_and_subgraphs(page, on_gpu):
    on_gpu()
    build(page)
    result, status = panels(page)
    queue(page)
    expect(result).to_contain_text(ANSWER)
    expect(status).to_have_text("In the last run, sage did the work.")
    assert page.evaluate("app.graph.serialize().nodes[5].widgets_values ?? []") == []

    browser.reload(page)
    expect(result).to_contain_text(ANSWER)
    expect(status).to_have_text("In the last run, sage did the work.")
    page.evaluate("Object.assign(app.canvas.ds, { offset: [100, 130], scale: 1 })")

    box = result.locator("..").bounding_box()
    result.get_by_text("Backends", exact=True).click()
    result.locator("..").evaluate("(panel) => { panel.scrollTop = 0; panel.blur() }")
    page.mouse.move(box["x"] - 40, box["y"] + 60)
    page.mouse.move(box["x"] + 60, box["y"] + 60)
    page.mouse.wheel(0, 200)
    page.wait_for_function(
        "(panel) => panel.scrollTop > 0", arg=result.locator("..").element_handle()
    )
    assert page.evaluate("app.canvas.ds.scale") == 1

    page.evaluate("""() => {
        const { changeTracker } = app.extensionManager.workflow.activeWorkflow;
        changeTracker.checkState();
        app.graph.nodes[0].widgets[2].value = 3;
        changeTracker.checkState();
    }""")
    command(page, "Comfy.Undo")
    page.wait_for_function("app.graph.nodes[0]?.widgets[2].value === 2")
    expect(result).to_contain_text(ANSWER)
    page.evaluate("""() => {
        app.graph.nodes[4].widgets[2].value = 4;
        Object.assign(app.graph.nodes[3].widgets[0], { value: "kitchen" }).callback("kitchen");
    }""")
    expect(status).to_have_text("It last ran with auto chosen.")
    queue(page)
    expect(result).to_contain_text("Attention took about 20 s")
    expect(status).to_have_text("In the last run, kitchen did the work.")

    # A copy has the same id and the same node ids, but another kind of node in one place.
    saved = page.evaluate("JSON.parse(JSON.stringify(app.graph.serialize()))")
    saved["nodes"][5] |= {"type": "AttentionBenchmark", "widgets_values": ["last workflow"]}
    page.evaluate("(saved) => app.loadGraphData(saved, true, true, 'Copy')", saved)
    expect(result).to_have_text("Run the workflow to see the result here.")
    expect(status).to_have_text("Not run yet.")
    queue(page)
    command(page, "Workspace.PreviousOpenedWorkflow")
    expect(result).to_contain_text("Another has run since")
    expect(result).to_contain_text("Attention took about 20 s")
    command(page, "Workspace.NextOpenedWorkflow")
    expect(result).to_contain_text("kitchen is the quickest, at 4.8 times the speed of exact")
    expect(result.locator("tr").filter(has_text="cudnn").first).to_contain_text("3,500")
    expect(result.locator("th").nth(1)).to_have_text("Shorter is better")
    browser.photograph(page, "chart")

    command(page, "Workspace.PreviousOpenedWorkflow")
    expect(result).to_contain_text("Attention took about 20 s")
    page.evaluate(
        "void app.graph.convertToSubgraph(new Set([3, 5].map((n) => app.graph.nodes[n])))"
    )
    queue(page)
    enter = "app.canvas.setGraph(app.graph.nodes.find((node) => node.subgraph).subgraph)"
    for _ in range(2):
        page.evaluate(f"{enter}; app.canvas.centerOnNode(app.canvas.graph.nodes[1])")
        expect(result).to_contain_text("Attention took about 20 s")
        expect(status).to_have_text("In the last run, kitchen did the work.")
        command(page, "Workspace.NextOpenedWorkflow")
        expect(result).to_contain_text("kitchen is the quickest")
        command(page, "Workspace.PreviousOpenedWorkflow")


def test_settings_and_the_sidebar_through_a_stop_and_a_restart(site, on_gpu):
    settings = "calls.configure(backend='sdpa', sage_min_tokens=2048)"
    on_gpu(then=f"{settings}\nclocked.without_sage_or_triton()")

    def before(context):
        context.route("**/attention_router/page", lambda route: route.abort(), times=2)

    with browser.opened(site, before, **{"AttentionRouter.backend": "sage"}) as page:
        sidebar, value = (
            open_sidebar(page),
            "app.extensionManager.setting.get('AttentionRouter.{}')",
        )
        expect(sidebar.locator(".ar-verdict")).to_have_text("All clear.")
        with page.expect_download():
            sidebar.get_by_text("Download the install script").click()
        assert page.evaluate(value.format("backend")) == "sdpa"
        browser.open_settings(page)
        backend = page.locator("[id='AttentionRouter.backend']")

        def choose(name):
            backend.click()
            page.get_by_role("option", name=re.compile(f"^{name} ")).click()

        number = page.locator(
            "[id='AttentionRouter.sage_min_tokens'] input, input[id$='sage_min_tokens']"
        )
        number.fill("")
        number.blur()  # some frontends then show the default, and others the value before
        site.wait_until(lambda: number.input_value() == f"{stored(site)['sage_min_tokens']:,}")

        site.__exit__()
        try:
            expect(sidebar.locator(".ar-verdict")).to_contain_text("ComfyUI does not answer.")
            expect(sidebar.locator(".ar-dock")).to_contain_text("Close ComfyUI, then double-click")
            expect(sidebar.locator("code").first).to_be_visible()
            expect(sidebar.get_by_text("Copy for a bug report")).to_be_visible()
            choose("fastest")
            expect(page.locator(browser.TOAST).filter(has_text="was not changed.")).to_be_visible()
            expect(backend).to_contain_text("sdpa")
        finally:
            site.command.append("--use-pytorch-cross-attention")
            site.start()
            site.command.pop()
            site.__enter__()
        expect(page.locator(".ar-in-force")).to_contain_text(
            "--use-pytorch-cross-attention, which wins"
        )
        expect(sidebar).to_contain_text("No attention has run yet.")
        with page.expect_response("**/attention_router/settings"):
            choose("fastest")
        assert stored(site)["backend"] == "fastest"
        backend.click()
        expect(page.get_by_role("option", name="sage (not available here)")).to_be_visible()
        page.keyboard.press("Escape")
        browser.photograph(page, "settings")

        (site.home / "settings.json").write_text('{"backend": "sage",}')
        page.evaluate("window.dispatchEvent(new Event('focus'))")
        expect(page.locator(browser.TOAST).filter(has_text="was ignored")).to_have_count(1)
        expect(backend).to_contain_text("fastest")
        assert (site.home / "settings.json").read_text() == '{"backend": "sage",}'
    site.run_code("import comfy.cli_args as c; c.args.use_pytorch_cross_attention = False")


@pytest.mark.parametrize("page", [CHINESE], ids=["zh"], indirect=True)
def test_in_chinese_no_english_sentence_is_left_but_in_the_bug_report(page, on_gpu):
    on_gpu("broken=True", "clocked.without_sage_or_triton()")
    build(page, "采样")
    sidebar = open_sidebar(page)
    page.evaluate(NOTE_FIRST_WAIT)
    queue(page)
    expect(sidebar.locator(".ar-lead")).to_contain_text("16")
    assert page.evaluate("window.told").startswith("正在为 sdpa 测速")
    sidebar.evaluate("(all) => all.querySelectorAll('details').forEach((x) => { x.open = true })")
    text = "\n".join(page.locator(".ar-panel:visible").all_inner_texts())
    browser.photograph(page, "chinese")
    commands = page.locator(".ar-panel:visible code").all_inner_texts()
    assert re.findall(ENGLISH, reduce(lambda left, x: left.replace(x, ""), commands, text)) == []
    expect(page.locator(browser.TAB)).to_contain_text("注意力")
    names = sidebar.locator("[data-name=environment] td:first-child").all_inner_texts()
    assert len(names) > 20 and {name for name in names if name.isascii()} <= PROGRAMS
    sidebar.get_by_text("复制为错误报告").click()
    assert "Attention took about 16 s" in page.evaluate("navigator.clipboard.readText()")


def choose(page, **values):
    page.evaluate(
        """(values) => {
        for (const widget of app.graph.nodes[3].widgets) {
            if (!(widget.name in values)) continue;
            widget.value = values[widget.name];
            widget.callback?.(widget.value);
        }
    }""",
        values,
    )


def test_a_stop_by_a_selector_shows_everywhere_each_time_and_only_in_its_workflow(page, on_gpu):
    on_gpu()
    build(page)
    page.evaluate("app.graph.nodes[3].title = 'Strict'")
    (result, status), sidebar = panels(page), open_sidebar(page)
    queue(page)
    expect(result.locator(".ar-verdict")).to_have_text("All clear.")

    choose(page, backend="flash", on_unsupported="error")
    toasts = browser.count_toasts(page, "See the Attention tab")
    for stops in (1, 2):
        queue(page)
        page.wait_for_function(f"{toasts} == {stops}")
    stopped = "The run was stopped at High noise by the selector “Strict”."
    for panel in (result, sidebar):
        expect(panel.locator(".ar-lead")).to_have_text(stopped)
        expect(panel.locator(".ar-verdict.ar-error")).to_have_count(1)
        expect(panel).not_to_contain_text(re.compile(r"#\d|selector \d"))
    expect(status).to_contain_text("It stopped the last run.")
    assert status.evaluate(IS_IN_SIGHT, "set on_unsupported to fallback")
    browser.photograph(page, "stopped")

    name = page.evaluate("app.extensionManager.workflow.activeWorkflow.filename")
    browser.clear(page)
    browser.build(page, {"report": NODES["report"]})
    queue(page)
    for panel in (result, sidebar):
        expect(panel).to_contain_text(f"The last run was of another workflow: {name}")
        expect(panel.get_by_text(stopped)).to_be_visible()
        expect(panel.locator(".ar-verdict")).to_have_text("1 problem to fix.")


def test_a_chart_and_whose_run_it_was_outlive_another_run_and_a_reload(page, site, on_gpu):
    on_gpu()
    links = [*LINKS[:-1], ["sampler", 0, "wait", "value"], ["wait", 0, "report", "after"]]
    more = {"report": ["AttentionBenchmark", [620, 0]], "wait": ["TestScript", [0, 560]]}
    browser.build(page, NODES | more, links)
    result, status = panels(page)
    set_code = "(code) => { app.graph.nodes[6].widgets[0].value = code }"
    page.evaluate(set_code, UNTIL_CANCELLED)
    queue(page)
    expect(result).to_have_text("The workflow is running.")
    expect(status).to_have_text("The workflow is still running.")
    site.request("/interrupt", {})
    page.evaluate(set_code, "result = value")
    queue(page)
    expect(result).to_contain_text("kitchen is the quickest")

    # The copy has the same id, and its tab is not loaded again until it is shown.
    saved = page.evaluate("JSON.parse(JSON.stringify(app.graph.serialize()))")
    saved["nodes"][5] |= {"type": "AttentionDiagnostics", "widgets_values": []}
    page.evaluate("(saved) => app.loadGraphData(saved, true, true, 'Copy')", saved)
    queue(page)
    expect(status).to_contain_text("In the last run")
    command(page, "Workspace.PreviousOpenedWorkflow")
    expect(result).to_contain_text("kitchen is the quickest")
    page.wait_for_timeout(1500)  # for the frontend to store which tab is shown
    browser.reload(page)
    browser.wait_until_ready(page)
    expect(result).to_contain_text("kitchen is the quickest")
    expect(status).to_contain_text("In the last run")
    expect(open_sidebar(page).locator(".ar-origin")).to_contain_text("another workflow: Copy")


@pytest.mark.parametrize("page", [CHINESE | {"Comfy.Locale": "ja"}], ids=["ja"], indirect=True)
def test_a_language_that_we_lack_gets_english_and_a_failing_part_stops_no_other(page, on_gpu):
    two_lines = "calls.router().findings.note(Finding('x', 'warning', 'S', 'F', 'one\\ntwo', 'D'))"
    on_gpu(
        then="from support import pack\nFinding = pack.module('runtime.system.findings').Finding\n"
        + two_lines
    )
    expect(page.locator(browser.TAB)).to_have_text("Attention")
    page.evaluate(f"async () => {{ window.mend = {SERVICE}.watch(() => broken()) }}")
    sidebar = open_sidebar(page)
    assert sidebar.locator("code", has_text="one").inner_text() == "one\ntwo"
    expect(sidebar.locator("pre", has_text="D").first).to_be_visible()
    page.evaluate("app.extensionManager.setting.set('Comfy.Locale', 'zh')")
    expect(page.locator(browser.TAB)).to_have_text("注意力")
    expect(sidebar).to_contain_text("重新自检")

    page.wait_for_timeout(3000)
    assert page.errors and all("broken" in each for each in page.errors)
    page.errors.clear()
    page.wait_for_timeout(1500)
    assert page.errors == []  # an idle page calls no watcher
    page.evaluate("window.mend()")


def test_cached_bypassed_and_unwired_nodes_and_sparse_that_came_to_nothing(page, on_gpu):
    on_gpu("clocked.Sage, clocked.Cudnn, clocked.Sparse")
    build(page)
    page.evaluate("app.graph.nodes[4].widgets[1].value = 'fixed'")  # the seed
    result, status = panels(page)
    queue(page)
    expect(status).to_have_text("In the last run, sage did the work.")
    page.evaluate("app.queuePrompt(0)")
    expect(status).to_have_text("ComfyUI reused the earlier result, in which sage did the work.")
    expect(result.locator(".ar-node")).to_contain_text("High noiseComfyUI reused its earlier")
    expect(result).to_contain_text("such as the seed")

    choose(page, backend="sparse")
    queue(page)
    expect(status).to_contain_text("sparse never ran: sage did the work. Skipping work pays only")

    page.evaluate("app.graph.nodes[3].mode = 4")
    queue(page)
    expect(status).to_have_text("It was bypassed in the last run.")

    page.evaluate("""() => {
        const [model, , , pick, sampler] = app.graph.nodes;
        model.connect(0, sampler, "model");
        pick.mode = 0;
        pick.widgets.find(({ name }) => name === "on_unsupported").value = "error";
    }""")
    queue(page)
    expect(status).to_contain_text("The last run did not need it.")


def test_a_run_that_is_loading_is_cancelled_or_fails_before_sampling(page, site, on_gpu):
    on_gpu()
    links = [["model", 0, "load", "value"], ["load", 0, "pick", "value"], *LINKS[1:]]
    browser.build(page, NODES | {"load": ["TestScript", [0, 560]]}, links)
    (result, status), sidebar = panels(page), open_sidebar(page)

    page.evaluate("app.graph.nodes[6].title = 'Loader'")

    def load(code):
        page.evaluate("(code) => { app.graph.nodes[6].widgets[0].value = code }", code)
        queue(page)

    load("result = value")
    expect(sidebar.locator(".ar-lead")).to_contain_text("Attention took")
    load(UNTIL_CANCELLED)
    for panel in (sidebar.locator(".ar-lead"), result.locator(".ar-lead"), status):
        expect(panel).to_have_text("The workflow is still running.")
    expect(sidebar).not_to_contain_text(re.compile("seed|All clear|No attention"))
    site.request("/interrupt", {})
    expect(sidebar.locator(".ar-lead")).to_have_text("The run was cancelled at Loader.")
    expect(page.locator(".ar-verdict.ar-warning:visible")).to_have_count(2)

    load("raise OSError('no such model')")
    expect(result.locator(".ar-lead")).to_have_text("The run failed at Loader.")
    expect(page.locator(".ar-verdict.ar-error:visible")).to_have_count(2)
    expect(status).to_have_text("The last run ended before it had anything to do.")
    expect(sidebar).not_to_contain_text(re.compile("seed|All clear|No attention"))


def test_running_out_of_vram_is_explained_beside_each_nodes_peak(page, on_gpu):
    full = """
def full(*_, **__):
    raise torch.cuda.OutOfMemoryError("CUDA out of memory")
clocked.patches.setattr(faulty.sdpa, "NATIVE", full)
router = calls.router()
def peak_of(kind, seen=[0]):
    seen.append({"KSampler": 7, "TestWan": 1}.get(kind, 0))
    return max(seen)
router.hardware.peak_vram = lambda: peak_of(router.scope.node_type) * 2**30
"""
    on_gpu(then=full)
    build(page, MARKUP)
    sidebar = open_sidebar(page)
    queue(page)
    expect(sidebar.locator(".ar-finding.ar-error")).to_contain_text(f"{MARKUP} ran out of VRAM")
    sidebar.get_by_text(f"Peak VRAM: 7.0 GB, in {MARKUP}").dispatch_event("click")
    expect(sidebar.locator("[data-name=vram] tr").nth(1)).to_contain_text("1.0 GB")
    expect(sidebar.locator("[data-name=vram] tr").first).to_be_visible()
