"""Choosing a backend in Chromium: the selector, the settings, the help and the examples."""

import json
from itertools import combinations

import pytest
from attention_router.runtime.system.settings import BACKENDS
from support import browser, pack, skips
from support.browser import LINKS, NODES, command, queue

expect = pytest.importorskip("playwright.sync_api").expect
pytest.importorskip("comfyui_frontend_package")
pytestmark = pytest.mark.skipif(not browser.chromium(), reason=skips.NO_BROWSER)
expect.set_options(timeout=30_000)

LOOKS = {"classic-en": {}, "nodes2-zh": {**browser.NODES_2, "Comfy.Locale": "zh"}}
EVERYDAY = ["auto", "fastest", "sparse", "sage", "sdpa", "comfy"]
USUAL = ["fallback", 0, 1, 0.08, 0, 0]
FIRST = "app.canvas.graph.nodes[0]"
ON_SCREEN = """([x, y]) => {
    const { left, top } = app.canvas.canvas.getBoundingClientRect();
    const { offset, scale } = app.canvas.ds;
    return [left + (x + offset[0]) * scale, top + (y + offset[1]) * scale];
}"""
BOXES = """() => app.graph.nodes.map((node) => {
    const drawn = document.querySelector(`.lg-node[data-node-id="${node.id}"]`);
    const { x, y, width, height } = drawn?.getBoundingClientRect() ?? {};
    return [node.type, ...(drawn ? [x, y, width, height] : node.getBounding())];
})"""


@pytest.fixture(scope="module", params=LOOKS)
def shared_page(site, request):
    with browser.opened(site, **LOOKS[request.param]) as opened:
        add_selector(opened, "flash")  # it says so once the page knows what this machine lacks
        expect(opened.locator(".ar-status:visible")).to_contain_text("flash", timeout=120_000)
        opened.is_classic = not LOOKS[request.param]
        yield opened


@pytest.fixture
def page(shared_page, request):
    browser.clear(shared_page)
    yield shared_page
    browser.photograph(shared_page, request.node.name)
    errors, shared_page.errors[:] = list(shared_page.errors), []
    assert errors == []


def translated(page, file):
    language = page.evaluate("app.extensionManager.setting.get('Comfy.Locale')")
    return json.loads((pack.ROOT / "locales" / language / file).read_bytes())


def label(page, key):
    return translated(page, "main.json")["attentionRouter"][key]


def add_selector(page, backend="auto"):
    browser.build(page, {"pick": ["AttentionBackendSelect", [100, 100], {"backend": backend}]})


def expect_sparse_inputs(page, are_shown):
    if page.is_classic:
        drawn = f"{FIRST}.widgets.filter((w) => {FIRST}.isWidgetVisible(w) && w.type == 'number')"
        page.wait_for_function(f"{drawn}.length === {5 if are_shown else 2}")
    else:
        expect(page.locator(".lg-node input:visible")).to_have_count(5 if are_shown else 2)


def open_list(page):
    """Of the first node's first widget, as a user does."""
    if page.is_classic:
        middle = "({ pos, size, widgets }) => [pos[0] + size[0] / 2, pos[1] + widgets[0].y + 10]"
        # The canvas places widgets when it draws, and takes two quick clicks for a double click.
        page.wait_for_timeout(500)
        page.evaluate("app.canvas.draw(true, true)")
        x, y = page.evaluate(f"({middle})({FIRST})")
        page.mouse.click(*page.evaluate(ON_SCREEN, [x, y]))
    else:
        page.locator(".lg-node [role=combobox]").first.click()
    return page.locator(".litemenu-entry, [role=option]")


def expect_listed(entries, names):
    expect(entries).to_have_count(len(names))
    assert all(map(str.startswith, map(str.strip, entries.all_inner_texts()), names))


def choose(page, key):
    open_list(page).filter(has_text=label(page, key)).click()


def use_menu(page, key):
    x, y = page.evaluate(f"[{FIRST}.pos[0] + 150, {FIRST}.pos[1] - 15]")
    page.mouse.click(*page.evaluate(ON_SCREEN, [x, y]), button="right")
    page.get_by_text(label(page, key), exact=True).click()


def overlap(a, b):
    return all(a[n] < b[n] + b[n + 2] and b[n] < a[n] + a[n + 2] for n in (0, 1))


def saved_values(page):
    return page.evaluate("app.graph.serialize().nodes[0].widgets_values")


def test_the_everyday_choices_come_first_and_single_kernels_on_request(page):
    add_selector(page)
    expect_sparse_inputs(page, False)
    entries = open_list(page)
    expect_listed(entries, EVERYDAY)
    expect(entries.first).to_have_text(label(page, "choice_auto"))
    expect(entries.nth(3)).to_have_text(label(page, "choiceLacking").format(name="sage"))
    browser.photograph(page, f"everyday-{page.is_classic}")
    entries.filter(has_text=label(page, "choice_sdpa")).click()
    assert saved_values(page) == ["sdpa", *USUAL]

    use_menu(page, "listKernels")
    page.wait_for_function(f"{FIRST}.widgets[0].options.values.length > 6")
    entries = open_list(page)
    expect_listed(entries, [*EVERYDAY, *(name for name in BACKENDS if name not in EVERYDAY)])
    entries.filter(has_text="xformers").click()
    use_menu(page, "listEveryday")
    page.wait_for_function(f"{FIRST}.widgets[0].options.values.length === 7")
    entries = open_list(page)
    expect_listed(entries, [*EVERYDAY, "xformers"])
    entries.last.click()
    assert saved_values(page) == ["xformers", *USUAL]


def test_the_inputs_for_sparse_come_and_go_and_keep_their_values(page):
    add_selector(page, "sparse")
    expect_sparse_inputs(page, True)
    page.evaluate(f"{FIRST}.widgets[4].value = 0.15")
    page.evaluate("app.extensionManager.workflow.activeWorkflow.changeTracker.checkState()")
    choose(page, "choice_auto")
    expect_sparse_inputs(page, False)
    assert saved_values(page) == ["auto", "fallback", 0, 1, 0.15, 0, 0]
    (queued,) = page.evaluate("app.graphToPrompt()")["output"].values()
    assert (queued["inputs"]["backend"], queued["inputs"]["error_budget"]) == ("auto", 0.15)
    page.evaluate("app.extensionManager.workflow.activeWorkflow.changeTracker.checkState()")
    command(page, "Comfy.Undo")
    expect_sparse_inputs(page, True)
    assert saved_values(page) == ["sparse", "fallback", 0, 1, 0.15, 0, 0]


def test_every_backend_loads_from_a_saved_workflow_and_is_saved_unchanged(page):
    add_selector(page)
    saved = page.evaluate("JSON.parse(JSON.stringify(app.graph.serialize()))")
    values = [[name, "error", 0.1, 0.9, 0.05, 0.3, 0.4] for name in BACKENDS]
    (node,) = saved["nodes"]
    node.pop("widgets_values_named", None)
    saved["nodes"] = [
        node | {"id": n + 1, "pos": [n % 5 * 320, n // 5 * 360], "widgets_values": each}
        for n, each in enumerate(values)
    ]
    page.evaluate("(saved) => app.loadGraphData(saved)", saved | {"last_node_id": len(values)})
    page.wait_for_function("app.graph.nodes.some((node) => node.widgets[4].hidden)")
    assert page.evaluate("app.graph.serialize().nodes.map((n) => n.widgets_values)") == values
    queued = page.evaluate("app.graphToPrompt()")["output"].values()
    assert [list(each["inputs"].values()) for each in queued] == values
    assert page.locator(".lg-node [aria-invalid=true]").count() == 0


def test_a_promoted_backend_is_the_one_that_the_selector_describes(page):
    add_selector(page, "flash")
    expect(page.locator(".ar-status:visible")).to_contain_text("flash")
    page.evaluate("""() => {
        const { subgraph } = app.graph.convertToSubgraph(new Set(app.graph.nodes));
        const [selector] = subgraph.nodes;
        const input = selector.inputs.find(({ name }) => name === "backend");
        subgraph.addInput("backend", "COMBO").connect(input, selector);
    }""")
    page.wait_for_function(f"{FIRST}.widgets[0]?.options.values.length === 7")
    choose(page, "choice_sdpa")
    (queued,) = page.evaluate("app.graphToPrompt()")["output"].values()
    assert queued["inputs"]["backend"] == "sdpa"
    page.evaluate(f"app.canvas.setGraph({FIRST}.subgraph); app.canvas.centerOnNode({FIRST})")
    expect(page.locator(".ar-status:visible")).to_contain_text("PyTorch")
    expect(page.locator(".ar-status:visible")).not_to_contain_text("flash")
    expect_sparse_inputs(page, False)
    page.evaluate("app.rootGraph.nodes[0].widgets[0].value = 'sparse'")
    page.evaluate("app.extensionManager.workflow.activeWorkflow.changeTracker.checkState()")
    expect_sparse_inputs(page, True)


def test_a_wired_backend_is_not_described_and_may_be_sparse(page):
    nodes = {"pick": ["AttentionBackendSelect", [300, 100], {"backend": "flash"}]}
    browser.build(page, nodes)
    expect_sparse_inputs(page, False)
    expect(page.locator(".ar-status:visible")).to_contain_text("flash")
    page.evaluate(f"""() => {{
        const source = LiteGraph.createNode("TestScript");
        app.graph.add(source);
        source.collapse();
        source.connect(0, {FIRST}, "backend");
    }}""")
    expect_sparse_inputs(page, True)
    expect(page.locator(".ar-status:visible")).not_to_contain_text("flash")


def test_the_dialog_lists_the_same_choices_and_repairs_the_file(page, site):
    file = site.home / "settings.json"
    browser.open_settings(page)
    page.locator("[id='AttentionRouter.backend']").click()
    expect_listed(page.get_by_role("option"), EVERYDAY)
    page.get_by_role("option", name=label(page, "choice_auto")).click()
    precision = page.locator("[id='AttentionRouter.precision']")
    expect(precision).to_have_text(label(page, "precision_balanced"))
    precision.click()
    with page.expect_response("**/attention_router/settings"):
        page.get_by_role("option", name=label(page, "precision_exact")).click()
    assert json.loads(file.read_text())["precision"] == "exact"
    repair = page.get_by_role("button", name=label(page, "repairSettings"))
    for damaged in (
        '{"backend": "sage2", "precision": "exact", "sage_min_tokens": 2048}',
        '{"backend": "sage",}',
    ):
        file.write_text(damaged)
        page.evaluate("window.dispatchEvent(new Event('focus'))")
        expect(repair).to_be_in_viewport()
        browser.photograph(page, f"damaged-{page.is_classic}")
        repair.press("Enter")  # toasts may lie over it for a while
        expect(repair).to_have_count(0)
        assert json.loads(file.read_text())["sage_min_tokens"] == 2048
        backup = max(site.home.glob("settings-backup-*"), key=lambda each: each.stat().st_mtime)
        assert backup.read_text() == damaged
        result = label(page, "settingsRepaired").format(backup=backup.name)
        expect(page.get_by_text(result, exact=True)).to_be_in_viewport()
    file.unlink()
    page.evaluate("window.dispatchEvent(new Event('focus'))")
    expect(precision).to_have_text(label(page, "precision_balanced"))
    page.mouse.click(20, 500)  # beside the dialog
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_the_benchmark_heads_each_chart_differently_and_by_title(page):
    nodes = NODES | {"report": ["AttentionBenchmark", [620, 0]]}
    browser.build(page, nodes, LINKS)
    page.evaluate("app.graph.nodes[4].title = 'High noise'")
    queue(page)
    headings = page.locator(".ar-result:visible .ar-call b")
    expect(headings).to_contain_text(["High noise"] * 2)
    assert len(set(headings.all_inner_texts())) == 2


def test_the_help_fills_the_width_of_the_info_panel(page):
    add_selector(page)
    page.evaluate(f"app.canvas.selectItems([{FIRST}])")
    page.evaluate("app.extensionManager.setting.set('Comfy.RightSidePanel.IsOpen', true)")
    page.get_by_test_id("panel-tab-info").click()
    item = page.locator(".node-help-content li").filter(has_text="error_budget")
    expect(item).to_be_visible()
    panel = page.locator(".node-help-content").bounding_box()
    assert item.bounding_box()["width"] > 0.7 * panel["width"]
    browser.photograph(page, f"help-{page.is_classic}")
    page.evaluate("app.extensionManager.setting.set('Comfy.RightSidePanel.IsOpen', false)")


@pytest.mark.parametrize(
    "file", sorted((pack.ROOT / "example_workflows").glob("*.json")), ids=lambda file: file.stem
)
def test_an_examples_note_can_be_read_and_no_node_covers_another(page, file):
    saved = json.loads(file.read_bytes())
    load = "(saved) => app.loadGraphData(saved, true, true, null, { openSource: 'template' })"
    page.evaluate(load, saved)
    page.wait_for_timeout(1500)  # the view is fitted, and nodes grow to their content
    note = page.locator(".comfy-markdown:visible, .comfy-markdown-content:visible")
    expect(note.locator("p").last).to_be_in_viewport(ratio=0.99)
    for (a, *first), (b, *second) in combinations(page.evaluate(BOXES), 2):
        assert not overlap(first, second), (a, b)
