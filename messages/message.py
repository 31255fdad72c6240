"""A message is data until it is shown. Nothing reads one's words: compare its code.

    say("refusal.head_dim", head_dim=512, allowed=(64, 96, 128))

A value is a number, text that stays as it is (a name, a path, a tool's own words), another message,
or a sequence of these. A template formats a number as str.format does. It joins a sequence as a
list, or with a joint that it names, as in `{reasons:clauses}`: see joints.json.

Each language's templates, by code, are the JSON files in locales/<language>/messages/.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from string import Formatter
from typing import Any

LOCALES = Path(__file__).resolve().parents[1] / "locales"
ENGLISH = "en"
Template = str | dict[str, str]  # or its forms for a `count` of "one" and of any "other"


@cache
def languages() -> tuple[str, ...]:
    """Lists the languages that have a catalogue."""
    return tuple(sorted(folder.parent.name for folder in LOCALES.glob("*/messages")))


@cache
def templates(language: str) -> dict[str, Template]:
    """Reads a language's catalogue."""
    files = sorted((LOCALES / language / "messages").glob("*.json"))
    return {code: text for file in files for code, text in json.loads(file.read_bytes()).items()}


def template(code: str, language: str, count: object = None) -> str:
    """Looks a code up, in English if need be. A file from another release may hold any code."""
    own = templates(language) if language in languages() else {}
    found = own.get(code, templates(ENGLISH).get(code, code))
    if isinstance(found, str):
        return found
    return found["one"] if count == 1 and "one" in found else found["other"]


class Message:
    """A code with its values. It is no dataclass, so that asdict() leaves it whole."""

    __slots__ = ("code", "values")

    def __init__(self, code: str, values: dict[str, Any]) -> None:
        self.code, self.values = code, values

    def words(self, language: str = ENGLISH) -> str:
        """Renders it in a language."""
        text = template(self.code, language, self.values.get("count"))
        return _Wording(language).vformat(text, (), self.values)

    def __str__(self) -> str:
        return self.words()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Message) and (self.code, self.values) == (other.code, other.values)

    def __hash__(self) -> int:
        return hash(self.code)

    def __repr__(self) -> str:
        return f"say({self.code!r}, **{self.values!r})"


Text = Message | str  # a plain string is shown as it is, in every language


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value if isinstance(value, Message | str | int | float) else str(value)


def say(code: str, /, **values: Any) -> Message:
    """Makes a message. Write the code as a literal, so that tests can hold it to the catalogues."""
    return Message(code, {name: _plain(value) for name, value in values.items()})


class _Wording(Formatter):
    """Formats nested messages and sequences in one language."""

    def __init__(self, language: str) -> None:
        self._language = language

    def get_value(self, key: int | str, args: Any, kwargs: Any) -> Any:
        return kwargs.get(key, "?")  # another release may have stored it with other values

    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, Message):
            return value.words(self._language)
        if isinstance(value, tuple):
            joint = template(f"joint.{format_spec or 'list'}", self._language)
            return joint.join(self.format_field(each, "") for each in value)
        return value if isinstance(value, str) else format(value, format_spec)


def replaced(content: Any, convert: Callable[[Message], Any]) -> Any:
    """Copies these dicts and lists, with each message in them converted."""
    if isinstance(content, Message):
        return convert(content)
    if isinstance(content, dict):
        return {key: replaced(value, convert) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [replaced(value, convert) for value in content]
    return content


def in_words(content: Any, language: str = ENGLISH) -> Any:
    """Renders every message in these dicts and lists."""
    return replaced(content, lambda message: message.words(language))


def in_every_language(content: Any) -> Any:
    """Renders every message in all languages, for the page to choose among."""
    return replaced(content, lambda said: {"words": {x: said.words(x) for x in languages()}})


def as_json(message: Message) -> dict[str, Any]:
    """Encodes a message for json.dumps(default=...), to store it or send it to a process."""
    if not isinstance(message, Message):
        raise TypeError(f"a {type(message).__name__} cannot be written as JSON")
    return {"message_code": message.code, "values": message.values}


def from_json(found: dict[str, Any]) -> Any:
    """Decodes a message for json.loads(object_hook=...)."""
    if found.keys() == {"message_code", "values"} and isinstance(found["values"], dict):
        return say(str(found["message_code"]), **found["values"])
    return found


def said_by(error: BaseException) -> Text:
    """Returns the message of an error such as ValueError(say(...)), or any other's text."""
    return error.args[0] if error.args and isinstance(error.args[0], Message) else str(error)
