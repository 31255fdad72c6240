"""Names the cause and the fix where Triton is missing, unsuited or fails, or its cache is bad."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...messages.message import Text, say
from ..system.findings import Finding, lines, sentences
from ..system.paths import PACK
from . import ptxas, releases
from .evidence import Evidence
from .imports import COMPILER
from .inventory import dotted
from .machine import Machine
from .triton_needs import bad_cc, stopped

CLOSE_AND_INSTALL = say("triton.install")
WINDOWS_PATH_LIMIT = 260
LONGEST_ENTRY = 150  # a hash folder, a temporary folder in it, and a kernel's file name
MOST_ENTRIES = 2000  # the newest; a cache can hold tens of thousands
MOST_NAMED = 20
MOVE_IT = say("triton_cache.move")
_ENTRY = re.compile(r"[0-9a-f]{32,64}|[A-Z2-7]{52}|[\w-]{43}")


def _awkward_paths(machine: Machine) -> Iterator[Finding]:
    for what, place, fix in (
        ("Python", machine.executable, say("triton.else_move_comfyui")),
        ("The temporary folder", machine.variable("TEMP"), say("triton.else_move_temp")),
        ("Triton's cache", _cache_folder(machine), say("triton.else_move_cache")),
    ):
        summary = say("triton.not_ascii", place=place)
        if place.isascii():
            summary = say("triton.space", place=place)
        if " " in place or not place.isascii():
            yield Finding("awkward-path", "warning", summary, fix, subject=what)


def _reinstall(machine: Machine, release: tuple[int, ...]) -> Finding:
    if machine.windows and "triton" in machine.packages:
        summary = say("triton.wrong_package")
        remove = machine.pip("uninstall", "-y", "triton", "triton-windows")
        command = f"{remove}\n{releases.triton_install(machine, release)}"
        return Finding("triton-wrong-package", "error", summary, CLOSE_AND_INSTALL, command)
    command = releases.triton_install(machine, release, "--force-reinstall", "--no-deps")
    return replace(stopped("triton-fails", say("triton.fails"), CLOSE_AND_INSTALL), command=command)


def _unexplained(machine: Machine, evidence: Evidence) -> Iterator[Finding]:
    stage, own = evidence.triton.failed, machine.triton_series
    if stage == "C helper" and "CC" in machine.environ:
        yield bad_cc(machine)
    elif stage == "C helper" and not machine.windows:
        fix = say("triton.install_build_tools")
        yield stopped("compiler-fails", say("triton.compiler_fails"), fix)
    elif stage == "ptxas" and '"' in (place := f"{machine.executable} {PACK}"):
        fix = say("triton.move_from_quote")
        yield replace(stopped("awkward-path", say("triton.quote"), fix, "Python"), detail=place)
    else:
        # Turing's last Triton is kept, even beside a torch that pairs with a later one.
        keeps = machine.arch == releases.TURING and releases.serves_the_gpu(machine, own)
        if release := (own if keeps else releases.published_pair(machine) or own):
            yield _reinstall(machine, release)
        else:
            yield stopped("triton-fails", say("triton.fails"), say("triton.stray_folder"))
        yield from _awkward_paths(machine) if machine.windows and stage != "import" else ()


def _pairing(machine: Machine, evidence: Evidence, torch_changes: bool) -> Finding | None:
    pair, own = releases.published_pair(machine), machine.triton_series
    if pair and (own in ((), pair) or (torch_changes and not machine.windows)):
        return None  # on Linux, a new torch brings its own
    fix = sentences(releases.without_triton(machine), say("package.remove"))
    torch = machine.torch.version
    command = machine.pip("uninstall", "-y", "triton", "triton-windows")
    if pair:
        fix, command = CLOSE_AND_INSTALL, releases.triton_install(machine, pair)
        if machine.windows and "triton" in machine.packages:
            command = _reinstall(machine, pair).command
    if evidence.triton_breaks_torch:
        summary = say("triton.breaks_torch", triton=machine.triton, torch=torch)
        detail = evidence.packages[COMPILER].cause
        return Finding("triton-mismatch", "error", summary, fix, command, detail)
    if not pair:
        return None
    if machine.arch >= 100 and own < (3, 3):
        summary = say("triton.unknown_gpu", triton=machine.triton)
        return Finding("triton-blackwell", "error", summary, fix, command)
    summary = say("triton.mismatch", triton=machine.triton, torch=torch, needed=dotted(pair))
    if torch_changes:
        return Finding("triton-mismatch", "warning", summary, fix, command)
    if not releases.triton_worth_adding(machine) or evidence.triton.failed:
        return None
    return Finding("triton-mismatch", "info", summary, say("triton.change_if_needed"), command)


def _gain(machine: Machine, evidence: Evidence) -> Text:
    """Says what Triton would add on this machine. No advice to install goes without it."""
    if machine.arch <= releases.TURING:
        return say("worth.triton_for_sage")
    has_kitchen = evidence.has_kitchen(machine)
    return sentences(
        say("worth.triton_choice") if has_kitchen else say("worth.triton_first"),
        "" if machine.torch.has_flash else say("worth.triton_exact"),
    )


def _absent(machine: Machine, evidence: Evidence, has_script: bool) -> Iterator[Finding]:
    if not (release := releases.triton_worth_adding(machine)):
        is_new = machine.torch.series > (2, max(releases.TRITON_FOR_TORCH))
        if is_new and machine.torch.cuda and machine.arch > releases.TURING:
            fix = releases.without_triton(machine)
            yield Finding.of("triton.absent", "info", "triton-absent", fix=fix)
        return
    summary = sentences(say("triton.absent"), _gain(machine, evidence))
    if has_script:
        fix, command = say("triton.added_by_script"), machine.script_command(triton_only=True)
        yield Finding("triton-absent", "info", summary, fix, command, offers_triton_script=True)
        return
    fix = say("triton.add")
    yield Finding("triton-absent", "info", summary, fix, releases.triton_install(machine, release))
    wanted = any(package.lacks_triton for package in evidence.packages.values())
    for need in evidence.unmet_needs:
        yield replace(need, severity="error" if wanted else "info")


def _failure(machine: Machine, evidence: Evidence, is_replaced: bool) -> list[Finding]:
    progress, found = evidence.triton, evidence.unmet_needs
    lacks_ptxas = progress.failed == "ptxas" and any(slot.path is None for slot in evidence.slots)
    is_cured = is_replaced and progress.failed != "C helper"
    if not (evidence.needs.get(str(progress.failed)) or lacks_ptxas or is_cured):
        known = {finding.id for finding in found}
        found = [f for f in _unexplained(machine, evidence) if f.id not in known] + found
    if found:
        found[0] = replace(found[0], detail=lines(found[0].detail, progress.message))
    # With no GPU to use it on, a broken Triton costs nothing.
    return found if machine.gpus else [replace(each, severity="warning") for each in found]


def is_in_use(machine: Machine) -> bool:
    """Tells whether the GPU is new enough for this Triton's attention kernels."""
    return not machine.gpus or releases.serves_the_gpu(machine, machine.triton_series)


def findings(
    machine: Machine, evidence: Evidence, torch_changes: bool, has_script: bool, is_explained: bool
) -> Iterator[Finding]:
    """Reports what is wrong with Triton, or offers it where there is none.

    `is_explained` says that its failed import was traced to something else, such as a stray folder.
    """
    progress = evidence.triton
    if machine.other_vendor or (is_explained and progress.failed == "import"):
        return
    if not evidence.slots:
        if torch_changes and not machine.windows:  # the new torch brings Triton
            yield from evidence.unmet_needs if releases.triton_worth_adding(machine) else ()
        else:
            yield from _absent(machine, evidence, has_script)
        return
    if pairing := _pairing(machine, evidence, torch_changes):
        yield pairing
    will_be_used = is_in_use(machine) or (pairing and releases.triton_worth_adding(machine))
    if progress.ran_out:
        yield Finding.of("triton.ran_out", "info", "unseen", "triton", detail=progress.message)
    elif progress.failed == "import" or (progress.failed and will_be_used):
        is_replaced = pairing is not None or (torch_changes and not machine.windows)
        yield from _failure(machine, evidence, is_replaced and not releases.triton_pairs(machine))
    if is_in_use(machine):
        yield from ptxas.findings(machine, evidence.slots)
    elif machine.arch == releases.TURING and not will_be_used:
        yield Finding.of("triton.turing", "info", "triton-turing", triton=machine.triton)


def _cache_folder(machine: Machine) -> str:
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


def cache_findings(machine: Machine) -> Iterator[Finding]:
    """Reports what is wrong with Triton's own cache, which the probe goes around. It only reads."""
    folder = _cache_folder(machine)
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
        yield Finding.of("triton_cache.unwritable", "warning", "cache-unwritable", folder=folder)
    yield from _stale(machine, folder)
