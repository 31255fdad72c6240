"""The selector's widgets, as a Choice."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ....messages.message import Message, say
from ...calls.choice import USUAL_OPTIONS, Choice, parse_options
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
        raise ValueError(say("widget.not_a_share", name=name, value=f"{value!r:.60}")) from None


def parse_choice(values: Mapping[str, Any], source: Message) -> Choice:
    """Raises ValueError with the cause. A link can bring any value."""
    given = {name: values.get(name, usual) for name, usual in WIDGETS.items()}
    if (on_unsupported := given["on_unsupported"]) not in ON_UNSUPPORTED:
        raise ValueError(say("widget.on_unsupported", value=f"{on_unsupported!r:.60}"))
    start, end = (_share(name, given[name]) for name in ("start_percent", "end_percent"))
    if not 0 <= start <= end <= 1:
        raise ValueError(say("widget.backward", start=start, end=end))
    backend = settings.parse("backend", given["backend"])
    sparse = parse_options(given) if backend == "sparse" else USUAL_OPTIONS
    return Choice(backend, source, on_unsupported == "error", (start, end), sparse=sparse)
