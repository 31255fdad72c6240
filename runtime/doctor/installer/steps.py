"""The install script's steps before and after its download. Each judges the machine as it is."""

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
from ..examination import examine
from ..probes import machine
from ..probes.machine import Machine
from ..wheels import checksums
from . import planning, words
from .planning import HEADER_FOLDERS, NoScript
from .swap import RECORD_BYTES, Place, Swap

JUDGED = "judged.json"  # in the work folder: what `plan` saw and decided
EVERY_PACKAGE = "*.dist-info"


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """A second window would undo the first one's run. A lock, unlike a file, ends with a kill."""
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
            raise NoScript(words.BUSY) from None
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
    print(words.QUESTION, end="", flush=True)
    if not sys.stdin.readline().strip().lower().startswith("y"):
        raise NoScript("")


def _end(swap: Swap) -> None:
    if swap.end():
        _tell(words.BACKUP.format(swap.backup))


def _undo(swap: Swap, work: Path) -> bool:
    """Whether the run is over, undone or not."""
    if others := swap.changed_by_others():
        _tell(words.LEFT.format(", ".join(others)))
        _end(swap)
        return True
    shutil.rmtree(work, ignore_errors=True)
    with contextlib.suppress(OSError):
        if swap.undo(work):
            _end(swap)
            _tell(words.PUT_BACK)
            return True
    _tell(words.STUCK)
    return False


def _plan(place: Place, work: Path, triton_only: bool) -> bool:
    _tell(f"{words.FOR_WHOM.format(words.subject(triton_only))}\n  {sys.executable}")
    for swap in Swap.unfinished(place):
        if not swap.changed_by_others():
            _tell(words.INTERRUPTED)
            _ask()
        is_over = _undo(swap, work)
        shutil.rmtree(work, ignore_errors=True)
        if not is_over:
            return False
    for earlier in (*place.site.glob("sage-*.tmp/old"), *place.site.glob("sage-*.tmp/moving")):
        _tell(f"{words.LEFT_BY_OLDER} {words.BACKUP.format(earlier)}")
    _tell(words.LOOKING)
    packages = place.stamps([EVERY_PACKAGE])
    examination = examine(machine.in_full())
    here = examination.machine
    plan = planning.make(here, examination.evidence, triton_only)
    old = place.stamps(plan.folders)
    steps = planning.told(here, plan) + [words.SET_ASIDE.format(", ".join(sorted(old)))] * bool(old)
    _tell("\n".join([*(f"  - {step}" for step in steps), *words.PROMISES]))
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
        line = checksums.pinned(here, each.requirement)
        with (work / (words.PACKAGES if line else words.UNVERIFIED)).open("a") as file:
            print(line or each.requirement, file=file)
    if plan.headers:
        (work / words.HEADERS).write_text(plan.headers)
    _tell(words.DOWNLOADING)
    return True


def _unpack_headers(place: Place, work: Path) -> None:
    """Other packages' headers are kept beside the new ones."""
    link = (work / words.HEADERS).read_text()
    try:
        found = hashlib.sha256((work / "headers.zip").read_bytes()).hexdigest()
        if (published := checksums.of_link(link)) and found != published:
            raise NoScript(words.MISMATCH.format(link, found, published))
        for name in HEADER_FOLDERS:
            if place.of(name).is_dir():
                shutil.copytree(place.of(name), work / "new" / name, copy_function=shutil.copy)
        with zipfile.ZipFile(work / "headers.zip") as archive:
            archive.extractall(work / "new")
    except (OSError, zipfile.BadZipFile) as error:
        raise NoScript(words.NOT_DOWNLOADED) from error


def _apply(here: Machine, place: Place, work: Path) -> bool:
    judged = storage.read_object(work / JUDGED, RECORD_BYTES)
    # The question and the download may have taken hours.
    if not judged or place.stamps([EVERY_PACKAGE, *judged["patterns"]]) != judged["seen"]:
        raise NoScript(words.OVERTAKEN)
    if (work / words.HEADERS).exists():
        _unpack_headers(place, work)
    triton_only = bool(judged.get("alone"))
    expectation = "--expect-triton" if triton_only else "--expect-sage"
    swap, works = Swap.begin(place, judged["patterns"], work / "new"), False
    try:
        _on_being_stopped(signal.default_int_handler)
        swap.move_in(work / "new")
        _tell(words.CHECKING)
        check = [*here.python_words, str(PACK), "doctor", expectation, *judged["known"]]
        works = subprocess.run(check, stdin=subprocess.DEVNULL).returncode == 0
    except OSError as error:
        _tell(words.NOT_MOVED.format(error.strerror or error))
    except KeyboardInterrupt:
        pass
    _on_being_stopped(signal.SIG_IGN)
    if works:
        _end(swap)
        _tell(words.DONE.format(words.subject(triton_only)))
    else:
        _undo(swap, work)
    return works


def run(step: str, triton_only: bool = False) -> int:
    """The exit status: 0 where the script may go on."""
    machine.hide_what_comfyui_does_not_see()
    here = machine.at_a_glance()
    place = Place(Path(here.site_packages), Path(here.executable).parent)
    work = place.site / words.WORK
    try:
        if not (place.site.is_dir() and place.site.samefile(".")):  # where the script downloads to
            raise NoScript(words.MOVED)
        with _alone():
            if step == "plan":
                return int(not _plan(place, work, triton_only))
            try:
                return int(not _apply(here, place, work))
            finally:
                shutil.rmtree(work, ignore_errors=True)
    except NoScript as reason:
        _tell(f"{reason} {words.NOT_INSTALLED}".strip())
    except OSError as error:
        _tell(f"{words.READ_ONLY} {error}")
    except KeyboardInterrupt:
        _tell(words.NOT_INSTALLED)
    return 1
