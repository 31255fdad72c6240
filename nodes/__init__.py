"""The ComfyUI nodes and HTTP routes. Their logic lives in `runtime`."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any

from ..messages.message import say
from ..runtime import api, lifecycle
from ..runtime.comfy import host
from ..runtime.patches.patch import Patches, note_misfit
from ..runtime.system.settings import SELECTOR_ID, SELECTOR_TITLE
from . import routes
from .plain_selector import PlainSelector

MODULE_OF_NODE = {
    "AttentionBackendSelect": "selector",
    "AttentionDiagnostics": "diagnostics",
    "AttentionBenchmark": "benchmark",
    "AttentionCompare": "compare",
    "AttentionTrialCapture": "capture",
}


def _load(name: str) -> tuple[Any, str]:
    node = getattr(import_module(f".{MODULE_OF_NODE[name]}", __name__), name)
    import_module(".base", __name__).io.NodeOutput()  # or the node would fail only as it runs
    return node, node.define_schema().display_name


def start() -> tuple[dict[str, Any], dict[str, str]]:
    """Starts the router, and returns the nodes and their titles. Each part may fail alone."""
    hooks = api.current().hooks
    lifecycle.start(hooks)
    report = partial(note_misfit, hooks.router.findings)
    if host.ROUTES.find():
        Patches(partial(report, host.PAGE)).safely(routes.register)
    safely = Patches(partial(report, say("feature.nodes"))).safely
    loaded = {name: found for name in MODULE_OF_NODE if (found := safely(_load, name))}
    loaded.setdefault(SELECTOR_ID, (PlainSelector, SELECTOR_TITLE))
    return {name: x[0] for name, x in loaded.items()}, {name: x[1] for name, x in loaded.items()}
