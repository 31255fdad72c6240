"""Reads and writes the pack's JSON files: forgiving to read, atomic to write."""

from __future__ import annotations

import contextlib
import json
import os
import re
import threading
import uuid
from pathlib import Path
from typing import Any

from . import paths as folders
from .findings import Finding, note

FORMAT = 1
CACHE_BYTES = 4 * 2**20
CACHE_ENTRIES = 4000
_STRING_OR_LITERAL = re.compile(r'"(?:[^"\\]|\\.)*"?|\b(true|false|null)\b', re.IGNORECASE)


class UnreadableFile(ValueError):
    pass


class NewerFormat(UnreadableFile):
    pass


def read_object(path: Path, most_bytes: int) -> dict[str, Any]:
    """The file's JSON object; empty where the file is missing or blank."""
    try:
        with path.open("rb") as file:
            raw = file.read(most_bytes + 1)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise UnreadableFile(f"it cannot be opened ({error.strerror})") from error
    if len(raw) > most_bytes:
        raise UnreadableFile(f"it is larger than the limit of {most_bytes // 1024} KiB")
    try:
        text = raw.decode(json.detect_encoding(raw))
        text = _STRING_OR_LITERAL.sub(lambda m: m[0].lower() if m[1] else m[0], text)
        content = json.loads(text) if text.strip() else {}
    except UnicodeDecodeError as error:
        raise UnreadableFile("it is neither UTF-8 nor UTF-16 text") from error
    except (ValueError, RecursionError) as error:
        raise UnreadableFile(f"it is not valid JSON ({error})") from error
    if not isinstance(content, dict):
        raise UnreadableFile("it does not hold a JSON object in braces")
    if str(content.get("format", FORMAT)).strip() not in (str(FORMAT), f"{FORMAT}.0"):
        raise NewerFormat(
            f"its format is {content['format']!r:.40}, and this release reads {FORMAT}"
        )
    return content


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_object(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, **content}, indent=2, ensure_ascii=False)
    write_atomically(path, f"{text}\n".encode(errors="backslashreplace"))


class Cache:
    """Results that can be made again. They stay in memory where the folder is read-only."""

    read_only = False  # the doctor changes nothing

    def __init__(self, name: str) -> None:
        self.name = name
        self._entries: dict[str, Any] | None = None
        self._lock = threading.RLock()

    @property
    def path(self) -> Path:
        return folders.home() / self.name

    def _on_disk(self) -> dict[str, Any] | None:
        """None where the file belongs to a newer release and must stay as it is."""
        try:
            entries = read_object(self.path, CACHE_BYTES).get("entries", {})
            if not isinstance(entries, dict):
                raise UnreadableFile('its "entries" is not an object')
        except UnreadableFile as error:
            summary = f"{self.path} was ignored: {error}. Its results are measured again."
            note(Finding(f"cache-unreadable:{self.name}", "info", summary))
            return None if isinstance(error, NewerFormat) else {}
        return entries

    def entries(self) -> dict[str, Any]:
        with self._lock:
            if self._entries is None:
                self._entries = self._on_disk() or {}
            return self._entries

    def put(self, key: str, value: object, keep: bool = True) -> None:
        with self._lock:
            entries = self.entries()
            entries[key] = value
            if len(entries) > CACHE_ENTRIES:
                del entries[next(iter(entries))]
            if keep and (stored := self._on_disk()) is not None:
                # Read again first: another ComfyUI may share the folder.
                self._write(dict([*stored.items(), (key, value)][-CACHE_ENTRIES:]))

    def clear(self) -> None:
        with self._lock:
            self._entries = {}
            if os.path.exists(self.path) and self._on_disk() is not None:
                self._write({})

    def reload(self) -> None:
        self._entries = None

    def _write(self, entries: dict[str, Any]) -> None:
        if self.read_only:
            return
        try:
            write_object(self.path, {"entries": entries})
        except OSError as error:
            summary = (
                f"{self.path.parent} cannot be written ({error.strerror}), so self-tests "
                "and timings are repeated after each start."
            )
            fix = "Set ATTENTION_ROUTER_HOME to a folder that you can write to."
            note(Finding("home-read-only", "info", summary, fix))
