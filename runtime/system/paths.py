"""Where the pack, the ComfyUI around it and the user's files are."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from .host import HOST

PACK = Path(os.path.abspath(__file__)).parents[2]  # not resolved: custom_nodes may hold a link


def unquoted(value: str) -> str:
    """Windows users often set a variable with its quotes."""
    return value.strip().strip("\"'").strip()


def comfyui_root() -> Path | None:
    around = PACK.parent.parent
    return HOST.root or (around if (around / "comfy" / "ops.py").is_file() else None)


def home() -> Path:
    """The folder of settings.json, the caches and captured calls."""
    chosen = unquoted(os.environ.get("ATTENTION_ROUTER_HOME", ""))
    if chosen:
        return Path(chosen).expanduser()
    root = comfyui_root()
    if HOST.user_folder:
        base = HOST.user_folder
    elif root:
        base = root / "user"
    elif sys.platform == "win32":
        base = Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local")
    else:
        base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return base / "attention-router"
