"""Reads and writes the JSON files in the user's folder: forgiving to read, atomic to write."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...messages.message import Text, as_json, from_json, said_by, say
from . import paths
from .findings import Finding, Findings
from .sync import Lock

FORMAT = 1
LOCK_SECONDS = 10.0
ABANDONED_SECONDS = 60.0  # a draft this old belongs to a process that was killed
_DRAFT = re.compile(r"\..+\.(json|safetensors)\.[0-9a-f]{8}")
_STRING_OR_LITERAL = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*"?)|true|false|null', re.IGNORECASE)
LONGEST_MENDED = 2**16  # characters. Nobody writes True or FALSE by hand in a longer file
MOST_BYTES = 4 * 2**20  # of a Store's file
MOST_TEXT_BYTES = 2**20
MOST_ENTRIES = 4000


class UnreadableFile(ValueError):
    """A file holds nothing that the pack can use."""


class MaybeSound(UnreadableFile):
    """A later release wrote the file, or the system refused it, so it must be left as it is."""


def _patiently(action: Callable[[], Any]) -> Any:
    """Windows refuses a file for as long as another process, or a virus scanner, has it open."""
    for wait in (0.01, 0.05, 0.2):
        try:
            return action()
        except PermissionError:
            time.sleep(wait)
    return action()


def read_object(path: Path, most_bytes: int, strict: bool = False) -> dict[str, Any]:
    """Reads a file's JSON object, which is empty where the file is missing.

    A blank file and a broken link count as missing, unless `strict`.
    """
    try:
        with _patiently(lambda: path.open("rb")) as file:
            raw = file.read(most_bytes + 1)
    except OSError as error:
        is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        if is_missing and not (strict and os.path.islink(path)):
            return {}
        raise MaybeSound(say("file.cannot_open", cause=error.strerror)) from error
    if len(raw) > most_bytes:
        raise UnreadableFile(say("file.too_large", kib=most_bytes // 1024))
    try:
        text = raw.decode(json.detect_encoding(raw))
        if len(text) <= LONGEST_MENDED:
            text = _STRING_OR_LITERAL.sub(lambda found: found[1] or found[0].lower(), text)
        content = json.loads(text, object_hook=from_json) if text.strip() else {}
    except UnicodeDecodeError as error:
        raise UnreadableFile(say("file.not_text")) from error
    except (ValueError, RecursionError) as error:
        raise UnreadableFile(say("file.not_json", cause=error)) from error
    if not isinstance(content, dict) or (strict and not text.strip()):
        raise UnreadableFile(say("file.not_object"))
    if str(content.get("format", FORMAT)).strip() not in (str(FORMAT), f"{FORMAT}.0"):
        found = f"{content['format']!r:.40}"
        raise MaybeSound(say("file.newer_format", found=found, known=FORMAT))
    return content


def read_text(path: Path) -> str:
    """Reads the start of someone else's text file, or nothing where it cannot be opened."""
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_TEXT_BYTES)
    except (OSError, ValueError):
        return ""
    return raw.decode(json.detect_encoding(raw), "replace")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Locks a folder from reading a file to replacing it, since ComfyUIs may share it."""
    from filelock import FileLock  # the doctor only reads, and must run without it

    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(NotImplementedError):  # some network drives have no locks
            stack.enter_context(FileLock(folder / ".lock", timeout=LOCK_SECONDS))
        yield


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces a file in one step, so that a crash leaves the old one or the new."""
    path = Path(os.path.realpath(path))  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    for old in (each for each in path.parent.iterdir() if _DRAFT.fullmatch(each.name)):
        with contextlib.suppress(OSError):
            if time.time() - old.stat().st_mtime > ABANDONED_SECONDS:
                old.unlink()
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        _patiently(lambda: os.replace(draft, path))
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_object(path: Path, content: dict[str, Any], most_bytes: int) -> None:
    """Writes a JSON object, or raises UnreadableFile where it could not be read back."""
    content = {"format": FORMAT, **content}
    for indent in (2, None):
        with contextlib.suppress(RecursionError):
            text = json.dumps(content, indent=indent, ensure_ascii=False, default=as_json)
            raw = f"{text}\n".encode(errors="backslashreplace")
            if len(raw) <= most_bytes:
                return write_atomically(path, raw)
    raise UnreadableFile(say("file.would_grow", kib=most_bytes // 1024))


def cause(error: OSError) -> Text:
    """Says why the system refused a file."""
    return error.strerror or (say("file.locked") if isinstance(error, TimeoutError) else str(error))


class Home:
    """The user's folder, with the findings of this process."""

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

    def _read(self, is_saving: bool = False) -> dict[str, Any]:
        """Reads the entries, with the unsaved changes. A save sets a damaged file aside."""
        try:
            entries = read_object(self.path, MOST_BYTES).get("entries", {})
            if not isinstance(entries, dict):
                raise UnreadableFile(say("store.bad_entries"))
        except UnreadableFile as error:
            if not is_saving or isinstance(error, MaybeSound):
                raise
            self._note_unreadable(error)
            entries, damaged = {}, Path(os.path.realpath(self.path))
            with contextlib.suppress(FileNotFoundError):
                os.replace(damaged, damaged.with_suffix(".damaged"))
        for change in self._unsaved:
            change(entries)
        return entries

    def _note_unreadable(self, error: UnreadableFile) -> None:
        summary = say("store.ignored", path=self.path, cause=said_by(error))
        finding = Finding("cache-unreadable", "info", summary, subject=self.path.name)
        self._home.findings.note(finding)

    def entries(self) -> dict[str, Any]:
        """Returns the results by key, and reads the file on first use."""
        with self._lock:
            if self._entries is None:
                self._entries = {}
                self.read_again()
            return self._entries

    def read_again(self) -> None:
        """Takes in what another ComfyUI may have added to the file."""
        with self._lock:
            try:
                self._entries = self.entries() | self._read()
            except UnreadableFile as error:
                self._note_unreadable(error)

    def put(self, key: str, value: object) -> None:
        self._edit(lambda entries: entries.update({key: value}))

    def remove(self, key: str) -> None:
        if key in self.entries():
            self._edit(lambda entries: entries.pop(key, None))

    def clear(self) -> None:
        if self.entries() or os.path.exists(self.path):
            self._edit(dict.clear)

    def _edit(self, change: Callable[[dict[str, Any]], object]) -> None:
        with self._lock:
            edited = dict(self.entries())  # other threads may be going through the old one
            change(edited)
            self._entries = dict(list(edited.items())[-MOST_ENTRIES:])
            self._unsaved.append(change)
            if not self._home.read_only:
                self._save()

    def _save(self) -> None:
        try:
            with locked(self._home.folder):
                kept = dict(list(self._read(is_saving=True).items())[-MOST_ENTRIES:])
                write_object(self.path, {"entries": kept}, MOST_BYTES)
            self._unsaved.clear()
        except UnreadableFile as error:
            self._note_unreadable(error)
        except OSError as error:
            summary = say("store.read_only", folder=self.path.parent, cause=cause(error))
            fix = say("store.choose_folder", variable=paths.HOME_VARIABLE)
            self._home.findings.note(Finding("home-read-only", "info", summary, fix))


@contextlib.contextmanager
def editing(path: Path) -> Iterator[None]:
    """Locks a file that users edit too. Raises ValueError with the cause of a failed edit."""
    try:
        with locked(path.parent):
            yield
    except UnreadableFile as error:
        raise ValueError(say("setting.left_alone", path=path, cause=said_by(error))) from error
    except OSError as error:
        raise ValueError(say("setting.unwritable", path=path, cause=cause(error))) from error
