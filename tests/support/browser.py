"""ComfyUI's real frontend in headless Chromium."""

import os
import shutil
from contextlib import contextmanager

QUIET = [
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
SETTINGS = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False, "Comfy.Locale": "en"}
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


def chromium():
    names = (
        os.environ.get("CHROMIUM", ""),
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


def build(page, nodes, links=()):
    page.evaluate(BUILD, [nodes, list(links)])


@contextmanager
def opened(comfy, **settings):
    from playwright.sync_api import sync_playwright

    comfy.request("/settings", {**SETTINGS, **settings})
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium(), args=QUIET)
        permissions = ["clipboard-read", "clipboard-write"]
        page = browser.new_page(viewport={"width": 1500, "height": 900}, permissions=permissions)
        page.set_default_timeout(45_000)
        page.errors = []
        page.on("pageerror", lambda error: page.errors.append(error.stack or str(error)))
        page.goto(comfy.url)
        wait_until_ready(page)
        clear(page)
        yield page
        browser.close()
