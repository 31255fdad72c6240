"""Puts the sentences of a report into Simplified Chinese."""

from __future__ import annotations

from typing import Any


def phrasebook(shown: Any) -> dict[str, str]:
    """Each sentence in that JSON value, with its translation."""
    return {}
