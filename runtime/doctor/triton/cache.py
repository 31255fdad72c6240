"""Looks through Triton's own cache, which the trial of Triton goes around. It only reads."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ....messages.message import say
from ...system.findings import Finding
from ..probes.machine import Machine

WINDOWS_PATH_LIMIT = 260
LONGEST_ENTRY = 150  # a hash folder, a temporary folder in it, and a kernel's file name
MOST_ENTRIES = 2000  # the newest; a cache can hold tens of thousands
MOST_NAMED = 20
MOVE_IT = say("triton_cache.move")
_ENTRY = re.compile(r"[0-9a-f]{32,64}|[A-Z2-7]{52}|[\w-]{43}")


def folder_of(machine: Machine) -> str:
    home = machine.variable("TRITON_HOME") or machine.variable(
        "USERPROFILE" if machine.windows else "HOME"
    )
    return machine.variable("TRITON_CACHE_DIR") or os.path.join(home, ".triton", "cache")


def _is_stale(machine: Machine, file: Path) -> bool:
    if file.suffix == ".json":  # a crash or a power cut leaves these empty
        try:
            json.loads(file.read_bytes())
        except (ValueError, RecursionError):
            return True
    # Up to 3.3, Triton loads a compiled helper whichever Python it was made for.
    if re.fullmatch(r"(cuda_utils|__triton_launcher)\.(pyd|so)", file.name):
        data, own = file.read_bytes(), b"3%d" % machine.python[1]
        pythons = set(re.findall(rb"python(3\d+)\.dll", data))
        return machine.triton_series <= (3, 3) and (not data or bool(pythons - {own}))
    return False


def _stale_entries(machine: Machine, entries: list[Path]) -> Iterator[Path]:
    for entry in entries:
        try:
            if any(_is_stale(machine, file) for file in entry.iterdir()):
                yield entry
        except OSError:
            continue  # another Triton may be writing or clearing it


def _stale(machine: Machine, folder: str) -> Iterator[Finding]:
    try:
        with os.scandir(folder) as listing:
            newest = sorted(listing, key=lambda entry: -entry.stat().st_mtime)
    except OSError:
        return
    entries = [Path(entry.path) for entry in newest if _ENTRY.fullmatch(entry.name)]
    if stale := list(_stale_entries(machine, entries[:MOST_ENTRIES])):
        summary = say("triton_cache.stale")
        fix = say("triton_cache.delete", folder=folder)
        if len(entries) < len(newest):  # the user keeps other things there
            fix = say("triton_cache.delete_listed")
        else:
            stale = stale[:MOST_NAMED]
        yield Finding("stale-cache", "warning", summary, fix, detail="\n".join(map(str, stale)))


def findings(machine: Machine) -> Iterator[Finding]:
    folder = folder_of(machine)
    if machine.windows and len(folder) + LONGEST_ENTRY > WINDOWS_PATH_LIMIT:
        summary = say(
            "triton_cache.long_path", length=len(folder), limit=WINDOWS_PATH_LIMIT, folder=folder
        )
        yield Finding("long-cache-path", "warning", summary, MOVE_IT)
    chosen = machine.variable("TRITON_CACHE_DIR") or machine.variable("TRITON_HOME")
    if machine.windows and machine.triton_series >= (3, 5) and not chosen.isascii():
        summary = say("triton_cache.not_ascii", folder=chosen)
        fix = say("triton_cache.remove_home", then=MOVE_IT)
        yield Finding("cache-unreadable-name", "warning", summary, fix)
    whole = Path(os.path.abspath(folder))
    nearest = next((path for path in (whole, *whole.parents) if os.path.exists(path)), None)
    if nearest is None or not (os.path.isdir(nearest) and os.access(nearest, os.W_OK)):
        summary = say("triton_cache.unwritable", folder=folder)
        fix = say("triton_cache.choose_folder")
        yield Finding("cache-unwritable", "warning", summary, fix)
    yield from _stale(machine, folder)
