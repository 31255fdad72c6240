"""ComfyUI's real frontend in headless Chromium."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

QUIET = [
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Locale": "en",
    "Comfy.Sidebar.Size": "small",
    "Comfy.VueNodes.Enabled": False,
    "Comfy.ColorPalette": "dark",
    # A press that lasts over 32 ms can count as a drag, as any may on a busy machine.
    "Comfy.Pointer.ClickBufferTime": 60_000,
}
NODES_2 = {"Comfy.VueNodes.Enabled": True, "Comfy.ColorPalette": "light"}
NODES = {
    "model": ["TestWan", [0, 0], {"dim": 256, "ffn": 256, "layers": 2, "dtype": "bfloat16"}],
    "text": ["TestConditioning", [0, 290], {"tokens": 16}],
    "latent": ["EmptyHunyuanLatentVideo", [0, 410], {"width": 64, "height": 64, "length": 5}],
    "pick": ["AttentionBackendSelect", [300, 0], {"backend": "sage"}],
    "sampler": ["KSampler", [300, 380], {"steps": 2, "cfg": 1}],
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
BUILD = """([nodes, links]) => {
    const made = {};
    for (const [name, [type, pos, values = {}, size]] of Object.entries(nodes)) {
        const node = made[name] = LiteGraph.createNode(type);
        node.pos = pos;
        app.graph.add(node);
        for (const [widget, value] of Object.entries(values)) {
            const found = node.widgets.find((w) => w.name === widget);
            found.value = value;
            if (widget === "backend") found.callback(value);
        }
        if (size) node.setSize(size);
    }
    for (const [from, slot, to, input] of links) made[from].connect(slot, made[to], input);
    app.canvas.ds.offset = [100, 130];
    app.canvas.ds.scale = 1;
    app.canvas.setDirty(true, true);
}"""
RECORD = """(selector) => {
    const texts = (window.recorded ??= {})[selector] = new Set();
    const look = () => document.querySelectorAll(selector).forEach((e) => texts.add(e.textContent));
    new MutationObserver(look).observe(document.body, { subtree: true, childList: true });
}"""
# Each as older frontends mark it, and as newer do.
TAB = ".attention-router-tab-button, [data-testid=attention-router-tab-button]"
OUR_ERROR = "Attention Router:"  # as the page logs one that it has caught
TOAST = ".p-toast-message, [data-testid=toast]"
COUNT_TOASTS = """([selector, text]) => {
    window.toasts = new Set();
    const look = () => document.querySelectorAll(selector).forEach((toast) => {
        if (toast.textContent.includes(text)) window.toasts.add(toast);
    });
    new MutationObserver(look).observe(document.body, { subtree: true, childList: true });
}"""


def chromium():
    names = (
        os.environ.get("CHROMIUM", ""),
        "chromium-headless-shell",  # the same engine, at less than half the cost of a page
        "chromium",
        "chromium-browser",
        "google-chrome",
        "msedge",
    )
    return next(filter(None, map(shutil.which, names)), None)


def wait_until_ready(page):
    page.wait_for_function(
        "window.app?.graph && document.querySelector('link[href*=\"attention-router\"]')"
    )
    page.wait_for_function(
        "!app.extensionManager.spinner && app.extensionManager.workflow.activeWorkflow"
    )
    page.wait_for_timeout(1000)


def clear(page):
    page.evaluate("app.extensionManager.command.execute('Comfy.NewBlankWorkflow')")
    page.wait_for_function("app.graph.nodes.length === 0")


def reload(page):
    """Once the frontend has stored its draft, which it does half a second after a change."""
    page.wait_for_function(
        """(latest) => {
        const types = app.graph.nodes.map((node) => node.type);
        const holds = (text) => types.every((type) => text.includes(type));
        return Object.values(localStorage).some(holds) || Date.now() > latest;
    }""",
        arg=page.evaluate("Date.now() + 10_000"),  # newer frontends keep it elsewhere
    )
    page.reload()


def record(page, selector):
    """For text that is soon replaced. Gives a function that lists all that has been there."""
    page.evaluate(RECORD, selector)
    return lambda: page.evaluate("(selector) => [...window.recorded[selector]]", selector)


def count_toasts(page, text):
    """Gives an expression for the number that have held that text since."""
    page.evaluate(COUNT_TOASTS, [TOAST, text])
    return "window.toasts.size"


def build(page, nodes, links=()):
    page.evaluate(BUILD, [nodes, list(links)])


def command(page, name):
    page.evaluate("(name) => app.extensionManager.command.execute(name)", name)


def queue(page):
    """With a new seed, so that nothing is cached."""
    page.evaluate("""() => {
        for (const node of app.graph.nodes) {
            if (node.type === "KSampler") node.widgets[0].value = Date.now();
        }
        return app.queuePrompt(0);
    }""")


def open_sidebar(page):
    page.locator(TAB).click()
    return page.locator(".ar-sidebar")


def open_settings(page):
    command(page, "Comfy.ShowSettingsDialog")
    page.get_by_role("dialog").get_by_text("Attention Router").click()


def photograph(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def new_tab(context, comfy):
    page = context.new_page()
    page.errors = []
    page.on("pageerror", lambda error: page.errors.append(error.stack or str(error)))
    page.on("console", lambda said: OUR_ERROR in said.text and page.errors.append(said.text))
    page.goto(comfy.url)
    wait_until_ready(page)
    return page


@contextmanager
def opened(comfy, before=None, **settings):
    """`before` is given the browser's context before the page loads."""
    from playwright.sync_api import sync_playwright

    comfy.request("/settings", {**SETTINGS, **settings})
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium(), args=QUIET)
        permissions = ["clipboard-read", "clipboard-write"]
        context = browser.new_context(
            viewport={"width": 1500, "height": 900}, permissions=permissions
        )
        context.set_default_timeout(45_000)
        if before:
            before(context)
        page = new_tab(context, comfy)
        clear(page)
        yield page
        browser.close()
