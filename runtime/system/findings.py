"""Things that the user should know, each with its cost and its fix."""

from __future__ import annotations

import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from ...messages.message import Message, Text, say

log = logging.getLogger("attention_router")
progress = log.getChild("progress")  # slow steps, at debug level, which the command line shows
Severity = Literal["info", "warning", "error"]
SEVERITIES = ("error", "warning", "info")
MOST_FINDINGS = 100


@dataclass(frozen=True)
class Finding:
    id: str
    severity: Severity
    summary: Text
    fix: Text = ""
    command: str = ""  # ready to paste into the user's shell
    detail: Text = ""  # the failing tool's own words
    shell: str = ""  # what the command is quoted for: "cmd", "PowerShell" or "sh"
    offers_script: bool = False  # the install script is the fix
    offers_triton_script: bool = False  # the script that installs Triton alone is


class Findings:
    """Those that came up while running. The doctor's are made afresh for each report."""

    def __init__(self) -> None:
        self._by_id: dict[str, Finding] = {}

    def note(self, finding: Finding) -> None:
        """Keep it for the report, and log it once. When full, the least severe makes room."""
        known = finding.id in self._by_id
        self._by_id[finding.id] = finding
        if len(self._by_id) > MOST_FINDINGS:
            least = max(reversed(self.listed()), key=lambda kept: SEVERITIES.index(kept.severity))
            self._by_id.pop(least.id, None)
        if not known and finding.id in self._by_id and finding.severity != "info":
            log.warning("Attention Router: %s %s", finding.summary, finding.fix)

    def withdraw(self, prefix: str, keep: Collection[str] = ()) -> None:
        for name in list(self._by_id):
            if name.startswith(prefix) and name not in keep:
                self._by_id.pop(name, None)

    def listed(self) -> list[Finding]:
        return list(self._by_id.values())


def sentences(*parts: Text) -> Text:
    """One after another, without the empty ones."""
    kept = [part for part in parts if part]
    return say("system.sentences", parts=kept) if len(kept) > 1 else next(iter(kept), "")


def lines(*parts: Text) -> Text:
    kept = [part for part in parts if part]
    return say("system.lines", parts=kept) if len(kept) > 1 else next(iter(kept), "")


def size_text(size: int) -> Message:
    """Of so many bytes, in the units that Windows shows."""
    if size >= 2**30:
        return say("memory.gigabytes", number=size / 2**30)
    return say("memory.megabytes", number=max(1, round(size / 2**20)))


def brief(error: BaseException) -> Text:
    if error.args and isinstance(error.args[0], Message):
        return say("error.ours", kind=type(error).__name__, message=error.args[0])
    printed = str(error).strip().splitlines()
    return f"{type(error).__name__}: {printed[0][:300]}" if printed else type(error).__name__
