"""Attention Router: sends each attention call to a kernel that is right for it.

ComfyUI installs it by loading this folder. Elsewhere, importing it patches nothing.
"""

from __future__ import annotations

import importlib
import logging
import sys
from typing import TYPE_CHECKING, Any

from .runtime.system.names import VERSION

if TYPE_CHECKING:
    from .runtime.calls.scope import use
    from .runtime.hooks.lifecycle import install, uninstall
    from .runtime.reporting.report import report
    from .runtime.routing.policy import UnsupportedAttention
    from .runtime.routing.router import attention, explain

__version__ = VERSION
__all__ = ["UnsupportedAttention", "attention", "explain", "install", "report", "uninstall", "use"]
WEB_DIRECTORY = "./web"

# Loaded on first use, so that the doctor runs where torch does not import.
_HOMES = {
    "install": ".runtime.hooks.lifecycle",
    "uninstall": ".runtime.hooks.lifecycle",
    "attention": ".runtime.routing.router",
    "explain": ".runtime.routing.router",
    "use": ".runtime.calls.scope",
    "report": ".runtime.reporting.report",
    "UnsupportedAttention": ".runtime.routing.policy",
}


def _start_in_comfyui() -> dict[str, Any]:
    first = sys.modules.setdefault("attention_router", sys.modules[__name__])
    if first is not sys.modules[__name__] and "NODE_CLASS_MAPPINGS" in vars(first):
        text = "Attention Router is installed twice. %s is in use: delete %s."
        logging.getLogger("attention_router").warning(text, first.__path__[0], __path__[0])
        return {"NODE_CLASS_MAPPINGS": {}, "NODE_DISPLAY_NAME_MAPPINGS": {}, "WEB_DIRECTORY": None}
    nodes = importlib.import_module(".nodes", __name__)
    nodes.start()
    return {"NODE_CLASS_MAPPINGS": nodes.CLASSES, "NODE_DISPLAY_NAME_MAPPINGS": nodes.TITLES}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    elif (
        name in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS") and "comfy.ops" in sys.modules
    ):
        globals().update(_start_in_comfyui())
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]


# ComfyUI names a pack after its path.
if __name__ != "attention_router" and "comfy.ops" in sys.modules:
    globals().update(_start_in_comfyui())
