"""Attention Router: sends each attention call to a kernel that is right for it.

ComfyUI installs it by loading this folder. Elsewhere, importing it patches nothing.
"""

from __future__ import annotations

import importlib
import importlib.util
import logging
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .runtime.api import (
        UnsupportedAttention,
        attention,
        attention_varlen,
        explain,
        install,
        report,
        uninstall,
        use,
    )

__all__ = [
    "UnsupportedAttention",
    "attention",
    "attention_varlen",
    "explain",
    "install",
    "report",
    "uninstall",
    "use",
]
WEB_DIRECTORY = "./web"
_NAME = "attention_router"


def _package() -> ModuleType:
    """Returns the package under its own name, so that it loads once. ComfyUI names it by path."""
    if _NAME not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(_NAME, __file__)
        sys.modules[_NAME] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_NAME])
    return sys.modules[_NAME]


def _is_in_comfyui() -> bool:
    return bool(importlib.import_module(".runtime.comfy.host", _package().__name__).is_loaded())


def _start_in_comfyui() -> dict[str, Any]:
    package = _package()
    if "NODE_CLASS_MAPPINGS" in vars(package):
        text = "Attention Router is installed twice. %s is in use: delete %s."
        logging.getLogger(_NAME).warning(text, package.__path__[0], __path__[0])
        return {"NODE_CLASS_MAPPINGS": {}, "NODE_DISPLAY_NAME_MAPPINGS": {}, "WEB_DIRECTORY": None}
    classes, titles = importlib.import_module(f"{_NAME}.nodes").start()
    found = {"NODE_CLASS_MAPPINGS": classes, "NODE_DISPLAY_NAME_MAPPINGS": titles}
    vars(package).update(found)
    return found


def __getattr__(name: str) -> Any:
    """Everything loads on first use, so that the doctor runs where torch does not import."""
    if name in __all__:
        globals()[name] = getattr(
            importlib.import_module(".runtime.api", _package().__name__), name
        )
    elif name == "__version__":
        return importlib.import_module(".runtime.system.settings", _package().__name__).VERSION
    elif name in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS") and _is_in_comfyui():
        globals().update(_start_in_comfyui())
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]


if __name__ != _NAME and _is_in_comfyui():
    globals().update(_start_in_comfyui())
