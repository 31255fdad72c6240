"""How long a row's calls take, from a sample of them. No call waits for it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ....kernels.call import Call
from ...calls.scope import INSIDE_NODE
from ...guards.outcomes import Failure
from ...system.locks import Lock

SAMPLE_EVERY_FLOPS = 2e12  # several milliseconds on any card, beside which two events cost nothing
MOST_UNREAD = 256


class _HostEvent:
    """Where a call has ended by the time that it returns."""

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
    def __init__(self) -> None:
        self.calls, self._lock = 0, Lock()
        self._first: float | None = None  # it may have waited for a compiler, so it stands apart
        self._total, self._samples = 0.0, 0
        self._unread: deque[tuple[Any, Any]] = deque()

    def timed(self, run: Callable[[Call], Any], call: Call, flops: int) -> Any:
        """A call that fails goes another way, and is timed there."""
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
        """Not from the page's thread: a query would spoil a graph capture in the prompt's."""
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
        """Of one call after the first."""
        return self._total / self._samples if self._samples else None

    def seconds(self) -> float | None:
        """Of all the calls."""
        usual = self.usual_seconds()
        if self._first is None or (usual is None and self.calls > 1):
            return None
        return self._first + (usual or 0.0) * (self.calls - 1)
