"""Swaps installed folders for new ones, in a way that can be undone after a kill at any point.

The old folders go to a backup, which nothing here deletes. Until the swap is over, the backup also
holds a record of the old folders and the new ones, so an undo can tell both from anyone else's.
"""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ...system import storage
from .planning import HEADER_FOLDERS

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
