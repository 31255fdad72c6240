"""Things that the user should know, each with its cost and its fix."""

from __future__ import annotations

import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

log = logging.getLogger("attention_router")
Severity = Literal["info", "warning", "error"]
SEVERITIES = ("error", "warning", "info")
MOST_NOTES = 100


@dataclass(frozen=True)
class Finding:
    id: str
    severity: Severity
    summary: str
    fix: str = ""
    command: str = ""  # ready to paste into the user's shell
    detail: str = ""  # the failing tool's own words


_notes: dict[str, Finding] = {}


def note(finding: Finding) -> None:
    """Keep a finding for the report, and log it once."""
    known = finding.id in _notes
    if not known and len(_notes) >= MOST_NOTES:
        return
    _notes[finding.id] = finding
    if not known and finding.severity != "info":
        log.warning("Attention Router: %s %s", finding.summary, finding.fix)


def withdraw(prefix: str, keep: Collection[str] = ()) -> None:
    for name in list(_notes):
        if name.startswith(prefix) and name not in keep:
            _notes.pop(name, None)


def noted() -> list[Finding]:
    return list(_notes.values())


def brief(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
