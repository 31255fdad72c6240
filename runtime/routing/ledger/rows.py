"""What ran, why and how often. It is bounded, and holds no tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from ....kernels.bounded import Bounded
from ....kernels.signature import Signature
from ....messages.message import Message, Text
from ...calls.choice import by_number
from ...calls.layers import Layer
from ...calls.scope import Scope
from ...guards.watch import Subject, Watch
from ...system.findings import Finding, Findings
from ...system.locks import Lock
from ..request import Route
from .meter import Meter
from .sparse_layers import SparseLayer

MOST_GROUPS = 128
ROWS_PER_GROUP = 8
MOST_SPARSE_LAYERS = MOST_REPAIRS = 512
GROWTH_STEP = 16  # a length within this of the last one continues its row, as in decoding


def _kind_of(reason: object) -> object:
    """Reasons that differ only in their figures, or in a tool's own words, share a row."""
    if isinstance(reason, tuple):
        return tuple(map(_kind_of, reason))
    if not isinstance(reason, Message):
        return None
    values = reason.values
    return reason.code, values.get("backend"), values.get("axis"), _kind_of(tuple(values.values()))


class Count:
    """Of the calls on one route. On its own, it is for calls that are recorded elsewhere."""

    count = 0
    meter: Meter | None = None

    def note_keys(self, kv_len: int) -> None:
        """A call in decoding has more keys than the one that the route was made for."""


@dataclass(eq=False)
class Row(Count):
    node: tuple[str | None, str | None]  # id and type
    signature: Signature  # the largest of the calls that share the row
    route: Route
    least: tuple[int, int, int]  # batch, q_len, kv_len
    most: tuple[int, int, int]
    pack: str | None
    title: str | None = None
    count: int = 0
    meter: Meter = field(default_factory=Meter)

    @property
    def label(self) -> Text:
        return Scope(*self.node, self.title).label

    @property
    def ran_sparse(self) -> bool:
        return self.route.sparse is not None

    def covers(self, sizes: tuple[int, int, int]) -> bool:
        return all(
            low <= size <= high
            for low, size, high in zip(self.least, sizes, self.most, strict=True)
        )

    def continues_to(self, sizes: tuple[int, int, int]) -> bool:
        batch, q_step, kv_step = (size - high for size, high in zip(sizes, self.most, strict=True))
        return batch == 0 and 0 < kv_step <= GROWTH_STEP and q_step in (0, kv_step)

    def widen(self, signature: Signature, route: Route) -> None:
        low, high, sizes = self.least, self.most, signature.sizes
        self.least = (min(low[0], sizes[0]), min(low[1], sizes[1]), min(low[2], sizes[2]))
        self.most = (max(high[0], sizes[0]), max(high[1], sizes[1]), max(high[2], sizes[2]))
        if signature.flops >= self.signature.flops:
            self.signature, self.route = signature, route

    def note_keys(self, kv_len: int) -> None:
        if kv_len > self.most[2]:
            self.most = (*self.most[:2], kv_len)

    def as_dict(self) -> dict[str, Any]:
        signature, route, library = self.signature, self.route, self.route.origin.library
        return {
            "node_id": self.node[0],
            "node_type": self.node[1],
            "title": self.title,
            "batch": self.most[0],
            "heads": signature.heads,
            "kv_heads": signature.kv_heads,
            "q_len": self.most[1],
            "kv_len": self.most[2],
            "head_dim": signature.head_dim,
            "dtype": signature.dtype,
            "mask": signature.mask_label,
            "requested": route.requested,
            "backend": route.backend,
            "reasons": list(route.reasons),
            "count": self.count,
            "seconds": self.meter.seconds(),
            "decided_by": by_number(route.decided_by),
            "pack": (library and library.pack) or self.pack,
            "function": library and library.called.function,
            "override": route.origin.override or None,
            "lost": by_number(route.lost) or None,
            "guarded": not route.untouched,
            "device": signature.device.kind,
            "ranges": {
                name: [low, high]
                for name, low, high in zip(
                    ("batch", "q_len", "kv_len"), self.least, self.most, strict=True
                )
                if low != high
            },
        }


@dataclass
class Repair:
    """Calls in one layer whose result was replaced."""

    node_id: str | None
    node: Text
    subject: Subject
    call: Text
    layer: Text | None
    reason: Text  # of the latest
    calls: int = 0

    def as_dict(self) -> dict[str, Any]:
        where = {"node_id": self.node_id, "call": self.call, "layer": self.layer}
        return {**where, "backend": self.subject.name, "reason": self.reason, "calls": self.calls}


@dataclass
class Run:
    """One prompt in ComfyUI; elsewhere, the whole process."""

    prompt_id: str | None = None
    groups: dict[tuple[object, ...], list[Row]] = field(default_factory=dict)
    dropped_calls: int = 0
    findings: Findings = field(default_factory=Findings)  # those that are about this run alone
    sparse_layers: Bounded[object, SparseLayer] = field(
        default_factory=lambda: Bounded(MOST_SPARSE_LAYERS)
    )
    repairs: Bounded[object, Repair] = field(default_factory=lambda: Bounded(MOST_REPAIRS))
    started: float = field(default_factory=perf_counter)
    seconds: float | None = None  # until its latest node began or ended
    selectors: tuple[str, ...] = ()  # the ids of those in the prompt

    def note_progress(self) -> None:
        self.seconds = perf_counter() - self.started

    def collect(self, wait: bool = False) -> None:
        """Takes in the times and errors that have arrived from the GPU."""
        for row in self.rows():
            row.meter.collect(wait)
        for layer in list(self.sparse_layers.values()):
            layer.collect()

    def has_calls_in(self, node_id: str | None) -> bool:
        return any(row.node[0] == node_id for row in self.rows())

    def is_empty(self) -> bool:
        return not self.rows() and not self.findings.listed()

    def rows(self) -> list[Row]:
        groups = list(self.groups.values())  # the prompt's thread may be adding to them
        return [row for group in groups for row in list(group) if row.count > 0]


class Ledger:
    def __init__(self, rows_dropped: Callable[[], None]) -> None:
        """Plans hold rows, so `rows_dropped` must drop those plans."""
        self._rows_dropped, self._lock = rows_dropped, Lock()
        self.current = self._earlier = Run()

    def begin(self, prompt_id: str | None) -> None:
        with self._lock:
            self.current, self._earlier = Run(prompt_id), self.latest()
        self._rows_dropped()

    def latest(self) -> Run:
        """The most recent run in which any attention ran, or anything went wrong."""
        is_earlier = self.current.is_empty() and not self._earlier.is_empty()
        return self._earlier if is_earlier else self.current

    def note(self, finding: Finding) -> None:
        self.current.findings.note(finding)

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
        who += (route.origin.library, route.origin.override)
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
