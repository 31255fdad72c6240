"""Find the fastest setting in Chromium, from the button to Use this and Undo."""

import json

import pytest
from support import browser, graphs, pack, skips, trials
from support.graphs import link

expect = pytest.importorskip("playwright.sync_api").expect
pytest.importorskip("comfyui_frontend_package")
pytestmark = pytest.mark.skipif(not browser.chromium(), reason=skips.NO_BROWSER)
expect.set_options(timeout=120_000)

LEVELS = "careful", "balanced", "fast"
FRAMES = "[...document.querySelectorAll('.ar-stage canvas')].map((each) => each.dataset.frame)"
PIXELS = "[...document.querySelectorAll('.ar-stage canvas')].map((each) => each.toDataURL())"
RECORD_FRAMES = f"""() => {{
    window.frames_seen = new Set();
    const look = () => frames_seen.add(String({FRAMES})) && requestAnimationFrame(look);
    look();
}}"""


@pytest.fixture(autouse=True)
def kernels(site):
    site.run_code("from support import trials; trials.enlist()")
    yield
    site.run_code("from support import trials; trials.dismiss()")


def label(page, key):
    language = page.evaluate("app.extensionManager.setting.get('Comfy.Locale')")
    labels = json.loads((pack.ROOT / "locales" / language / "main.json").read_bytes())
    return labels["attentionRouter"][key]


def click(page, key, within=".ar-dialog"):
    page.locator(within).get_by_role("button", name=label(page, key), exact=True).first.click()


def load(page, graph):
    """Gives each node's id."""
    ids = {name: str(number) for number, name in enumerate(graph, 1)}
    prompt = {
        ids[name]: {
            "class_type": kind,
            "inputs": {k: [ids[v[0]], v[1]] if type(v) is list else v for k, v in inputs.items()},
        }
        for name, (kind, inputs) in graph.items()
    }
    page.evaluate("(prompt) => app.loadApiJson(prompt, 'trials')", prompt)
    page.wait_for_function(f"app.graph.nodes.length === {len(graph)}")
    return ids


def prompt_of(page):
    return page.evaluate("async () => (await app.graphToPrompt()).output")


def show_plan(page):
    if not page.locator(".ar-sidebar").count():
        browser.open_sidebar(page)
    click(page, "findFastest", ".ar-sidebar")
    expect(page.locator(".ar-ticks")).to_be_visible()
    browser.photograph(page, "plan")


def start(page, *by_hand):
    show_plan(page)
    if by_hand and not page.locator(".ar-dialog details[open]").count():
        page.locator(".ar-dialog summary").click()
    for name in by_hand:
        page.locator(f".ar-dialog input[name={name}]").check()
    click(page, "startSearch")


def small_video(*model, **nodes):
    """The page gives a widget that the prompt lacks its least value."""
    graph = trials.video(*model, **nodes)
    if graph["model"][0] == "TestWan":
        graph["model"][1].update(dim=256, ffn=256, layers=2, dtype="bfloat16")
    graph["text"][1].update(tokens=16)
    graph["decode"][1].update(frames=12, width=64, height=48)
    return graph


def run(site, page):
    """As the user does. Gives the report."""
    before = site.get("/history").keys()
    browser.command(page, "Comfy.QueuePrompt")
    site.wait_until(lambda: site.get("/history").keys() - before)
    return site.report()


def finish(page):
    expect(page.get_by_role("button", name=label(page, "copyMarkdown"))).to_be_visible()


def row(name):
    return f".ar-trials [data-trial={name}]"


def use(page, name):
    click(page, "useThis", row(name))
    expect(page.locator(".ar-dialog")).to_have_count(0)


def trained(folder, steps=5, across=1, down=1, seed=3):
    inputs = {"model": link("model"), "seed": seed, "steps": steps, "across": across, "down": down}
    return {
        "model": ("TestDdpm", {"folder": folder}),
        "sampler": ("TestDdpmSampler", inputs),
        "out": ("SaveImage", {"images": link("sampler"), "filename_prefix": "my private words"}),
    }


def test_on_a_trained_model_closeness_falls_as_the_error_rises(site, page):
    pytest.importorskip("diffusers")
    try:
        folder = trials.ddpm_folder()
    except OSError as error:
        pytest.skip(f"it needs {trials.DDPM} from Hugging Face ({type(error).__name__})")
    load(page, trained(folder, steps=4))
    before = prompt_of(page)
    start(page, "again", "fastest", *LEVELS)
    expect(page.locator(".ar-dialog .ar-progress")).to_contain_text("Trial")
    browser.reload(page)  # the search goes on without the page
    browser.wait_until_ready(page)
    trials.result(site)
    if not page.locator(".ar-sidebar").count():
        browser.open_sidebar(page)
    click(page, "showResult", ".ar-sidebar")
    finish(page)
    expect(page.locator(".ar-dialog")).to_contain_text("Two exact runs were identical")
    cells = (page.locator(f"{row(name)} .ar-psnr") for name in ("fastest", *LEVELS))
    psnr = [float(cell.inner_text().split()[0]) for cell in cells]
    assert psnr == sorted(set(psnr), reverse=True)
    expect(page.locator(".ar-recommended")).to_have_count(1)
    for name, different in (("fast", 2), ("again", 1)):
        page.locator(f"{row(name)} .ar-link").click()
        page.wait_for_function(f"String({FRAMES}) === '0,0'")
        assert len(set(page.evaluate(PIXELS))) == different
    click(page, "copyMarkdown")
    copied = page.evaluate("navigator.clipboard.readText()")
    assert f"{psnr[-1]} dB" in copied and "Described GPU" in copied and "private" not in copied
    assert prompt_of(page) == before and not list((site.base / "output").glob("my private*"))


@pytest.mark.parametrize("page", [{**browser.NODES_2, "Comfy.Locale": "zh"}], indirect=True)
def test_a_video_plays_in_step_and_use_this_is_one_step_for_undo(site, page):
    graph = small_video(
        "patch",
        patch=("TestPatchSageAttention", {"model": link("model")}),
        pick=graphs.select(link("patch"), "sdpa", start_percent=0.5),
        second=graphs.sampler("pick", 2, 3, latent="sampler"),
    )
    ids = load(page, graph)
    before = prompt_of(page)
    start(page, "fast")
    finish(page)
    page.wait_for_function(f"String({FRAMES}) === '0,0'")
    page.evaluate(RECORD_FRAMES)
    click(page, "play")
    page.wait_for_function("frames_seen.size > 4")
    click(page, "worstFrame")
    worst = trials.result(site)["rows"]["fast"]["worst_frames"]["0"]
    page.wait_for_function(f"String({FRAMES}) === '{worst},{worst}'")
    assert all(len(set(x.split(","))) == 1 for x in page.evaluate("[...frames_seen]"))
    stage = page.locator(".ar-stage")
    stage.click(position={"x": stage.bounding_box()["width"] / 5, "y": 20})
    expect(page.locator(".ar-wipe")).to_have_value("20")
    expect(page.locator(f"{row('fast')} .ar-sound")).to_contain_text("dB")
    browser.photograph(page, "video")
    assert prompt_of(page) == before

    use(page, "fast")
    after = prompt_of(page)
    first, second = (after[ids[x]]["inputs"]["model"][0] for x in ("sampler", "second"))
    assert ids["patch"] not in after and first not in before and second == ids["pick"]
    for selector in (after[first]["inputs"], after[second]["inputs"]):
        chosen = [selector[x] for x in ("value", "backend", "error_budget", "start_percent")]
        assert chosen == [[ids["model"], 0], "sparse", 0.12, 0]
    browser.photograph(page, "used")
    browser.command(page, "Comfy.Undo")
    page.wait_for_function(f"app.graph.nodes.length === {len(graph)}")
    assert prompt_of(page) == before

    browser.clear(page)
    click(page, "showResult", ".ar-sidebar")
    expect(page.locator(".ar-dialog .ar-verdict.ar-warning")).to_contain_text("trials")
    expect(page.get_by_role("button", name=label(page, "useThis"))).to_have_count(0)


def test_use_this_reaches_a_sampler_in_a_subgraph_and_sets_its_own_selector_next_time(site, page):
    ids = load(page, trials.video())
    page.evaluate(
        """(ids) => {
        const sizes = { dim: 256, ffn: 256, layers: 2, dtype: "bfloat16", tokens: 16, frames: 2 };
        for (const widget of app.graph.nodes.flatMap((node) => node.widgets ?? [])) {
            widget.value = { ...sizes, width: 64, height: 64 }[widget.name] ?? widget.value;
        }
        app.graph.convertToSubgraph(new Set(ids.map((id) => app.graph.getNodeById(id))));
    }""",
        [ids["sampler"], ids["second"]],
    )
    start(page, "fastest", "fast")
    for name, backend in (("fast", "sparse"), ("fastest", "fastest")):
        finish(page)
        use(page, name)
        after = prompt_of(page)
        models = [x["inputs"]["model"][0] for x in after.values() if x["class_type"] == "KSampler"]
        wired = [(after[x]["inputs"]["backend"], after[x]["inputs"]["value"][0]) for x in models]
        assert wired == [(backend, ids["model"])] * 2 and len(after) == len(ids) + 2
        click(page, "showResult", ".ar-sidebar")


def test_use_this_refuses_a_subgraph_whose_other_instance_was_not_tried(site, page):
    graph = small_video()
    page.evaluate(
        """(id) => {
        const { node } = app.graph.convertToSubgraph(new Set([app.graph.getNodeById(id)]));
        app.graph.add(LiteGraph.createNode(node.type));
    }""",
        load(page, graph)["sampler"],
    )
    before = prompt_of(page)
    assert sum(each["class_type"] == "KSampler" for each in before.values()) == 3
    start(page, "exact")
    finish(page)
    click(page, "useThis", row("exact"))
    expect(page.locator(".ar-finding.ar-error")).to_contain_text("cannot be edited from here")
    assert prompt_of(page) == before


def test_nan_is_red_and_use_this_leaves_alone_what_was_not_tried(site, page):
    ruin = """
    from support import calls
    result = value.clone()
    if {row.route.backend for row in calls.router().ledger.current.rows()} == {"sage"}:
        result[::3] = torch.nan
    """
    graph = small_video(
        "pick",
        pick=graphs.select(link("model"), "auto"),
        ruin=graphs.script(ruin, value=link("decode")),
        out=("PreviewImage", {"images": link("ruin")}),
        muted=graphs.sampler("pick"),
    )
    ids = load(page, graph)
    node = "(id) => app.graph.getNodeById(id)"
    page.evaluate(f"(id) => {{ ({node})(id).mode = 2; }}", ids["muted"])
    start(page, "now", "fast")
    finish(page)
    expect(page.locator(f"{row('now')} .ar-error")).to_contain_text("4 of 12 frames have NaN")

    resize = f"([id, width]) => {{ ({node})(id).widgets[0].value = width; }}"
    page.evaluate(resize, [ids["latent"], 128])
    before = prompt_of(page)
    click(page, "useThis", row("fast"))
    expect(page.locator(".ar-finding.ar-error")).to_contain_text("differs from the one")
    click(page, "close")
    click(page, "showResult", ".ar-sidebar")
    expect(page.locator(".ar-dialog .ar-verdict")).to_contain_text("out of date")
    expect(page.locator(".ar-dialog :is(.ar-verdict.ar-ok, .ar-recommended)")).to_have_count(0)
    browser.photograph(page, "out of date")
    assert prompt_of(page) == before

    page.evaluate(resize, [ids["latent"], 64])
    click(page, "close")
    click(page, "showResult", ".ar-sidebar")
    use(page, "fast")
    after = prompt_of(page)
    models = [after[ids[x]]["inputs"]["model"][0] for x in ("sampler", "second")]
    backends = [after[x]["inputs"]["backend"] for x in (*models, ids["pick"])]
    assert backends == ["sparse", "sparse", "auto"]
    expect(
        page.locator(browser.TOAST).get_by_text("used by KSampler #4, KSampler #6")
    ).to_be_visible()


def test_the_first_answer_is_taken_saved_and_undone_and_a_row_is_remembered(site, page):
    go = site.base / "go"
    hold = f"""
    import os, time
    from support import calls
    result = value
    while {{row.route.backend for row in calls.router().ledger.current.rows()}} == {{"sdpa"}}:
        if os.path.exists({str(go)!r}):
            break
        time.sleep(0.01)
    """
    graph = small_video("patch", patch=("TestPatchSageAttention", {"model": link("model")}))
    graph["model"] = "TestUnetLoader", {"unet_name": "<b>wan.safetensors"}
    graph["hold"] = graphs.script(hold, value=link("decode"))
    graph["video"][1]["images"] = link("hold")
    ids = load(page, graph)
    first_run = prompt_of(page)
    run(site, page)
    page.set_viewport_size({"width": 1200, "height": 800})
    start(page)
    expect(page.locator(".ar-verdict.ar-info")).to_contain_text("That saves")
    sides = [page.locator(f".ar-{side}Side") for side in ("left", "right")]
    assert [each.input_value() for each in sides] == ["now", "balanced"]
    assert trials.state(site)["renders"] == 1 and prompt_of(page) != first_run  # by its seeds
    browser.photograph(page, "first answer")
    go.touch()
    finish(page)
    click(page, "zoomIn")
    page.locator(f"{row('exact')} .ar-link").click()
    sides[0].select_option("balanced")
    assert [each.input_value() for each in sides] == ["balanced", "exact"]
    expect(page.locator(".ar-zoomed")).to_have_count(1)
    table, viewer = (page.locator(x).bounding_box() for x in (".ar-trials", ".ar-viewer"))
    assert table["x"] + table["width"] < viewer["x"] < 1200 - viewer["width"]
    browser.photograph(page, "result")

    use(page, "balanced")
    expect(page.locator(browser.TOAST).last).to_contain_text("was bypassed. The seeds are set")
    saved = len(list((site.base / "output").rglob("clip*")))
    assert run(site, page)["run"]["nodes"][ids["second"]] == "cached"
    assert len(list((site.base / "output").rglob("clip*"))) == saved + 1
    click(page, "showResult", ".ar-sidebar")
    expect(page.locator(f"{row('balanced')} .ar-inUse")).to_be_visible()
    click(page, "goBack", row("now"))
    expect(page.locator(".ar-dialog")).to_have_count(0)
    assert {x: each["inputs"].get("model") for x, each in prompt_of(page).items()} == {
        x: each["inputs"].get("model") for x, each in first_run.items()
    }

    page.evaluate("(id) => { app.graph.getNodeById(id).mode = 4; }", ids["patch"])
    click(page, "showResult", ".ar-sidebar")
    rows = trials.result(site)["rows"]
    (level,) = (name for name in LEVELS if rows[name]["state"] == "left out")
    click(page, "tryTrial", row(level))
    page.locator(f"{row(level)} .ar-link").click()
    click(page, "rememberThis", row(level))
    expect(page.locator(".ar-remembered")).to_contain_text("<b>wan.safetensors")
    assert {call["requested"] for call in run(site, page)["calls"]} == {"sparse"}
    expect(page.locator(".ar-remembered")).to_contain_text(label(page, "rememberedRan"))
    assert len(prompt_of(page)) == len(graph) - 1
    browser.photograph(page, "remembered")
    click(page, "forgetModel", ".ar-sidebar")
    expect(page.locator(".ar-remembered")).to_have_count(0)


def test_attention_compare_shows_its_picture_nan_in_red_and_why_it_failed(page):
    black = "EmptyImage", {"width": 32, "height": 32, "batch_size": 2, "color": 0}
    compare = "AttentionCompare", {"reference": link("black"), "candidate": link("nan")}
    nan = graphs.script("result = value * torch.nan", value=link("black"))
    ids = load(page, {"black": black, "nan": nan, "compare": compare})
    browser.command(page, "Comfy.QueuePrompt")
    expect(page.locator(".ar-status .ar-error")).to_contain_text("2 of 2 frames have NaN")
    expect(page.locator(".ar-status img")).to_be_visible()
    browser.photograph(page, "compare")
    shorten = "(id) => { app.graph.getNodeById(id).widgets[0].value = 'result = value[:1]'; }"
    page.evaluate(shorten, ids["nan"])
    browser.command(page, "Comfy.QueuePrompt")
    expect(page.locator(".ar-status .ar-error")).to_contain_text("number of frames differs")
    expect(page.locator(".ar-status img")).to_have_count(0)
