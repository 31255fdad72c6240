"""Keeps the shapes of the last workflow, for the benchmark node and the bench command."""

from __future__ import annotations

import contextlib
import threading
from dataclasses import asdict, replace

from ...calls.samples import Shape
from ...system.home import Home, Store
from .ledger import Ledger

MOST_SHAPES = 12


class LastRun:
    def __init__(self, home: Home, ledger: Ledger) -> None:
        self.store, self._ledger = Store(home, "last-run.json"), ledger
        self._timer: threading.Timer | None = None

    def _from_ledger(self) -> list[Shape]:
        """Those that cost the most come first."""
        shapes: dict[Shape, Shape] = {}  # one for all the nodes that ran it
        rows = self._ledger.latest().behind_its_result().rows
        for row in sorted(rows, key=lambda row: -row.count * row.signature.flops):
            seen, mask = row.signature, "causal" if row.signature.causal else None
            if seen.mask:
                mask = "causal_additive" if seen.mask_per_query else "key_padding"
            sizes = (seen.batch, seen.heads, seen.kv_heads, seen.q_len, seen.kv_len, seen.head_dim)
            shape = Shape(row.title or row.node[1] or "call", *sizes, seen.dtype, mask)
            if shape.can_be_made() and (seen.heads == seen.kv_heads or seen.grouped):
                shapes.setdefault(replace(shape, name=""), shape)
        return list(shapes.values())[:MOST_SHAPES]

    def _from_file(self) -> list[Shape]:
        stored, shapes = self.store.entries().get("shapes"), []
        for entry in stored if isinstance(stored, list) else ():
            with contextlib.suppress(TypeError):
                shapes.append(Shape(**entry))
        return [shape for shape in shapes if shape.can_be_made()][:MOST_SHAPES]

    def save(self) -> None:
        listed = [asdict(shape) for shape in self._from_ledger()]
        if listed and listed != self.store.entries().get("shapes"):
            self.store.put("shapes", listed)

    def save_soon(self) -> None:
        """Off the prompt's own thread, and at most once a second."""
        if self._timer is None or not self._timer.is_alive():
            self._timer = threading.Timer(1.0, self.save)
            self._timer.start()

    def shapes(self) -> list[Shape]:
        return self._from_ledger() or self._from_file()
