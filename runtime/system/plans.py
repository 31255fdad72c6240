"""The router's cache, kept apart so that whatever changes a route can empty it."""

from __future__ import annotations

from typing import Any

MOST_PLANS = 1024
PLANS: dict[tuple[Any, ...], Any] = {}


def forget() -> None:
    PLANS.clear()
