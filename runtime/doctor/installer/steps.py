"""Runs the install script's steps before and after its download. Each looks at the machine anew.

The swap of folders can be undone after a kill at any point. The old ones go to a backup, which
nothing here deletes. Until the swap is over, the backup also holds a record of the old folders and
the new ones, so an undo can tell both from anyone else's.
"""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...system import storage
from ...system.paths import PACK
from .. import builds, machine
from ..examination import examine
from ..machine import Machine
from . import install_script, planning
from .planning import HEADER_FOLDERS, NoScript

RECORD, RECORD_BYTES = "unfinished.json", 2**20
Stamps = dict[str, str]  # by the name of a folder


def _stamp(path: Path) -> str:
    """Hashes a folder so that it survives a move and an import, but no edit or reinstall."""
    files = [path] if path.is_file() else []
    for parent, folders, names in os.walk(path):
        folders[:] = [name for name in folders if name != "__pycache__"]
        files += (Path(parent, name) for name in names)
    facts = [(str(f.relative_to(path)), (s := f.lstat()).st_size, s.st_mtime_ns) for f in files]
    return hashlib.sha256(ascii(sorted(facts)).encode()).hexdigest()


def _move(source: Path, target: Path) -> None:
    try:
        source.rename(target)
    except OSError as error:
        # Docker cannot rename an image's folders. A folder in use must not be copied instead.
        if error.errno != errno.EXDEV:
            raise
        shutil.move(source, target)


@dataclass(frozen=True)
class Place:
    """The folders of one Python that the script changes."""

    site: Path  # site-packages
    python: Path  # the folder of python.exe

    def of(self, name: str) -> Path:
        """Returns where a folder of this name belongs."""
        return (self.python if name.lower() in HEADER_FOLDERS else self.site) / name

    def stamps(self, patterns: Iterable[str]) -> Stamps:
        """Stamps each folder that matches a pattern."""
        return {
            name: _stamp(self.of(name))
            for pattern in patterns
            for name in fnmatch.filter(os.listdir(self.of(pattern).parent), pattern)
        }


@dataclass(frozen=True)
class Swap:
    """One exchange of installed folders for new ones, with its backup."""

    place: Place
    backup: Path
    patterns: list[str]
    old: Stamps
    new: Stamps

    @classmethod
    def begin(cls, place: Place, patterns: list[str], source: Path) -> Swap:
        """Writes the record of a swap, and moves nothing."""
        old, new = place.stamps(patterns), Place(source, source).stamps(patterns)
        backup = place.site / f"sage-backup-{time.strftime('%Y-%m-%d')}-{uuid.uuid4().hex[:6]}"
        record = {"patterns": patterns, "old": old, "new": new}
        storage.write_object(backup / RECORD, record, RECORD_BYTES)
        return cls(place, backup, patterns, old, new)

    @classmethod
    def unfinished(cls, place: Place) -> Iterator[Swap]:
        """Lists the swaps that were cut off. A backup with a damaged record is left alone."""
        for path in sorted(place.site.glob(f"sage-backup-*/{RECORD}")):
            with contextlib.suppress(storage.UnreadableFile, KeyError):
                record = storage.read_object(path, RECORD_BYTES)
                yield cls(place, path.parent, record["patterns"], record["old"], record["new"])

    def move_in(self, source: Path) -> None:
        """Moves the old folders to the backup, and the new ones into their place."""
        for name in self.old:
            _move(self.place.of(name), self.backup / name)
        for name in self.new:
            _move(source / name, self.place.of(name))

    def changed_by_others(self) -> list[str]:
        """Lists folders that changed since. An undo would delete them, or what they rely on."""
        now = self.place.stamps(self.patterns)
        foreign = {n for n in now if now[n] not in (self.old.get(n), self.new.get(n))}
        moved = (name for name in self.old if now.get(name) != self.old[name])
        return sorted(foreign | {name for name in moved if not os.path.lexists(self.backup / name)})

    def undo(self, trash: Path) -> bool:
        """Moves whole folders back, so it can be resumed, and tells whether all is as it was."""
        trash.mkdir(parents=True, exist_ok=True)
        for name, stamp in self.place.stamps(self.patterns).items():
            if stamp == self.new.get(name) and stamp != self.old.get(name):
                _move(self.place.of(name), trash / name)
        for name in self.old:
            if not os.path.lexists(self.place.of(name)):
                _move(self.backup / name, self.place.of(name))
        return self.place.stamps(self.patterns) == self.old

    def end(self) -> bool:
        """Closes the record, and tells whether the backup holds anything."""
        (self.backup / RECORD).unlink()
        with contextlib.suppress(OSError):
            self.backup.rmdir()
        return self.backup.exists()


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
        line = builds.pinned(here, each.requirement)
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
        if (published := builds.checksum_of(link)) and found != published:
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
