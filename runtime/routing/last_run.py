"""Keeps the shapes of the last workflow, for the benchmark node and the bench command."""

from __future__ import annotations

import threading
from dataclasses import asdict

from ..calls.samples import Shape
from ..system.storage import Cache
from . import ledger

MOST_SHAPES = 12
STORED = Cache("last-run.json")
_timer: threading.Timer | None = None


def _from_ledger() -> list[Shape]:
    """Those that cost the most come first."""
    shapes: dict[Shape, None] = {}
    for row in sorted(ledger.latest().rows(), key=lambda row: -row.count * row.call.flops):
        call = row.call
        if call.flops and (call.heads == call.kv_heads or call.grouped):
            mask = (
                ("causal_additive" if call.mask_per_query else "key_padding")
                if call.mask
                else call.mask_label
            )
            sizes = (call.batch, call.heads, call.kv_heads, call.q_len, call.kv_len, call.head_dim)
            shapes[Shape(row.node[1] or "call", *sizes, call.dtype, mask)] = None
    return list(shapes)[:MOST_SHAPES]


def _save() -> None:
    listed = [asdict(shape) for shape in _from_ledger()]
    if listed and listed != STORED.entries().get("shapes"):
        STORED.put("shapes", listed)


def save_soon() -> None:
    """Off the prompt's own thread, and at most once a second."""
    global _timer
    if _timer is None or not _timer.is_alive():
        _timer = threading.Timer(1.0, _save)
        _timer.start()


def shapes() -> list[Shape]:
    try:
        return _from_ledger() or [Shape(**entry) for entry in STORED.entries().get("shapes", ())]
    except TypeError:
        return []
