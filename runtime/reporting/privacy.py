"""Takes user names and home folders out of a report, however a shell has quoted them."""

from __future__ import annotations

import contextlib
import getpass
import re
from pathlib import Path
from typing import Any

# An apostrophe as sh, PowerShell and Python write it inside quotes, and as itself.
_APOSTROPHE = r"""(?:'"'"'|'\\''|''|\\'|')"""
_HOME_FOLDER = re.compile(
    rf"""(?:\b[a-z]:[\\/]+users|/home|/users)[\\/]+(?:{_APOSTROPHE}(?=\w)|[^\\/\n"'])+""", re.I
)
Rule = tuple[re.Pattern[str], str]


def _in_any_quoting(name: str) -> str:
    return "".join(_APOSTROPHE if c == "'" else rf"(?:\^|`|%)?{re.escape(c)}" for c in name)


def _rules() -> list[Rule]:
    rules = []
    with contextlib.suppress(RuntimeError):
        if len((home := Path.home()).parts) > 1:
            folders = map(_in_any_quoting, re.split(r"[\\/]", str(home)))
            rules.append((re.compile(r"[\\/]+".join(folders) + r"(?!\w)", re.I), "~"))
    rules.append((_HOME_FOLDER, "~"))
    with contextlib.suppress(OSError, KeyError, ImportError):
        # Only beside a path separator, since a name such as "user" or "sage" is also a word.
        name = _in_any_quoting(getpass.getuser())
        beside = rf"(?<=[\\/]){name}(?![^\W_])|(?<![^\W_]){name}(?=[\\/])"
        rules.append((re.compile(beside, re.I), "(user)"))
    return rules


def _applied(rules: list[Rule], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _applied(rules, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_applied(rules, inner) for inner in value]
    for pattern, stand_in in rules if isinstance(value, str) else ():
        value = pattern.sub(stand_in, value)
    return value


def anonymous(content: dict[str, Any]) -> dict[str, Any]:
    cleaned: dict[str, Any] = _applied(_rules(), content)
    return cleaned
