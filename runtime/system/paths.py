"""Finds the pack, the ComfyUI around it and the user's files."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from ...messages.message import say
from ..comfy import host
from .findings import Finding, Findings

HOME_VARIABLE = "ATTENTION_ROUTER_HOME"
PACK = Path(os.path.abspath(__file__)).parents[2]  # not resolved: custom_nodes may hold a link


def unquoted(value: str) -> str:
    """Strips the quotes that Windows users often set a variable with."""
    return value.strip().strip("\"'").strip()


def is_comfyui(folder: Path) -> bool:
    """Says whether a folder holds ComfyUI's code."""
    return os.path.isfile(folder / "comfy" / "ops.py")


def comfyui_root() -> Path | None:
    """Finds the running ComfyUI's folder, or else that of the one around the pack."""
    if root := host.folder():
        return root
    around = PACK.parent.parent
    return around if is_comfyui(around) else None


def _usual_parent() -> Path:
    if user_folder := host.USER_FOLDER.find():
        return Path(user_folder())
    if root := comfyui_root():
        return root / "user"
    if PACK.parent.name == "custom_nodes" and (PACK.parents[1] / "user").is_dir():
        return PACK.parents[1] / "user"  # ComfyUI Desktop keeps these apart from ComfyUI's code
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/AppData/Local"))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def home(findings: Findings) -> Path:
    """Finds the folder of settings.json, the stored results and captured calls."""
    usual = _usual_parent() / "attention-router"
    chosen = unquoted(os.environ.get(HOME_VARIABLE, ""))
    try:
        return Path(chosen).expanduser() if chosen else usual
    except RuntimeError:
        summary = say(
            "home.no_such_user", variable=HOME_VARIABLE, value=f"{chosen!r:.80}", usual=usual
        )
        findings.note(Finding("home-unknown", "warning", summary, say("home.give_whole_path")))
        return usual
