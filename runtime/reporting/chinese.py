"""Puts the sentences of a report into Simplified Chinese."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

from . import chinese_catalogue
from .chinese_catalogue import Catalogue
from .chinese_matching import Search

MOST_CHARACTERS = 20_000


@cache
def _catalogue() -> Catalogue:
    return chinese_catalogue.read(chinese_catalogue.FOLDER)


@lru_cache(maxsize=4096)
def _translated(text: str) -> str:
    whole = Search(_catalogue(), text).reading()
    if "\n" not in text:
        return whole.chinese
    # A detail has a statement on each line, but a node's title may hold a line break too.
    lines = [Search(_catalogue(), line).reading() for line in text.split("\n")]
    if whole.left < sum(line.left for line in lines):
        return whole.chinese
    return "\n".join(line.chinese for line in lines)


def translate(text: str) -> str:
    """Unchanged where nothing matches."""
    if " " not in text or len(text) > MOST_CHARACTERS:
        return _catalogue().fixed.get(text, text)
    return _translated(text)


def _strings(shown: Any) -> Iterator[str]:
    waiting = [shown]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            waiting += value.values()
        elif isinstance(value, list | tuple):
            waiting += value


def phrasebook(shown: Any) -> dict[str, str]:
    """Each sentence in that JSON value, with its translation."""
    found = {text: translate(text) for text in dict.fromkeys(_strings(shown))}
    return {english: chinese for english, chinese in found.items() if chinese != english}
