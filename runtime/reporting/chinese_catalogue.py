"""Reads locales/zh/messages*.json: English templates, each with its Chinese.

Both number their values {0}, {1} and so on. The Chinese also says what kind each value is:

    {0}          one word, such as a number or a version, which is kept
    {0:text}     anything, such as a path or another program's error, which is kept
    {0:path}     the same, but it must start as a whole path does
    {0:ours}     more of our own words, which are translated in turn
    {0:name}     a node's label, which is kept, or names that may be in our own words
    {0:backend}  the name of a backend
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..system.findings import brief, log
from ..system.paths import PACK

FOLDER = PACK / "locales" / "zh"
HOLE = re.compile(r"\{(\d)(?::(text|path|ours|name|backend))?\}")
FEW_LETTERS = 8


@dataclass(frozen=True)
class Template:
    literals: tuple[str, ...]  # the English before, between and after its values
    kinds: tuple[str, ...]
    chinese: str
    longest: str  # of the literals: a text without it cannot match
    is_glue: bool  # it has too few words of its own to show that a text is ours


@dataclass(frozen=True)
class Catalogue:
    fixed: dict[str, str]
    templates: tuple[Template, ...]  # the most specific first


def template(english: str, chinese: str) -> Template | None:
    """None where the two do not have the same values."""
    numbers = [found[1] for found in HOLE.finditer(english)]
    kinds = {found[1]: found[2] or "word" for found in HOLE.finditer(chinese)}
    if not numbers == sorted(kinds) == list(map(str, range(len(numbers)))):
        return None
    literals = tuple(HOLE.split(english)[::3])
    is_glue = sum(map(str.isalpha, "".join(literals))) < FEW_LETTERS
    in_order = tuple(kinds[number] for number in numbers)
    return Template(literals, in_order, chinese, max(literals, key=len), is_glue)


def _entries(folder: Path) -> Iterator[tuple[str, str]]:
    for path in sorted(folder.glob("messages*.json")):
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            log.warning("Attention Router: %s was ignored: %s", path, brief(error))
            continue
        for english, chinese in content.items() if isinstance(content, dict) else ():
            if chinese and isinstance(chinese, str):
                yield english, chinese


def read(folder: Path) -> Catalogue:
    """What is damaged or missing is left out, and so stays English."""
    found = {english: template(english, chinese) for english, chinese in _entries(folder)}
    sound = {english: each for english, each in found.items() if each}
    templates = [each for each in sound.values() if each.kinds]
    templates.sort(key=lambda each: -sum(map(len, each.literals)))
    fixed = {english: each.chinese for english, each in sound.items() if not each.kinds}
    return Catalogue(fixed, tuple(templates))
