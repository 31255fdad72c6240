"""Takes the user's name, home folders and node titles out of a report, in any shell's quoting."""

from __future__ import annotations

import contextlib
import getpass
import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ...messages.message import ENGLISH, Message, replaced, templates
from ..system.findings import with_values
from ..system.settings import SELECTOR_ID

# An apostrophe as sh, PowerShell and Python write it inside quotes, and as itself.
_APOSTROPHE = r"""(?:'"'"'|'\\''|''|\\'|')"""
_WORD = rf"""(?:{_APOSTROPHE}(?=\w)|\.(?=\w)|[^\\/\s"'.,;:()<>\[\]])+"""
# Anyone's. On Windows it may hold spaces, but only a path that goes on or ends shows where to stop.
_HOME_FOLDER = re.compile(
    rf"""/home/+{_WORD}|(?:\b[a-z]:|(?=/))([\\/])+users[\\/]+{_WORD}"""
    rf"""(?:(?:\.? {_WORD}){{1,3}}(?=\1)|(?-i:(?: [A-Z]{_WORD})+)(?=["']|$))?""",
    re.I | re.M,
)
_IN_A_PATH = r"(?<!\S)(?=\S*(?:[\\/]|torchinductor_))\S+"
# Accounts that name nobody, and are also folders or packages that a report has to show.
_NOBODY = re.compile(
    r"(?:[a-z]?|users?|admin|administrator|root|default|home|local|data|temp|tmp|test|dev|app|ai"
    r"|pc|win|windows|linux|ubuntu|python|venv|conda|comfy|comfyui|sage|sageattention|flash|triton"
    r"|torch|cuda|nvidia|gpu|rtx|lib|bin|attention|router)\d{0,3}",
    re.I,
)
_EDGE = r"(?-i:(?<![A-Za-z])|(?![A-Za-z])|(?<=[a-z])(?=[A-Z]))"  # of a word, also in camelCase
UNMISTAKABLE = 5  # letters: a name this long is not part of a folder's name by chance


@cache
def _own_words() -> frozenset[str]:
    """The catalogue holds every sentence that a report can have."""
    texts = map(str, templates(ENGLISH).values())
    return frozenset(re.findall("[a-z]+", " ".join(texts).lower()))


def _spellings(letter: str) -> str:
    if letter == "'":
        return _APOSTROPHE
    if letter.isascii():
        return rf"(?:\^|`|%)?{re.escape(letter)}"
    escaped = quote(letter, errors="replace"), ascii(letter)[1:-1]
    return f"(?:{'|'.join(map(re.escape, (letter, *escaped)))})"


def _in_any_quoting(name: str) -> str:
    return "".join(map(_spellings, name))


def _names() -> Iterator[str]:
    """An account that was renamed keeps its folder, so there may be two."""
    with contextlib.suppress(OSError, KeyError, ImportError):
        yield getpass.getuser()
    with contextlib.suppress(RuntimeError):
        yield Path.home().name


def _parts(name: str) -> list[str]:
    return re.findall(r"[^\s._\\-]+", name)


def _pattern(name: str, as_word: bool) -> str:
    spelt = r"(?:[ ._\\-]|%20)?".join(map(_in_any_quoting, _parts(name)))
    if name.isdigit():
        return rf"(?<!\d){spelt}(?!\d)"
    return f"{_EDGE}{spelt}{_EDGE}" if as_word and name.isascii() else spelt


def _cleaner() -> Callable[[str], str]:
    """A name that could be a word of the report's own is taken out of paths alone."""
    homes = [_HOME_FOLDER]
    with contextlib.suppress(RuntimeError):
        if len((home := Path.home()).parts) > 1:
            folders = r"[\\/]+".join(map(_in_any_quoting, re.split(r"[\\/]", str(home))))
            homes.insert(0, re.compile(rf"(?<!\w){folders}(?![\w-]|\.\w)", re.I))
    names = {name for name in _names() if _parts(name) and not _NOBODY.fullmatch(name)}
    parts = {part for name in names for part in _parts(name) if not _NOBODY.fullmatch(part)}
    anywhere, in_paths = [], []
    for name in sorted(names | parts, key=len, reverse=True):
        is_word = name.lower() in _own_words()
        is_short = name.isascii() and len(name) < 3
        if name in names and not (is_word or is_short or name.isdigit()):
            anywhere.append(_pattern(name, as_word=True))
        in_paths.append(_pattern(name, as_word=is_word or len(name) < UNMISTAKABLE))

    def without(patterns: list[str], text: str) -> str:
        return re.sub("|".join(patterns), "(user)", text, flags=re.I) if patterns else text

    def clean(text: str) -> str:
        for pattern in homes:
            text = pattern.sub("~", text)
        return re.sub(_IN_A_PATH, lambda path: without(in_paths, path[0]), without(anywhere, text))

    return clean


def _each_text(change: Callable[[str], str], value: Any) -> Any:
    """Copies part of a report with its text changed. A severity is a key, so it stays."""
    if isinstance(value, dict):
        return {k: v if k == "severity" else _each_text(change, v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(change, inner) for inner in value]
    return change(value) if isinstance(value, str) else value


def anonymous(content: dict[str, Any]) -> dict[str, Any]:
    """Copies a rendered report without the user's name and home folders."""
    return dict(_each_text(_cleaner(), content))


def _stand_ins(values: dict[str, Any]) -> dict[str, Any]:
    title = f"{values.get('node_type', SELECTOR_ID)} #{values.get('node_id')}"
    return {key: x for key, x in (("title", title), ("model_file", "MODEL")) if key in values}


def untitled(said: Message) -> Any:
    """Names each node in a message by its type and id, and no model: those are the user's own."""
    return with_values(said, _stand_ins)


def without_titles(content: dict[str, Any]) -> dict[str, Any]:
    """Copies a report that still holds its messages, without the titles of nodes."""
    names = {x["node_id"]: f"{x['node_type']} #{x['node_id']}" for x in content["calls"]}
    found: dict[str, Any] = replaced(content, untitled)
    for each in (*found["nodes"], *found["calls"]):
        each["title"] = names.get(each["node_id"])
    return found
