"""Checks the offsets of variable-length calls, without making the host wait for queued work.

Until then the GPU tests them itself (`Segments`). With bad ones, kernels and guards see only empty
segments, so none faults or is blamed, and the caller gets NaN.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import torch

from ...kernels.bounded import Bounded
from ...kernels.segments import BadOffsets, Cuts, Segments
from ...messages.message import said_by, say

MOST_SHAPES = 1024


class _Copy(NamedTuple):
    """Offsets on their way to the host."""

    sides: list[Cuts]
    arrived: torch.cuda.Event

    def checked(self) -> tuple[list[int], list[int]]:
        self.arrived.synchronize()
        queries, keys = (cuts.checked(cuts.offsets.tolist()) for cuts in self.sides)
        return queries, keys


def _start_copy(segments: Segments, stream: torch.cuda.Stream) -> _Copy:
    queries = segments.q.offsets.to("cpu", non_blocking=True)
    keys = queries if segments.are_shared else segments.k.offsets.to("cpu", non_blocking=True)
    sides = [segments.q._replace(offsets=queries), segments.k._replace(offsets=keys)]
    return _Copy(sides, stream.record_event())


class OffsetAudit:
    def __init__(self) -> None:
        self._unread: deque[_Copy] = deque()
        self._shapes: Bounded[object, None] = Bounded(MOST_SHAPES)

    def admit(self, segments: Segments) -> None:
        """Raises BadOffsets: for this call if its shape is new or the GPU is idle, else later."""
        on_gpu = segments.q.offsets if segments.q.offsets.is_cuda else segments.k.offsets
        if segments.known is not None or not on_gpu.is_cuda:
            segments.bounds()
        elif not torch.cuda.is_current_stream_capturing():
            self.read(wait=False)
            stream = torch.cuda.current_stream(on_gpu.device)
            shape = segments.key(), segments.q.tokens, segments.k.tokens
            is_free = shape not in self._shapes or stream.query()
            copy = _start_copy(segments, stream)
            if not is_free:
                self._unread.append(copy)
                return
            segments.known = copy.checked()
            self._shapes[shape] = None

    def read(self, wait: bool) -> None:
        while self._unread and (wait or self._unread[0].arrived.query()):
            try:
                self._unread.popleft().checked()
            except BadOffsets as error:
                self._unread.clear()
                raise BadOffsets(say("offsets.earlier", error=said_by(error))) from None
