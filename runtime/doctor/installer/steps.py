"""Runs the install script's steps before and after its download. Each looks at the machine anew."""

from __future__ import annotations

import contextlib
import hashlib
import shutil
import signal
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...system import storage
from ...system.paths import PACK
from .. import machine, releases
from ..examination import examine
from ..machine import Machine
from . import install_script, planning
from .planning import HEADER_FOLDERS, NoScript
from .swap import RECORD_BYTES, Place, Swap

JUDGED = "judged.json"  # in the work folder: what `plan` saw and decided
EVERY_PACKAGE = "*.dist-info"
BACKUP = "The folders that it replaced are in {}. Delete that when you no longer need them."
RETRY = "Close ComfyUI, then run this script again."


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Keeps a second window from undoing this run. A lock, unlike a file, ends with a kill."""
    with open(__file__, "rb") as file:
        try:
            if sys.platform == "win32":
                import msvcrt

                file.seek(2**30)  # past the end, since locked bytes cannot be read
                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise NoScript("This script is running in another window.") from None
        except OSError:
            pass  # some network drives have no locks
        yield


def _on_being_stopped(handler: Any) -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):
        if number := getattr(signal, name, None):
            signal.signal(number, handler)


def _tell(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed window must not stop an undo
        print(text, flush=True)


def _ask() -> None:
    print("Close ComfyUI first. Then type y and press Enter to go on: ", end="", flush=True)
    if not sys.stdin.readline().strip().lower().startswith("y"):
        raise NoScript("")


def _end(swap: Swap) -> None:
    if swap.end():
        _tell(BACKUP.format(swap.backup))


def _undo(swap: Swap, work: Path) -> bool:
    """Puts the old folders back if it safely can, and tells whether the run is over."""
    if names := ", ".join(swap.changed_by_others()):
        _tell(f"An unfinished run was not undone, because these have changed since: {names}.")
        _end(swap)
        return True
    shutil.rmtree(work, ignore_errors=True)
    with contextlib.suppress(OSError):
        if swap.undo(work):
            _end(swap)
            _tell("It was not set up. The folders that it changed are back as they were.")
            return True
    _tell(f"Some folders could not be put back. {RETRY}")
    return False


def _plan(place: Place, work: Path, triton_only: bool) -> bool:
    name = install_script.subject(triton_only)
    _tell(f"This script sets up {name} for the ComfyUI that uses this Python:\n  {sys.executable}")
    for swap in Swap.unfinished(place):
        if not swap.changed_by_others():
            _tell("An earlier run was cut off. That has to be undone first.")
            _ask()
        is_over = _undo(swap, work)
        shutil.rmtree(work, ignore_errors=True)
        if not is_over:
            return False
    for earlier in (*place.site.glob("sage-*.tmp/old"), *place.site.glob("sage-*.tmp/moving")):
        _tell("A script from an earlier release was cut off, and cannot be undone safely.")
        _tell(BACKUP.format(earlier))
    _tell("Looking at what is installed now. This can take a minute.")
    packages = place.stamps([EVERY_PACKAGE])
    examination = examine(machine.in_full())
    here = examination.machine
    plan = planning.make(here, examination.evidence, triton_only)
    old = place.stamps(plan.folders)
    steps = planning.describe(here, plan)
    if old:
        steps.append(f"Move these to a backup: {', '.join(sorted(old))}.")
    _tell("\n".join(f"  - {step}" for step in steps))
    _tell("It never changes torch. It checks the result with the doctor.")
    _tell("If anything fails, it puts back what was there.")
    _ask()
    known = [finding.id for finding in examination.findings if finding.severity == "error"]
    judged = {
        "patterns": plan.folders,
        "seen": packages | old,
        "known": known,
        "alone": triton_only,
    }
    shutil.rmtree(work, ignore_errors=True)
    (work / "new").mkdir(parents=True)
    storage.write_object(work / JUDGED, judged, RECORD_BYTES)
    for each in plan.installs:
        line = releases.pinned(here, each.requirement)
        listed = install_script.PACKAGES if line else install_script.UNVERIFIED
        with (work / listed).open("a") as file:
            print(line or each.requirement, file=file)
    if plan.headers:
        (work / install_script.HEADERS).write_text(plan.headers)
    _tell("Downloading. Nothing is changed until everything has arrived and been checked.")
    return True


def _unpack_headers(place: Place, work: Path) -> None:
    """Unpacks Python's headers, and keeps other packages' beside them."""
    link = (work / install_script.HEADERS).read_text()
    try:
        found = hashlib.sha256((work / "headers.zip").read_bytes()).hexdigest()
        if (published := releases.checksum_of(link)) and found != published:
            sums = f"Its SHA-256 is {found}, and should be {published}."
            raise NoScript(f"{link} is not the published file. {sums}")
        for name in HEADER_FOLDERS:
            if place.of(name).is_dir():
                shutil.copytree(place.of(name), work / "new" / name, copy_function=shutil.copy)
        with zipfile.ZipFile(work / "headers.zip") as archive:
            archive.extractall(work / "new")
    except (OSError, zipfile.BadZipFile) as error:
        raise NoScript(install_script.NOT_DOWNLOADED) from error


def _apply(here: Machine, place: Place, work: Path) -> bool:
    judged = storage.read_object(work / JUDGED, RECORD_BYTES)
    # The question and the download may have taken hours.
    if not judged or place.stamps([EVERY_PACKAGE, *judged["patterns"]]) != judged["seen"]:
        raise NoScript("Your packages have changed since this script looked at them. Run it again.")
    if (work / install_script.HEADERS).exists():
        _unpack_headers(place, work)
    triton_only = bool(judged.get("alone"))
    name = install_script.subject(triton_only)
    expectation = "--expect-triton" if triton_only else "--expect-sage"
    swap, works = Swap.begin(place, judged["patterns"], work / "new"), False
    try:
        _on_being_stopped(signal.default_int_handler)
        swap.move_in(work / "new")
        _tell("Checking with the doctor. This can take a few minutes.")
        check = [*here.python_words, str(PACK), "doctor", expectation, *judged["known"]]
        works = subprocess.run(check, stdin=subprocess.DEVNULL).returncode == 0
    except OSError as error:
        _tell(f"A folder could not be moved ({error.strerror or error}). {RETRY}")
    except KeyboardInterrupt:
        pass
    _on_being_stopped(signal.SIG_IGN)
    if works:
        _end(swap)
        _tell(f"{name} is installed and works. Start ComfyUI as usual: it needs no flag.")
    else:
        _undo(swap, work)
    return works


def run(step: str, triton_only: bool = False) -> int:
    """Runs one step, and returns the exit status: 0 where the script may go on."""
    machine.hide_what_comfyui_does_not_see()
    here = machine.at_a_glance()
    place = Place(Path(here.site_packages), Path(here.executable).parent)
    work = place.site / install_script.WORK
    try:
        if not (place.site.is_dir() and place.site.samefile(".")):  # where the script downloads to
            raise NoScript(install_script.MOVED)
        with _alone():
            if step == "plan":
                return int(not _plan(place, work, triton_only))
            try:
                return int(not _apply(here, place, work))
            finally:
                shutil.rmtree(work, ignore_errors=True)
    except NoScript as reason:
        _tell(f"{reason} {install_script.NOT_INSTALLED}".strip())
    except OSError as error:
        _tell(f"Python's folder cannot be written to. {error}")
    except KeyboardInterrupt:
        _tell(install_script.NOT_INSTALLED)
    return 1
