"""Finds the reading of an English text, as templates and values, that leaves least of it English.

Templates are matched by searching for their literal parts, so no text is ever a pattern.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..system.names import BACKENDS
from .chinese_catalogue import HOLE, Catalogue, Template

# Text made to look like many of our sentences at once gets the best reading found within these.
MOST_STEPS, MOST_DEPTH, MOST_CUTS, MOST_PLACES = 4000, 40, 24, 8
SEMICOLON = "\N{FULLWIDTH SEMICOLON}"
BETWEEN_PIECES = re.compile(r"(?<=\.) |; ")
BETWEEN_NAMES = {" or ": " 或 ", " and ": "、", "; ": SEMICOLON, ", ": "、"}
_NAME_JOINS = re.compile("|".join(BETWEEN_NAMES))
_NODE_ID = re.compile(r"[\w.:-]+")
_WORD = re.compile(r"\S+")
_PLAIN_NAME = re.compile(r"[^\s,;]+( \(\S+\))?")
_PATH = re.compile(r"[/\\]|[A-Za-z]:[/\\]")
_WIDE = re.compile("[\u3000-\u9fff\uff00-\uffef]")


class Reading(NamedTuple):
    left: int  # characters that no template accounts for
    chinese: str


def _kept(text: str) -> Reading:
    return Reading(len(text), text)


def _best(readings: Iterable[Reading]) -> Reading | None:
    """Among equals the first, which is the most specific."""
    return min(readings, key=lambda reading: reading.left, default=None)


def _is_label(text: str) -> bool:
    """A node's title and id. Whatever the title holds, it is the user's."""
    _, mark, node_id = text.rpartition(" #")
    return bool(mark and _NODE_ID.fullmatch(node_id))


def _places(text: str, start: int, literal: str, kind: str) -> list[int]:
    """Where a value that begins at `start` could end, the likeliest first."""
    places, place = [], text.find(literal, start)
    while place >= 0:
        places.append(place)
        place = text.find(literal, place + 1)
    if kind == "name":
        places.sort(key=lambda end: -end if _is_label(text[max(start, end - 64) : end]) else 0)
    elif len(places) > MOST_PLACES:
        del places[MOST_PLACES // 2 : -MOST_PLACES // 2]
    return places[:MOST_PLACES]


def _filled(template: Template, values: list[str], readings: list[Reading]) -> str:
    """A space sets a Latin value apart, and has no place beside a Chinese one."""
    parts = HOLE.split(template.chinese)
    literals, filled = parts[::3], ""
    for place, number in enumerate(map(int, parts[1::3])):
        before, value, after = literals[place], readings[number].chinese, literals[place + 1]
        if value != values[number]:
            if _WIDE.match(value) and _WIDE.match(before[-2:]):
                before = before.removesuffix(" ")
            if _WIDE.match(value[-1:]) and _WIDE.match(after[1:]):
                literals[place + 1] = after.removeprefix(" ")
        filled += before + value
    return filled + literals[-1]


class Search:
    """For one text and its parts."""

    def __init__(self, catalogue: Catalogue, text: str) -> None:
        self._fixed, self._text = catalogue.fixed, text
        self._templates = [each for each in catalogue.templates if each.longest in text]
        self._wholes: dict[str, Reading | None] = {}
        self._sequences: dict[str, Reading | None] = {}
        self._steps = self._depth = 0

    def reading(self) -> Reading:
        return self._sequence(self._text) or _kept(self._text)

    def _sequence(self, text: str) -> Reading | None:
        """One template, or several sentences or reasons in a row."""
        if text not in self._sequences:
            self._sequences[text] = _best(self._as_sequence(text))
        return self._sequences[text]

    def _as_sequence(self, text: str) -> Iterator[Reading]:
        if whole := self._whole(text):
            yield whole
            if not whole.left:
                return
        # From the right, so that a title which reads like a sentence stays within its label.
        for cut in reversed(list(BETWEEN_PIECES.finditer(text))[-MOST_CUTS:]):
            if head := self._whole(text[: cut.start()]):
                rest = text[cut.end() :]
                known = self._sequence(rest)
                tail = known or _kept(rest)
                join = SEMICOLON if cut[0] == "; " else "" if known else " "
                yield Reading(head.left + tail.left, head.chinese + join + tail.chinese)
                if not head.left + tail.left:
                    return

    def _whole(self, text: str) -> Reading | None:
        if text in self._fixed:
            return Reading(0, self._fixed[text])
        if text not in self._wholes and self._depth < MOST_DEPTH:
            self._depth += 1
            self._wholes[text] = _best(self._as_whole(text))
            self._depth -= 1
        return self._wholes.get(text)

    def _as_whole(self, text: str) -> Iterator[Reading]:
        for template in self._templates:
            first, last = template.literals[0], template.literals[-1]
            if text.startswith(first) and text.endswith(last) and template.longest in text:
                inner = text[len(first) : len(text) - len(last)]
                for values, readings in self._values(template, inner, 0, 0):
                    left = sum(reading.left for reading in readings)
                    yield Reading(left, _filled(template, values, readings))
                    if not left:
                        return

    def _values(
        self, template: Template, text: str, start: int, number: int
    ) -> Iterator[tuple[list[str], list[Reading]]]:
        """Each way to share the text from `start` among the values from that number on."""
        kind, literal = template.kinds[number], template.literals[number + 1]
        is_last = number + 1 == len(template.kinds)
        for end in [len(text)] if is_last else _places(text, start, literal, kind):
            self._steps += 1
            if self._steps > MOST_STEPS:
                return
            value = text[start:end]
            if (reading := self._value(value, kind, template.is_glue)) is None:
                continue
            if is_last:
                yield [value], [reading]
                return
            for values, readings in self._values(template, text, end + len(literal), number + 1):
                yield [value, *values], [reading, *readings]

    def _value(self, text: str, kind: str, is_in_glue: bool) -> Reading | None:
        if kind == "word":
            return _kept(text) if _WORD.fullmatch(text) else None
        if kind == "path":
            return _kept(text) if _PATH.match(text) else None
        if kind == "backend":
            if text in BACKENDS:
                return _kept(text)
            return self._whole(text) if text.removesuffix(" unmasked") in BACKENDS else None
        if kind == "ours":
            return self._whole(text) if is_in_glue else self._sequence(text) or _kept(text)
        if kind == "name":
            return (self._name(text) if is_in_glue else self._names(text)) or _kept(text)
        return _kept(text)

    def _name(self, text: str) -> Reading | None:
        if _is_label(text):
            return Reading(0, text)
        return self._whole(text) or (_kept(text) if _PLAIN_NAME.fullmatch(text) else None)

    def _names(self, text: str, most: int = MOST_PLACES) -> Reading | None:
        if (one := self._name(text)) or not most:
            return one
        for cut in list(_NAME_JOINS.finditer(text))[:MOST_PLACES]:
            self._steps += 1
            head = self._name(text[: cut.start()]) if self._steps < MOST_STEPS else None
            if head and (tail := self._names(text[cut.end() :], most - 1)):
                join = BETWEEN_NAMES[cut[0]]
                return Reading(head.left + tail.left, head.chinese + join + tail.chinese)
        return None
