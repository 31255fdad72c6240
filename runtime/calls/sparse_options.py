"""What a user can tell `sparse`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...messages.message import say

LEAST_BUDGET = 0.01  # 8-bit rounding alone gives about this
LEVELS = {"careful": 0.04, "balanced": 0.08, "fast": 0.12}  # of error_budget


class SparseOptions(NamedTuple):
    error_budget: float = LEVELS["balanced"]
    keep: float = 0.0  # a fixed share of the blocks; with 0, the budget decides
    dense_percent: float = 0.2  # the first steps lay the picture out


USUAL_OPTIONS = SparseOptions()


def number_from(least: float, name: str, value: Any) -> float:
    """Up to 1. Raises ValueError with the cause."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not least <= number <= 1:
        raise ValueError(
            say("route.option_out_of_range", name=name, value=repr(value)[:60], least=least)
        )
    return number


def parse_options(values: Mapping[str, Any]) -> SparseOptions:
    given = {name: values.get(name, usual) for name, usual in USUAL_OPTIONS._asdict().items()}
    least = {"error_budget": LEAST_BUDGET}
    return SparseOptions(*(number_from(least.get(name, 0), name, x) for name, x in given.items()))
