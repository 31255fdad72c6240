"""The selector's widgets, as a Choice."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...calls.choice import Choice
from ...calls.sparse_options import USUAL_OPTIONS, parse_options
from ...system import settings
from ...system.names import ON_UNSUPPORTED

WIDGETS = {
    "backend": "auto",
    "on_unsupported": "fallback",
    "start_percent": 0.0,
    "end_percent": 1.0,
    **USUAL_OPTIONS._asdict(),
}


def _share(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{name} is {value!r:.60}, but must be a number from 0 to 1") from None


def parse_choice(values: Mapping[str, Any], source: str) -> Choice:
    """Raises ValueError with the cause. A link can bring any value."""
    given = {name: values.get(name, usual) for name, usual in WIDGETS.items()}
    if (on_unsupported := given["on_unsupported"]) not in ON_UNSUPPORTED:
        raise ValueError(f"on_unsupported is {on_unsupported!r:.60}, but must be fallback or error")
    start, end = (_share(name, given[name]) for name in ("start_percent", "end_percent"))
    if not 0 <= start <= end <= 1:
        raise ValueError(f"start_percent {start} and end_percent {end} must rise, within 0 to 1")
    backend = settings.parse("backend", given["backend"])
    sparse = parse_options(given) if backend == "sparse" else USUAL_OPTIONS
    return Choice(backend, source, on_unsupported == "error", (start, end), sparse=sparse)
