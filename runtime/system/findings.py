"""Things that the user should know, each with its cost and its fix."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from ...messages.message import ENGLISH, Message, Text, say, templates

log = logging.getLogger("attention_router")
progress = log.getChild("progress")  # slow steps, at debug level, which the command line shows
Severity = Literal["info", "warning", "error"]
SEVERITIES = ("error", "warning", "info")
MOST_FINDINGS = 100


def _key(part: object) -> str:
    """Spells a subject the same in every language, and without the titles that users give nodes."""
    if isinstance(part, Message):
        return _key(part.values.get("node_id") or tuple(part.values.values()) or part.code)
    return ":".join(map(_key, part)) if isinstance(part, tuple) else str(part)


@dataclass(frozen=True)
class Finding:
    """One thing that the user should know, with what to do about it."""

    kind: str  # released, so never renamed: "self-test", "unseen"
    severity: Severity
    summary: Text
    fix: Text = ""
    command: str = ""  # ready to paste into the user's shell
    detail: Text = ""  # the failing tool's own words
    subject: object = ()  # tells those of one kind apart: a name, a message, or a tuple of them
    shell: str = ""  # what the command is quoted for: "cmd", "PowerShell" or "sh"
    offers_script: bool = False  # the install script is the fix
    offers_triton_script: bool = False  # the script that installs Triton alone is

    @classmethod
    def of(
        cls, code: str, severity: Severity, kind: str, /, *subject: object, **values: Any
    ) -> Finding:
        """Makes a finding whose summary is the message `code`, and whose fix is `code`.fix, if any.

        Both get the values, but for `fix`, `command` and `detail`, which set those fields.
        """
        given = {name: values.pop(name) for name in ("fix", "command", "detail") if name in values}
        summary = say(code, **values)
        if f"{code}.fix" in templates(ENGLISH):
            given.setdefault("fix", Message(f"{code}.fix", summary.values))
        return cls(kind, severity, summary, subject=subject, **given)

    @property
    def id(self) -> str:
        """Its kind and its subject, by which programs know it."""
        return ":".join(filter(None, (self.kind, _key(self.subject))))

    @property
    def is_unseen(self) -> bool:
        """Whether it says that something went unchecked, which rules out "All clear"."""
        return self.kind in ("unseen", "node-failed")

    def as_dict(self) -> dict[str, Any]:
        """Gives it as the report lists it."""
        derived = {"subject": _key(self.subject), "is_unseen": self.is_unseen}
        return {"id": self.id, **vars(self), **derived}


class Findings:
    """Keeps the findings that come up while running. The doctor's are made for each report."""

    def __init__(self) -> None:
        self._by_id: dict[str, Finding] = {}

    def note(self, finding: Finding) -> None:
        """Keeps one for the report, and logs it once. When full, the least severe makes room."""
        known = finding.id in self._by_id
        self._by_id[finding.id] = finding
        if len(self._by_id) > MOST_FINDINGS:
            least = max(reversed(self.listed()), key=lambda kept: SEVERITIES.index(kept.severity))
            self._by_id.pop(least.id, None)
        if not known and finding.id in self._by_id and finding.severity != "info":
            log.warning("Attention Router: %s %s", finding.summary, finding.fix)

    def withdraw(self, *kinds: str, subject: object = None, keep: Iterable[Finding] = ()) -> None:
        """Drops those of these kinds, or only those about one subject, but none in `keep`."""
        kept = {each.id for each in keep}
        for each in self.listed():
            if each.kind in kinds and each.id not in kept:
                if subject is None or _key(subject) == _key(each.subject):
                    self._by_id.pop(each.id, None)

    def listed(self) -> list[Finding]:
        return list(self._by_id.values())


def sentences(*parts: Text) -> Text:
    """Joins sentences, without the empty ones."""
    kept = [part for part in parts if part]
    return say("system.sentences", parts=kept) if len(kept) > 1 else next(iter(kept), "")


def lines(*parts: Text) -> Text:
    """Joins lines, without the empty ones."""
    kept = [part for part in parts if part]
    return say("system.lines", parts=kept) if len(kept) > 1 else next(iter(kept), "")


def with_values(said: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Copies a message, with what `change` gives put into its values and those of all within it."""
    if isinstance(said, tuple):
        return tuple(with_values(each, change) for each in said)
    if not isinstance(said, Message):
        return said
    values = {name: with_values(value, change) for name, value in said.values.items()}
    return Message(said.code, values | change(values))


def size_text(size: int) -> Message:
    """Writes so many bytes in the units that Windows shows."""
    if size >= 2**30:
        return say("memory.gigabytes", number=size / 2**30)
    return say("memory.megabytes", number=max(1, round(size / 2**20)))


def brief(error: BaseException) -> Text:
    """Writes an error as its type and the start of its first line."""
    if error.args and isinstance(error.args[0], Message):
        return say("error.ours", kind=type(error).__name__, message=error.args[0])
    printed = str(error).strip().splitlines()
    return f"{type(error).__name__}: {printed[0][:300]}" if printed else type(error).__name__
