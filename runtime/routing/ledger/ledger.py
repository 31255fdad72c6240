"""Records each call in the run under way. It is bounded, and holds no tensors."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from ....kernels.signature import Signature
from ....messages.message import Message, Text
from ...calls.layers import Layer
from ...calls.scope import Scope
from ...guards.watch import Watch
from ...system.findings import Finding
from ...system.locks import Lock
from ..request import Route
from .rows import Repair, Row
from .run import Run
from .sparse_layers import SparseLayer

MOST_RUNS = 16
MOST_GROUPS = 128
ROWS_PER_GROUP = 8


def _kind_of(reason: object) -> object:
    """Reasons that differ only in their figures, or in a tool's own words, share a row."""
    if isinstance(reason, tuple):
        return tuple(map(_kind_of, reason))
    if not isinstance(reason, Message):
        return None
    values = reason.values
    return reason.code, values.get("backend"), values.get("axis"), _kind_of(tuple(values.values()))


class Ledger:
    def __init__(self, rows_dropped: Callable[[], None]) -> None:
        """Plans hold rows, so `rows_dropped` must drop those plans."""
        self._rows_dropped, self._lock = rows_dropped, Lock()
        self.current = self._with_attention = Run()
        self._earlier: deque[Run] = deque(maxlen=MOST_RUNS)

    def begin(self, prompt_id: str | None) -> None:
        with self._lock:
            self._with_attention = self.latest()
            if self.current.prompt_id and not (self.current.only_asks() or self.current.is_trial()):
                self._earlier.append(self.current)
            self.current = Run(prompt_id)
        self._rows_dropped()

    def latest(self) -> Run:
        """The most recent run that had any attention."""
        return self.current if self.current.behind_its_result().rows else self._with_attention

    def to_report(self, prompt_id: str | None = None) -> Run:
        """That prompt's run while it is remembered, and otherwise the present one."""
        current, earlier = self.current, list(self._earlier)
        usual = earlier[-1] if earlier and current.only_asks() else current
        if current.is_trial():
            usual = earlier[-1] if earlier else Run()
        # A program can give two prompts one id.
        runs = [usual, *reversed(earlier)]
        return next((run for run in runs if run.prompt_id == prompt_id), usual)

    def remembered(self) -> list[Run]:
        """The user's own runs, the latest first."""
        return [run for run in (self.current, *list(self._earlier)[::-1]) if not run.is_trial()]

    def note(self, finding: Finding) -> None:
        self.current.note(finding)

    def sparse_layer(
        self, scope: Scope, layer: Layer | None, tokens: int, budget: float | None
    ) -> SparseLayer:
        layers, key = self.current.sparse_layers, (scope.node_id, layer, tokens, budget)
        if (record := layers.get(key)) is None:
            name = layer.name if layer else ""
            record = layers[key] = SparseLayer(scope.node_id, name, tokens, budget)
        return record

    def note_repair(self, watch: Watch, reason: Text, calls: int) -> None:
        repairs, key = self.current.repairs, (watch.node, watch)
        if (repair := repairs.get(key)) is None:
            where = watch.signature.as_message(), watch.layer.name if watch.layer else None
            repair = repairs[key] = Repair(*watch.node, watch.subject, *where, reason)
        repair.reason = reason
        repair.calls += calls

    def _make_room(self) -> None:
        run = self.current
        for key in list(run.groups)[: MOST_GROUPS // 4]:
            run.dropped_calls += sum(row.count for row in run.groups.pop(key))
        self._rows_dropped()

    def row(self, scope: Scope, signature: Signature, route: Route) -> Row:
        sizes = signature.sizes
        why = _kind_of(route.reasons)
        who: tuple[object, ...] = (route.backend, route.requested, route.decided_by, route.lost)
        origin = route.origin
        who += (origin.library, origin.override, origin.has_preference, origin.model_runs)
        who += (origin.replaces_models_function,)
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
            return row
