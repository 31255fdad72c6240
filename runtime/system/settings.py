"""The user's settings: settings.json, with ATTENTION_ROUTER_BACKEND on top."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from . import paths as folders
from . import plans
from .findings import Finding, note, withdraw
from .names import BACKENDS, PRECISIONS
from .storage import UnreadableFile, read_object, write_object

MOST_BYTES = 64 * 1024
BACKEND_VARIABLE = "ATTENTION_ROUTER_BACKEND"


@dataclass(frozen=True)
class Settings:
    backend: str = "auto"
    precision: str = "balanced"
    sage_min_tokens: int = 1024
    guards: bool = True
    capture_failures: bool = False
    capture_max_mb: int = 128


def _one_of(*allowed: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if isinstance(value, str) and value.strip().lower() in allowed:
            return value.strip().lower()
        raise ValueError(f"one of {', '.join(allowed)}")

    return parse


def _whole_number(least: int, most: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        # "1.024" in quotes may mean a thousand and twenty-four, so text must be digits alone.
        text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
        if text.isdecimal() and len(text) < 12 and least <= int(text) <= most:
            return int(text)
        raise ValueError(f"a whole number from {least} to {most}")

    return parse


def _switch(value: object) -> bool:
    text = str(value).strip().lower()
    if text in ("true", "on", "yes", "1", "false", "off", "no", "0"):
        return text in ("true", "on", "yes", "1")
    raise ValueError("true or false")


_PARSERS: dict[str, Callable[[object], Any]] = {
    "backend": _one_of(*BACKENDS),
    "precision": _one_of(*PRECISIONS),
    "sage_min_tokens": _whole_number(0, 10**7),
    "guards": _switch,
    "capture_failures": _switch,
    "capture_max_mb": _whole_number(1, 2048),
}
_current: Settings | None = None
_lock = threading.RLock()


def path() -> Path:
    return folders.home() / "settings.json"


def parse(name: str, value: object) -> Any:
    if name not in _PARSERS:
        raise ValueError(f"{name!r:.60} is not a setting; the settings are {', '.join(_PARSERS)}")
    try:
        return _PARSERS[name](value)
    except ValueError as expected:
        raise ValueError(f"{name} is {value!r:.60}, but must be {expected}") from None


def _read() -> tuple[Settings, list[Finding]]:
    problems, values = [], {}
    try:
        stored = read_object(path(), MOST_BYTES)
    except UnreadableFile as error:
        stored = {}
        summary = f"{path()} was ignored, and the defaults apply: {error}."
        problems.append(Finding("settings:file", "warning", summary, "Correct or delete the file."))
    sources = [(str(path()), key.strip().lower(), value) for key, value in stored.items()]
    if chosen := folders.unquoted(os.environ.get(BACKEND_VARIABLE, "")):
        sources.append((BACKEND_VARIABLE, "backend", chosen))
    for source, name, value in sources:
        if name == "format":
            continue
        try:
            values[name] = parse(name, value)
        except ValueError as error:
            summary = f"In {source}, {error}. That entry is ignored."
            problems.append(
                Finding(f"settings:{name:.60}", "warning", summary, "Correct the entry.")
            )
    return replace(Settings(), **values), problems


def refresh() -> Settings:
    """Read the file again, so that an edit applies without a restart."""
    global _current
    with _lock:
        fresh, problems = _read()
        withdraw("settings:", keep={problem.id for problem in problems})
        for problem in problems:
            note(problem)
        if fresh != _current:
            _current = fresh
            plans.forget()
        return fresh


def current() -> Settings:
    return _current or refresh()


def save(changes: dict[str, object]) -> Settings:
    """Change these settings and keep every other entry. Raises ValueError with the cause."""
    parsed = {name: parse(name, value) for name, value in changes.items()}
    with _lock:
        try:
            stored = read_object(path(), MOST_BYTES)
            kept = {
                key: value for key, value in stored.items() if key.strip().lower() not in parsed
            }
            write_object(path(), {**kept, **parsed})
        except UnreadableFile as error:
            raise ValueError(f"{path()} was left as it is, because {error}") from error
        except OSError as error:
            raise ValueError(f"{path()} cannot be written ({error.strerror})") from error
        return refresh()
