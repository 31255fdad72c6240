"""The user's folder, and the files of results in it."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...messages.message import said_by, say
from . import paths, storage
from .findings import Finding, Findings
from .locks import Lock
from .storage import CannotOpen, NewerFormat, UnreadableFile

MOST_BYTES = 4 * 2**20
MOST_ENTRIES = 4000


class Home:
    def __init__(self, folder: Path | None = None, read_only: bool = False) -> None:
        self.findings = Findings()
        self.folder = folder or paths.home(self.findings)
        self.read_only = read_only  # the doctor changes nothing


class Store:
    """A file of results by key. They stay in memory where the folder cannot be written."""

    def __init__(self, home: Home, name: str) -> None:
        self._home, self.path = home, home.folder / name
        self._entries: dict[str, Any] | None = None
        # Changes that the file has missed. They outrank it, and go with the next that it takes.
        self._unsaved: deque[Callable[[dict[str, Any]], object]] = deque(maxlen=MOST_ENTRIES)
        self._lock = Lock()

    def _read(self) -> dict[str, Any]:
        entries = storage.read_object(self.path, MOST_BYTES).get("entries", {})
        if not isinstance(entries, dict):
            raise UnreadableFile(say("store.bad_entries"))
        return entries

    def _note_unreadable(self, error: UnreadableFile) -> None:
        summary = say("store.ignored", path=self.path, cause=said_by(error))
        self._home.findings.note(Finding(f"cache-unreadable:{self.path.name}", "info", summary))

    def entries(self) -> dict[str, Any]:
        with self._lock:
            if self._entries is None:
                self._entries = {}
                self.read_again()
            return self._entries

    def read_again(self) -> None:
        """Another ComfyUI may have added to the file."""
        with self._lock:
            try:
                ours, stored = self.entries(), self._read()
                for change in self._unsaved:
                    change(stored)
                self._entries = {**ours, **stored}
            except UnreadableFile as error:
                self._note_unreadable(error)

    def put(self, key: str, value: object, keep: bool = True) -> None:
        """Without `keep`, it lasts only for this process."""
        self._edit(lambda entries: entries.update({key: value}), keep)

    def remove(self, key: str) -> None:
        self._edit(lambda entries: entries.pop(key, None), key in self.entries())

    def clear(self) -> None:
        self._edit(dict.clear, os.path.exists(self.path))

    def _edit(self, change: Callable[[dict[str, Any]], object], keep: bool) -> None:
        with self._lock:
            edited = dict(self.entries())  # other threads may be going through the old one
            change(edited)
            self._entries = dict(list(edited.items())[-MOST_ENTRIES:])
            if keep:
                self._unsaved.append(change)
                if not self._home.read_only:
                    self._save()

    def _save(self) -> None:
        try:
            with storage.locked(self._home.folder):
                entries = self._read_or_set_aside()
                for change in self._unsaved:
                    change(entries)
                kept = dict(list(entries.items())[-MOST_ENTRIES:])
                storage.write_object(self.path, {"entries": kept}, MOST_BYTES)
            self._unsaved.clear()
        except UnreadableFile as error:
            self._note_unreadable(error)
        except OSError as error:
            summary = say("store.read_only", folder=self.path.parent, cause=storage.cause(error))
            fix = say("store.choose_folder", variable=paths.HOME_VARIABLE)
            self._home.findings.note(Finding("home-read-only", "info", summary, fix))

    def _read_or_set_aside(self) -> dict[str, Any]:
        try:
            return self._read()
        except (NewerFormat, CannotOpen):
            raise  # the file may be sound, so it stays as it is
        except UnreadableFile as error:
            self._note_unreadable(error)
        damaged = Path(os.path.realpath(self.path))
        with contextlib.suppress(FileNotFoundError):
            os.replace(damaged, damaged.with_suffix(".damaged"))
        return {}
