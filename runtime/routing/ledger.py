"""What ran, why and how often. It is bounded, and holds no tensors."""

from __future__ import annotations

import re
import threading
from dataclasses import dataclass, field
from typing import Any

from ...kernels.signature import Signature
from ..calls.scope import Scope
from ..system import plans
from .policy import Route

MOST_GROUPS = 128
ROWS_PER_GROUP = 8
GROWTH_STEP = 16  # a length within this of the last one continues its row, as in decoding
_NUMBER = re.compile(r"\d+")


@dataclass(eq=False)
class Row:
    node: tuple[str | None, str | None]  # id and type
    call: Signature  # the largest of the calls that share the row
    route: Route
    least: tuple[int, int, int]  # batch, q_len, kv_len
    most: tuple[int, int, int]
    count: int = 0

    def covers(self, sizes: tuple[int, int, int]) -> bool:
        return all(
            low <= size <= high
            for low, size, high in zip(self.least, sizes, self.most, strict=True)
        )

    def continues_to(self, sizes: tuple[int, int, int]) -> bool:
        batch, q_step, kv_step = (size - high for size, high in zip(sizes, self.most, strict=True))
        return batch == 0 and 0 < kv_step <= GROWTH_STEP and q_step in (0, kv_step)

    def widen(self, call: Signature, route: Route, sizes: tuple[int, int, int]) -> None:
        low, high = self.least, self.most
        self.least = (min(low[0], sizes[0]), min(low[1], sizes[1]), min(low[2], sizes[2]))
        self.most = (max(high[0], sizes[0]), max(high[1], sizes[1]), max(high[2], sizes[2]))
        if call.flops >= self.call.flops:
            self.call, self.route = call, route

    def grow(self, kv_len: int) -> None:
        if kv_len > self.most[2]:
            self.most = (*self.most[:2], kv_len)

    def as_dict(self) -> dict[str, Any]:
        call, route = self.call, self.route
        return {
            "node_id": self.node[0],
            "node_type": self.node[1],
            "batch": self.most[0],
            "heads": call.heads,
            "kv_heads": call.kv_heads,
            "q_len": self.most[1],
            "kv_len": self.most[2],
            "head_dim": call.head_dim,
            "dtype": call.dtype,
            "mask": call.mask_label,
            "requested": route.requested,
            "backend": route.backend,
            "reasons": list(route.reasons),
            "count": self.count,
            "decided_by": route.decided_by,
            "device": call.device.kind,
            "ranges": {
                name: [low, high]
                for name, low, high in zip(
                    ("batch", "q_len", "kv_len"), self.least, self.most, strict=True
                )
                if low != high
            },
        }


@dataclass
class Run:
    """One prompt in ComfyUI; elsewhere, the whole process."""

    prompt_id: str | None = None
    groups: dict[tuple[object, ...], list[Row]] = field(default_factory=dict)
    dropped_calls: int = 0

    def rows(self) -> list[Row]:
        with _lock:
            return [row for group in self.groups.values() for row in group if row.count > 0]


_lock = threading.RLock()
_run = _earlier = Run()


def begin(prompt_id: str | None) -> None:
    global _run, _earlier
    with _lock:
        _run, _earlier = Run(prompt_id), latest()
    plans.forget()


def clear() -> None:
    global _run, _earlier
    _run = _earlier = Run()
    plans.forget()


def current() -> Run:
    return _run


def latest() -> Run:
    """The most recent run in which any attention ran."""
    return _run if _run.rows() or not _earlier.rows() else _earlier


def _make_room() -> None:
    for key in list(_run.groups)[: MOST_GROUPS // 4]:
        _run.dropped_calls += sum(row.count for row in _run.groups.pop(key))
    plans.forget()  # cached plans would go on counting in the dropped rows


def row_for(scope: Scope, call: Signature, route: Route) -> Row:
    sizes = (call.batch, call.q_len, call.kv_len)
    why = tuple(_NUMBER.sub("", reason) for reason in route.reasons)
    key = (
        scope.node_id,
        call.device,
        call.family,
        route.backend,
        route.requested,
        route.decided_by,
        why,
    )
    with _lock:
        if key not in _run.groups and len(_run.groups) >= MOST_GROUPS:
            _make_room()
        group = _run.groups.setdefault(key, [])
        row = next((row for row in group if row.covers(sizes) or row.continues_to(sizes)), None)
        if row is None and len(group) < ROWS_PER_GROUP:
            group.append(Row((scope.node_id, scope.node_type), call, route, sizes, sizes))
        row = row or group[-1]
        row.widen(call, route, sizes)
        return row
