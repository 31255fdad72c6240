"""What ran, why and how often. It is bounded, and holds no tensors."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ....kernels.contract import Kernel
from ....kernels.signature import Signature
from ....messages.message import Text
from ...calls.caller import Function
from ...calls.choice import by_number
from ...calls.scope import Scope
from ..request import Route
from .meter import Meter

GROWTH_STEP = 16  # a length within this of the last one continues its row, as in decoding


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
        signature, route, library = self.signature, self.route, self.route.caller.library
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
            "pack": (library and library.source) or self.pack,
            "function": library and library.name,
            "override": route.caller.override or None,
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
    subject: Kernel | Function
    call: Text
    layer: Text | None
    reason: Text  # of the latest
    calls: int = 0

    @property
    def is_models(self) -> bool:
        """Whether what failed was a function that a node or a checkpoint gave the model."""
        return isinstance(self.subject, Function) and self.subject.is_models

    def as_dict(self) -> dict[str, Any]:
        where = {"node_id": self.node_id, "call": self.call, "layer": self.layer}
        return {**where, "backend": self.subject.name, "reason": self.reason, "calls": self.calls}
