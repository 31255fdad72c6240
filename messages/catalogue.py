"""Each language's templates, by code: the JSON files in locales/<language>/messages/."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path

LOCALES = Path(__file__).resolve().parents[1] / "locales"
ENGLISH = "en"
Template = str | dict[str, str]  # or its forms for a `count` of "one" and of any "other"


@cache
def languages() -> tuple[str, ...]:
    return tuple(sorted(folder.parent.name for folder in LOCALES.glob("*/messages")))


@cache
def templates(language: str) -> dict[str, Template]:
    files = sorted((LOCALES / language / "messages").glob("*.json"))
    return {code: text for file in files for code, text in json.loads(file.read_bytes()).items()}


def template(code: str, language: str, count: object = None) -> str:
    """English where the language lacks it. A file from another release may hold any code."""
    own = templates(language) if language in languages() else {}
    found = own.get(code, templates(ENGLISH).get(code, code))
    return found if isinstance(found, str) else found.get("one" * (count == 1)) or found["other"]
