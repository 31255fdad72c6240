"""What ran, why, how often and for how long. It is bounded, and holds no tensors."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ....kernels.call import Call
from ....kernels.contract import Kernel
from ....kernels.signature import Signature
from ....messages.message import Text
from ...calls.caller import Function
from ...calls.choice import by_number
from ...calls.scope import INSIDE_NODE, Scope
from ...guards.outcomes import Failure
from ...system.settings import Settings
from ...system.sync import Lock
from ..request import Route

GROWTH_STEP = 16  # a length within this of the last one continues its row, as in decoding
SAMPLE_EVERY_FLOPS = 2e12  # several milliseconds on any card, beside which two events cost nothing
MOST_UNREAD = 256


class _HostEvent:
    """Stands in for a CUDA event, where a call has ended by the time that it returns."""

    def __init__(self) -> None:
        self._at = perf_counter()

    def query(self) -> bool:
        return True

    synchronize = query

    def elapsed_time(self, end: _HostEvent) -> float:
        return (end._at - self._at) * 1e3


def _mark(tensor: Tensor) -> Any:
    if not tensor.is_cuda:
        return _HostEvent()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(tensor.device))
    return event


def _can_time(tensor: Tensor) -> bool:
    return not torch.cuda.is_current_stream_capturing() if tensor.is_cuda else tensor.is_cpu


class Meter:
    """Times a sample of a row's calls. No call waits for it."""

    def __init__(self) -> None:
        self.calls, self._lock = 0, Lock()
        self._first: float | None = None  # it may have waited for a compiler, so it stands apart
        self._total, self._samples = 0.0, 0
        self._unread: deque[tuple[Any, Any]] = deque()

    def timed(self, run: Callable[[Call], Any], call: Call, flops: int) -> Any:
        """Runs a call, and times it if that is due. One that fails is timed where it goes next."""
        is_due = self.calls < 4 or not self.calls % max(1, round(SAMPLE_EVERY_FLOPS / flops))
        is_due = is_due and len(self._unread) < MOST_UNREAD and _can_time(call.q)
        start = _mark(call.q) if is_due else None
        out = run(call)
        if type(out) is not Failure:
            self.calls += 1
            if start is not None:
                self._unread.append((start, _mark(call.q)))
                self.collect()
                if scope := INSIDE_NODE.get():
                    scope.read_peak_vram()
        return out

    def collect(self, wait: bool = False) -> None:
        """Reads the times that have arrived. From the page's thread it would spoil a capture."""
        if not self._unread:
            return
        with self._lock, suppress(RuntimeError):  # after a crash on the GPU, the report must open
            if wait and self._unread:
                self._unread[-1][1].synchronize()
            while self._unread and self._unread[0][1].query():
                start, end = self._unread.popleft()
                seconds = start.elapsed_time(end) / 1e3
                if self._first is None:
                    self._first = seconds
                else:
                    self._total, self._samples = self._total + seconds, self._samples + 1

    def usual_seconds(self) -> float | None:
        """Returns the time of one call after the first."""
        return self._total / self._samples if self._samples else None

    def seconds(self) -> float | None:
        """Returns the time of all the calls."""
        usual = self.usual_seconds()
        if self._first is None or (usual is None and self.calls > 1):
            return None
        return self._first + (usual or 0.0) * (self.calls - 1)


class Count:
    """Counts the calls on one route. On its own, it is for calls that are recorded elsewhere."""

    count = 0
    meter: Meter | None = None

    def note_keys(self, kv_len: int) -> None:
        """Notes a decoding call's keys, which are more than its route was made for."""


@dataclass(eq=False)
class Row(Count):
    """One line of the report: a node's calls of like shape on one route."""

    node: tuple[str | None, str | None]  # id and type
    signature: Signature  # the largest of the calls that share the row
    route: Route
    least: tuple[int, int, int]  # batch, q_len, kv_len
    most: tuple[int, int, int]
    pack: str | None
    title: str | None = None
    count: int = 0
    meter: Meter = field(default_factory=Meter)
    settings: Settings = field(default_factory=Settings)  # that its calls ran under

    @property
    def label(self) -> Text:
        return Scope(*self.node, self.title).label

    @property
    def ran_sparse(self) -> bool:
        return self.route.sparse is not None

    def covers(self, sizes: tuple[int, int, int]) -> bool:
        """Says whether these sizes lie within its own."""
        spans = zip(self.least, sizes, self.most, strict=True)
        return all(low <= size <= high for low, size, high in spans)

    def continues_to(self, sizes: tuple[int, int, int]) -> bool:
        """Says whether these sizes are the next of a growing sequence."""
        batch, q_step, kv_step = (size - high for size, high in zip(sizes, self.most, strict=True))
        return batch == 0 and 0 < kv_step <= GROWTH_STEP and q_step in (0, kv_step)

    def widen(self, signature: Signature, route: Route) -> None:
        """Takes in another signature's sizes."""
        low, high, sizes = self.least, self.most, signature.sizes
        self.least = (min(low[0], sizes[0]), min(low[1], sizes[1]), min(low[2], sizes[2]))
        self.most = (max(high[0], sizes[0]), max(high[1], sizes[1]), max(high[2], sizes[2]))
        if signature.flops >= self.signature.flops:
            self.signature, self.route = signature, route

    def note_keys(self, kv_len: int) -> None:
        if kv_len > self.most[2]:
            self.most = (*self.most[:2], kv_len)

    def as_dict(self) -> dict[str, Any]:
        """Returns it as the report has it."""
        signature, route, library = self.signature, self.route, self.route.caller.library
        spans = zip(("batch", "q_len", "kv_len"), self.least, self.most, strict=True)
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
            "backend": route.ran_on,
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
            "ranges": {name: [low, high] for name, low, high in spans if low != high},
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
