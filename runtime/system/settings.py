"""Reads and saves settings.json, with ATTENTION_ROUTER_BACKEND on top, and lists what it allows."""

from __future__ import annotations

import contextlib
import difflib
import os
import reprlib
import shutil
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...kernels.registry import ADAPTERS, UNNAMED
from ...messages.message import said_by, say
from . import paths
from .findings import Finding
from .storage import Home, UnreadableFile, editing, read_object, write_object

# Saved workflows and settings depend on these, so the lists are the same on every machine.
_ALL = dict.fromkeys(("auto", "sdpa", "sage", "comfy", "fastest", *ADAPTERS))
BACKENDS = tuple(name for name in _ALL if name not in UNNAMED)
ON_UNSUPPORTED = ("fallback", "error")
PRECISIONS = ("balanced", "exact")
SELECTOR_ID = "AttentionBackendSelect"
SELECTOR_TITLE = "Attention Backend Select"
COMPARE_ID, CAPTURE_ID = "AttentionCompare", "AttentionTrialCapture"
REPORTING_IDS = ("AttentionDiagnostics", "AttentionBenchmark")
VERSION = "1.0.0"

MOST_PROBLEMS = 10
MOST_BYTES = 64 * 1024
BACKEND_VARIABLE = "ATTENTION_ROUTER_BACKEND"


@dataclass(frozen=True)
class Settings:
    """The settings in force, with their defaults."""

    backend: str = "auto"
    precision: str = "balanced"
    sage_min_tokens: int = 1024
    guards: bool = True
    capture_failures: bool = False
    capture_max_mb: int = 128
    never_slower: bool = True
    allow_cudnn: bool = True
    provide_flash_attn: bool = False
    sparse_min_tokens: int = 12288


def is_switched_off() -> bool:
    """Says whether the variable ATTENTION_ROUTER turns the pack off."""
    return paths.unquoted(os.environ.get("ATTENTION_ROUTER", "")).lower() in _OFF


def backend_variable() -> str:
    """Returns the backend that the environment sets, if it names one."""
    chosen = paths.unquoted(os.environ.get(BACKEND_VARIABLE, "")).strip().lower()
    return chosen if chosen in BACKENDS else ""


_CHOICES = {"backend": BACKENDS, "precision": PRECISIONS}
_RANGES = {
    "sage_min_tokens": (0, 10**7),
    "capture_max_mb": (1, 2048),
    "sparse_min_tokens": (0, 10**7),
}
_ON, _OFF = ("true", "on", "yes", "1"), ("false", "off", "no", "0")  # for all the others


def parse(name: str, value: object) -> Any:
    """Reads one setting's value. Raises ValueError with the cause."""
    if name not in (known := list(vars(Settings()))):
        raise ValueError(say("setting.unknown", name=f"{name!r:.60}", settings=known))
    plain = int(value) if isinstance(value, float) and value.is_integer() else value
    text = "" if isinstance(plain, list | dict) else str(plain).strip().lower()
    if name in _CHOICES:
        if text in _CHOICES[name]:
            return text
        expected = say("setting.one_of", allowed=_CHOICES[name])
    elif name in _RANGES:
        least, most = _RANGES[name]
        # "1.024" in quotes may mean a thousand and twenty-four, so text must be digits alone.
        if text.isdecimal() and len(text) < 12 and least <= int(text) <= most:
            return int(text)
        expected = say("setting.whole_number", least=least, most=most)
    elif text in _ON + _OFF:
        return text in _ON
    else:
        expected = say("setting.switch")
    given = reprlib.repr(value)
    raise ValueError(say("setting.bad_value", name=name, value=given, expected=expected))


def _may_ask_for_exact(name: str, value: object, *near: str) -> bool:
    """Says whether an entry that is not understood may be a wish for exact attention."""
    is_near = difflib.get_close_matches(name, ("precision", *near), cutoff=0.7)
    return bool(is_near) or any(word in reprlib.repr(value).lower() for word in ("exact", "sdpa"))


class SettingsFile:
    """The user's settings.json. A mistake in it may cost speed, but never exactness."""

    def __init__(self, home: Home) -> None:
        self.path, self._findings = home.folder / "settings.json", home.findings
        self._last_read: dict[str, Any] = {}

    def _entries(self, problems: list[Finding]) -> dict[str, Any]:
        try:
            stored = read_object(self.path, MOST_BYTES, strict=True)
            self._last_read = {key.strip().lower(): value for key, value in stored.items()}
            self._last_read.pop("format", None)
            return self._last_read
        except UnreadableFile as error:
            summary = say("setting.file_ignored", path=self.path, cause=said_by(error))
            if not self._last_read:
                summary = say("setting.file_ignored_exact", path=self.path, cause=said_by(error))
            fix = say("setting.correct_file")
            problems.append(Finding("settings", "warning", summary, fix, subject="file"))
            return self._last_read or {"precision": "exact"}

    def _read(self) -> tuple[Settings, list[Finding]]:
        problems: list[Finding] = []
        values, mistakes = {}, []
        sources = [(str(self.path), *entry) for entry in self._entries(problems).items()]
        if chosen := paths.unquoted(os.environ.get(BACKEND_VARIABLE, "")):
            sources.append((BACKEND_VARIABLE, "backend", chosen))
        for source, name, value in sources:
            try:
                values[name] = parse(name, value)
            except ValueError as error:
                mistakes.append((source, name, value, said_by(error)))
        for source, name, value, mistake in mistakes:
            summary = say("setting.entry_ignored", source=source, mistake=mistake)
            if "precision" not in values and _may_ask_for_exact(name, value, "backend"):
                values["precision"] = "exact"
                summary = say("setting.entry_ignored_exact", source=source, mistake=mistake)
            fix = say("setting.correct_entry")
            problems.append(Finding("settings", "warning", summary, fix, subject=f"{name:.60}"))
        if rest := problems[MOST_PROBLEMS:]:
            summary = say("setting.more_ignored", path=self.path, count=len(rest))
            problems[MOST_PROBLEMS:] = [Finding("settings", "warning", summary, subject="more")]
        return Settings(**values), problems

    def peek(self) -> Settings:
        """Reads the settings without reporting what is wrong with the file."""
        return self._read()[0]

    def read(self) -> Settings:
        """Reads the settings, and brings the findings on the file up to date."""
        settings, problems = self._read()
        self._findings.withdraw("settings", keep=problems)
        for problem in problems:
            self._findings.note(problem)
        return settings

    def save(self, changes: dict[str, object]) -> Settings:
        """Changes these settings and keeps every other entry. Raises ValueError with the cause."""
        parsed = {name: parse(name, value) for name, value in changes.items()}
        if (chosen := backend_variable()) and parsed.get("backend", chosen) != chosen:
            raise ValueError(say("setting.outranked", variable=BACKEND_VARIABLE, backend=chosen))
        with editing(self.path):
            stored = read_object(self.path, MOST_BYTES).items()
            kept = {key: value for key, value in stored if key.strip().lower() not in parsed}
            write_object(self.path, {**kept, **parsed}, MOST_BYTES)
        return self.read()

    def repair(self) -> Path | None:
        """Rewrites a faulty file with its sound entries, and returns the backup of the old one.

        None where the file had no fault. Raises ValueError with the cause.
        """
        with editing(self.path):
            problems: list[Finding] = []
            entries, sound = self._entries(problems), {}
            for name, value in entries.items():
                with contextlib.suppress(ValueError):
                    sound[name] = parse(name, value)
            dropped = [entry for entry in entries.items() if entry[0] not in sound]
            if any(_may_ask_for_exact(*entry) for entry in dropped):
                sound.setdefault("precision", "exact")
            if backup := self._back_up() if problems or dropped else None:
                write_object(self.path, sound, MOST_BYTES)
        self.read()
        return backup

    def _back_up(self) -> Path:
        name = f"settings-backup-{time.strftime('%Y-%m-%d')}-{uuid.uuid4().hex[:6]}.json"
        backup = self.path.with_name(name)
        if os.path.isfile(self.path):
            shutil.copyfile(self.path, backup)  # so that a link stays a link
        else:
            self.path.rename(backup)  # a folder, or a broken link
        return backup
