"""Quotes a command for the user's own shell, and says which shell that is."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence

from ....messages.message import say

_PLAIN = re.compile(r"[\w.:\\/-]+")
WHERE_TO_PASTE = {
    "cmd": say("paste.cmd"),
    "PowerShell": say("paste.powershell"),
    "sh": say("paste.sh"),
}


def name(windows: bool, environ: Mapping[str, str]) -> str:
    if not windows:
        return "sh"
    # cmd.exe sets PROMPT, also for the .bat file that starts the portable build.
    return "cmd" if "PROMPT" in environ else "PowerShell"


def _for_cmd(word: str) -> str:
    # Quotes do not stop %NAME% from expanding, and a caret works only outside them.
    # A backslash before a quote would escape it, so those are doubled.
    return "^%".join('"' + re.sub(r"(\\+)$", r"\1\1", part) + '"' for part in word.split("%"))


def _for_powershell(word: str) -> str:
    return "'" + re.sub("(['\u2018-\u201b])", r"\1\1", word) + "'"


def command(words: Sequence[str], windows: bool, environ: Mapping[str, str]) -> str:
    shell = name(windows, environ)
    if shell == "sh":
        return shlex.join(words)
    quote = _for_cmd if shell == "cmd" else _for_powershell
    line = " ".join(word if _PLAIN.fullmatch(word) else quote(word) for word in words)
    return f"& {line}" if line.startswith("'") else line
