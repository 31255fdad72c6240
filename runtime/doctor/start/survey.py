"""Gathers every failure of ComfyUI's start: from this process, from the record, or by a trial."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ....messages.message import Text
from ...system.home import Home
from ...system.paths import PACK
from ...system.settings import SettingsFile
from . import record, trial
from .record import Record
from .trace import Trace


@dataclass(frozen=True)
class Start:
    traces: tuple[Trace, ...] = ()
    packs: tuple[str, ...] = ()
    planters: Mapping[str, str] = field(default_factory=dict)
    provides_flash: bool = False
    foreseen: tuple[str, ...] = ()  # packs that are judged by their imports, and were not run
    ended_in: str = ""  # the pack that the last start never got past
    other_python: str = ""  # the one that last started ComfyUI, if not this one
    cut_short: Text = ""  # why the trial says nothing
    starts_alone: bool = False  # in the trial, with no pack and none of the user's flags


def _packs(comfyui: Path, last: Record) -> list[str]:
    """In ComfyUI's order, which decides who meets a planted module."""
    own = [PACK.parent] if PACK.parent.name == "custom_nodes" else [comfyui / "custom_nodes"]
    spelt = [*own, *(Path(pack).parent for pack in last.tried)]  # the record's spelling wins
    folders = {folder.resolve(): folder for folder in spelt}.values()
    found = (path for folder in folders if folder.is_dir() for path in folder.iterdir())
    return [
        str(path)
        for path in found
        if (path.is_dir() or path.suffix == ".py")
        and not path.name.endswith((".disabled", "__pycache__"))
        and path.resolve() != PACK.resolve()
    ]


def _has_changed(paths: Iterable[str | Path], last: Record) -> bool:
    try:
        return any(os.stat(path).st_mtime > last.time for path in paths)
    except (OSError, ValueError):
        return True


def _still_holds(subject: str, last: Record) -> bool:
    failure = last.traces.get(subject, Trace(subject, ""))
    files = [frame.file for frame in failure.frames if os.path.isabs(frame.file)]
    places = [place for place in failure.places.values() if os.path.isabs(place)]
    own = [*Path(subject).glob("*.py")] if subject else []
    return not _has_changed([*files, *own], last) and all(map(os.path.exists, places))


def _from_outside(comfyui: Path, on_gpu: bool) -> Start:
    last, other_python = record.stored() or Record(), ""
    if not last.is_of_this_python():
        last, other_python = Record(), last.executable if os.path.isfile(last.executable) else ""
    provides_flash = SettingsFile(Home(read_only=True)).peek().provide_flash_attn
    packs, own_frontend = _packs(comfyui, last), last.own_frontend
    # A folder's time changes whenever pip adds to it or takes from it.
    around = [entry for entry in sys.path if entry.endswith("-packages") and os.path.isdir(entry)]
    around += [str(path) for path in comfyui.glob("*.py")]
    is_current = last.provides_flash == provides_flash and not _has_changed(around, last)
    if not is_current or not all(map(os.path.exists, [*last.tried, last.loading or comfyui])):
        last = Record()
    known = [pack for pack in packs if pack in last.tried and _still_holds(pack, last)]
    foreseen = [pack for pack in packs if pack not in known]
    tried = trial.run(comfyui, foreseen, on_gpu, provides_flash, own_frontend)
    traces = {failure.subject: failure for failure in tried.traces}
    for subject, failure in last.traces.items():
        is_judged = subject in known or not subject or subject.endswith("prestartup_script.py")
        if is_judged and _still_holds(subject, last):
            traces.setdefault(subject, failure)
    return Start(
        tuple(traces.values()),
        tuple(packs),
        {**tried.planters, **last.planters},
        provides_flash,
        tuple(foreseen),
        "" if "" in traces else last.loading,
        other_python,
        tried.cut_short,
        tried.started,
    )


def take(comfyui: Path | None, on_gpu: bool, can_start: bool) -> Start:
    if own := record.of_this_process():
        traces = tuple(own.traces.values())
        return Start(traces, tuple(own.tried), dict(own.planters), own.provides_flash)
    is_running = "comfy.cli_args" in sys.modules
    return _from_outside(comfyui, on_gpu) if comfyui and can_start and not is_running else Start()
