"""Records each call in the run under way. It is bounded, and holds no tensors."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, replace

from ....kernels.signature import Signature
from ....messages.message import Message, Text
from ...calls.call_site import Layer
from ...calls.samples import Shape
from ...calls.scope import Scope
from ...guards.health import Record
from ...system.findings import Finding
from ...system.settings import Settings
from ...system.storage import Home, Store
from ...system.sync import Lock
from ..request import Route
from .rows import Repair, Row
from .run import Run
from .sparse_layers import SparseLayer

MOST_RUNS = 16
MOST_GROUPS = 128
ROWS_PER_GROUP = 8


def _kind_of(reason: object) -> object:
    """Strips a reason of its figures and of a tool's own words, so that like ones share a row."""
    if isinstance(reason, tuple):
        return tuple(map(_kind_of, reason))
    if not isinstance(reason, Message):
        return None
    values = reason.values
    return reason.code, values.get("backend"), values.get("axis"), _kind_of(tuple(values.values()))


class Ledger:
    """The run under way, and the last few before it."""

    def __init__(self, rows_dropped: Callable[[], None], settings: Callable[[], Settings]) -> None:
        """Plans hold rows, so `rows_dropped` must drop those plans."""
        self._rows_dropped, self._settings, self._lock = rows_dropped, settings, Lock()
        self.current = self._with_attention = Run()
        self._earlier: deque[Run] = deque(maxlen=MOST_RUNS)

    def begin(self, prompt_id: str | None) -> None:
        """Starts a prompt's run."""
        with self._lock:
            self._with_attention = self.latest()
            if self.current.prompt_id and not (self.current.only_asks() or self.current.is_trial()):
                self._earlier.append(self.current)
            self.current = Run(prompt_id)
        self._rows_dropped()

    def latest(self) -> Run:
        """Returns the most recent run that had any attention."""
        return self.current if self.current.including_cached().rows else self._with_attention

    def to_report(self, prompt_id: str | None = None) -> Run:
        """Returns that prompt's run while it is remembered, and otherwise the present one."""
        current, earlier = self.current, list(self._earlier)
        usual = earlier[-1] if earlier and current.only_asks() else current
        if current.is_trial():
            usual = earlier[-1] if earlier else Run()
        # A program can give two prompts one id.
        runs = [usual, *reversed(earlier)]
        return next((run for run in runs if run.prompt_id == prompt_id), usual)

    def remembered(self) -> list[Run]:
        """Returns the user's own runs, the latest first."""
        return [run for run in (self.current, *list(self._earlier)[::-1]) if not run.is_trial()]

    def note(self, finding: Finding) -> None:
        """Adds a finding that is about this run alone."""
        self.current.note(finding)

    def sparse_layer(
        self, scope: Scope, layer: Layer | None, tokens: int, budget: float | None
    ) -> SparseLayer:
        """Returns the record of what `sparse` does in this layer."""
        layers, key = self.current.sparse_layers, (scope.node_id, layer, tokens, budget)
        if (record := layers.get(key)) is None:
            name = layer.name if layer else ""
            record = layers[key] = SparseLayer(scope.node_id, name, tokens, budget)
        return record

    def note_repair(self, record: Record, reason: Text, calls: int) -> None:
        """Counts calls whose result was replaced."""
        repairs, scope = self.current.repairs, record.scope or Scope()
        if (repair := repairs.get(key := (scope.node_id, record))) is None:
            where = record.signature.as_message(), record.layer.name if record.layer else None
            repair = repairs[key] = Repair(
                scope.node_id, scope.label, record.subject, *where, reason
            )
        repair.reason = reason
        repair.calls += calls

    def _make_room(self) -> None:
        run = self.current
        for key in list(run.groups)[: MOST_GROUPS // 4]:
            run.dropped_calls += sum(row.count for row in run.groups.pop(key))
        self._rows_dropped()

    def row(self, scope: Scope, signature: Signature, route: Route) -> Row:
        """Returns the row in which the calls on this route are counted."""
        sizes = signature.sizes
        why = _kind_of(route.reasons)
        who: tuple[object, ...] = (route.backend, route.requested, route.decided_by, route.lost)
        who += (route.caller.library, route.caller.model_function, route.replaces)
        key = (scope.node_id, signature.device, signature.family, who, why)
        with self._lock:
            groups = self.current.groups
            if key not in groups and len(groups) >= MOST_GROUPS:
                self._make_room()
            group = groups.setdefault(key, [])
            row = next((row for row in group if row.covers(sizes) or row.continues_to(sizes)), None)
            if row is None and len(group) < ROWS_PER_GROUP:
                node = scope.node_id, scope.node_type
                group.append(Row(node, signature, route, sizes, sizes, scope.pack, scope.title))
            row = row or group[-1]
            row.widen(signature, route)
            row.settings = self._settings()
            return row


MOST_SHAPES = 12


class LastRun:
    """Keeps the shapes of the last workflow, for the benchmark node and the bench command."""

    def __init__(self, home: Home, ledger: Ledger) -> None:
        self.store, self._ledger = Store(home, "last-run.json"), ledger
        self._timer: threading.Timer | None = None

    def _from_ledger(self) -> list[Shape]:
        """Returns the latest run's shapes, the costliest first."""
        shapes: dict[Shape, Shape] = {}  # one for all the nodes that ran it
        rows = self._ledger.latest().including_cached().rows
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
        """Saves off the prompt's own thread, and at most once a second."""
        if self._timer is None or not self._timer.is_alive():
            self._timer = threading.Timer(1.0, self.save)
            self._timer.start()

    def shapes(self) -> list[Shape]:
        """Returns this process's last shapes, or else the stored ones."""
        return self._from_ledger() or self._from_file()
