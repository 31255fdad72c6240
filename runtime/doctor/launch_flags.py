"""Finds the flags that ComfyUI is started with, and says where one stops it from starting."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from ...messages.message import Text, say
from ..comfy import host
from ..system.findings import Finding, Severity, sentences
from ..system.paths import PACK
from ..system.storage import read_text

# With each of these, ComfyUI exits at its start unless the package works.
PACKAGE_OF_FLAG = {
    "--use-sage-attention": "sageattention",
    "--use-flash-attention": "flash_attn",
    "--use-ck-attention": "comfy_kitchen",
}
SUFFIXES = (".bat", ".cmd", ".ps1", ".sh")
DESKTOP_SETTINGS = Path("user", "default", "comfy.settings.json")
_NOT_RUN = re.compile(r"\s*@?(rem\b|::|#|echo\b)", re.IGNORECASE)


@dataclass(frozen=True)
class Launcher:
    """A script or settings file that starts ComfyUI, with the attention flags in it."""

    path: str
    flags: tuple[str, ...] = ()
    desktop: bool = False  # the file is ComfyUI Desktop's settings


@dataclass(frozen=True)
class Launch:
    """All that is known of how ComfyUI is started."""

    running_with: tuple[str, ...] | None = None  # None outside ComfyUI
    launchers: tuple[Launcher, ...] = ()
    is_installed: bool = False  # a ComfyUI lies around the pack


def _scripts(folder: Path) -> Iterator[Launcher]:
    try:
        files = sorted(p for p in folder.iterdir() if p.suffix.lower() in SUFFIXES and p.is_file())
    except OSError:
        return
    for path in files:
        lines = [line for line in read_text(path).splitlines() if not _NOT_RUN.match(line)]
        code = "\n".join(re.split(r"\s#", line)[0] for line in lines)
        if "main.py" in code:
            yield Launcher(str(path), tuple(flag for flag in PACKAGE_OF_FLAG if flag in code))


def _desktop(base: Path) -> Iterator[Launcher]:
    try:
        given = dict(json.loads(read_text(base / DESKTOP_SETTINGS))["Comfy.Server.LaunchArgs"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return
    flags = tuple(flag for flag in PACKAGE_OF_FLAG if flag.removeprefix("--") in given)
    yield Launcher(str(base / DESKTOP_SETTINGS), flags, desktop=True)


def _running_with() -> tuple[str, ...] | None:
    if host.ARGUMENTS.find() is None:
        return None
    flags = (*PACKAGE_OF_FLAG, "--cpu")
    return tuple(flag for flag in flags if host.flag(flag[2:].replace("-", "_")))


def find(comfyui: Path | None, executable: Path, pack: Path = PACK) -> Launch:
    """Reads the flags from this process, and from the files that start ComfyUI."""
    # ComfyUI Desktop keeps custom_nodes and .venv in a base folder, apart from ComfyUI's code.
    base = pack.parents[1] if pack.parent.name == "custom_nodes" else None
    folders = [comfyui] if comfyui else []
    if executable.parent.name.lower().startswith("python_embed"):
        folders += [executable.parents[1], executable.parents[1] / "advanced"]
    found = [launcher for folder in dict.fromkeys(folders) for launcher in _scripts(folder)]
    if base and not (base / "main.py").is_file():
        found += _desktop(base)
    return Launch(_running_with(), tuple(found), bool(comfyui or base))


def _removal(flag: str, launcher: Launcher) -> Text:
    if launcher.desktop:
        return say("launch.remove_in_desktop", path=launcher.path, entry=flag[2:])
    return say("launch.remove_in_file", path=launcher.path, flag=flag)


def findings(
    launch: Launch, working: Collection[str], to_be_removed: Collection[str]
) -> Iterator[Finding]:
    """Reports each flag whose package does not work, or will be removed by other advice."""
    staying = set(working).difference(to_be_removed)
    risky = {flag: package for flag, package in PACKAGE_OF_FLAG.items() if package not in staying}
    for flag, package in risky.items():
        steps = [_removal(flag, each) for each in launch.launchers if flag in each.flags]
        in_use = flag in (launch.running_with or ())
        if not (steps or in_use):
            continue
        fix = sentences(*steps or [say("launch.remove", flag=flag)], say("launch.needless"))
        summary = say("launch.blocks", flag=flag, package=package)
        if package in working:
            summary = say("launch.will_block", flag=flag, package=package)
        # A ComfyUI that is running without the flag was started some other way.
        severity: Severity = "error" if in_use or launch.running_with is None else "warning"
        yield Finding("flag-blocks-start", severity, summary, fix, subject=flag)
    if risky and launch.is_installed and launch.running_with is None and not launch.launchers:
        yield Finding.of("launch.unseen", "info", "unseen", "launch-flags", flags=list(risky))
