"""Variable lengths: one run of tokens, cut into segments that each attend only to themselves."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..messages.message import Message, said_by, say
from .bounded import Bounded
from .call import Call, Mask

MOST_SHAPES = 1024
Bounds = tuple[list[int], list[int]]  # the offsets of the queries and of the keys, on the host


class BadOffsets(ValueError):
    """The offsets are invalid. That is the caller's mistake, whichever kernel meets it."""


class Cuts(NamedTuple):
    """Where the queries, or the keys, are cut into segments."""

    side: str  # "q" or "k"
    offsets: Tensor
    tokens: int
    longest: int

    def _faults(self, offsets: list[int]) -> Iterator[Message]:
        side, tokens, longest = self.side, self.tokens, self.longest
        name = f"cu_seqlens_{side}"
        if offsets[0] != 0:
            yield say("offsets.start", name=name, start=offsets[0])
        for index, (start, end) in enumerate(pairwise(offsets), 1):
            length = end - start
            if length < 0:
                yield say("offsets.fall", name=name, start=start, end=end, index=index)
            if end > tokens:
                yield say(
                    "offsets.overrun", name=name, end=end, index=index, side=side, tokens=tokens
                )
            if length > longest:
                yield say(
                    "offsets.too_long",
                    name=name,
                    length=length,
                    index=index,
                    side=side,
                    longest=longest,
                )

    def checked(self, offsets: list[int]) -> list[int]:
        """Returns the offsets, or raises BadOffsets for the first fault in them."""
        if fault := next(self._faults(offsets), None):
            raise BadOffsets(fault)
        return offsets

    def are_bad(self) -> Tensor:
        """Says whether `checked` would raise, as a flag on their device. Nothing waits."""
        starts, ends = self.offsets[:-1], self.offsets[1:]
        furthest = (starts + min(self.longest, self.tokens)).clamp_max_(self.tokens)
        return (ends.clamp(starts, furthest) != ends).any().logical_or_(self.offsets[0])


class Segments(Mask):
    """The mask of a variable-length call. A query that sees no key gives zeros."""

    __slots__ = ("_are_bad", "from_end", "k", "known", "q")

    def __init__(self, q: Cuts, k: Cuts, causal: bool, from_end: bool = False) -> None:
        """`from_end` aligns a causal mask to each segment's bottom right, as flash-attn does."""
        self.q, self.k, self.tensor, self.causal = q, k, None, causal
        self.from_end = from_end and causal and not self.are_shared
        self.known: Bounds | None = None  # once read and checked
        self._are_bad: Tensor | None = None

    @property
    def count(self) -> int:
        return self.q.offsets.shape[0] - 1

    @property
    def are_shared(self) -> bool:
        """Whether the queries and the keys have one tensor of offsets."""
        return self.q.offsets is self.k.offsets

    def key(self) -> tuple[Any, ...]:
        sizes = self.count, self.q.longest, self.k.longest
        return (), sizes, self.causal, self.from_end, self.are_shared

    def bounds(self) -> Bounds:
        """Reads and checks the offsets, which waits for the GPU once. Raises BadOffsets."""
        if self.known is None:
            queries = self.q.offsets.tolist()
            keys = queries if self.are_shared else self.k.offsets.tolist()
            self.known = self.q.checked(queries), self.k.checked(keys)
        return self.known

    def _filled_if_bad(self, tensor: Tensor, value: float, in_place: bool = False) -> Tensor:
        if self.known is not None:
            return tensor
        if self._are_bad is None:
            bad = self.q.are_bad()
            self._are_bad = bad if self.are_shared else bad | self.k.are_bad()
        fill = tensor.masked_fill_ if in_place else tensor.masked_fill
        return fill(self._are_bad.to(tensor.device), value)

    def on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns the offsets as valid int32: bad ones become zeros, so each segment is empty."""

        def ready(cuts: Cuts) -> Tensor:
            return self._filled_if_bad(cuts.offsets.to(device), 0).int().contiguous()

        queries = ready(self.q)
        return queries, queries if self.are_shared else ready(self.k)

    def nan_if_bad(self, out: Tensor) -> Tensor:
        """Returns the result, or all NaN if the offsets are bad. Nothing waits."""
        return self._filled_if_bad(out, torch.nan, in_place=not out.requires_grad)

    def visible_range(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the first key that each of these rows sees, and the one after its last."""
        queries, keys = self.on(rows.device)
        index = torch.searchsorted(queries[1:], rows.int(), right=True)
        following = (index + 1).clamp_max(self.count)
        first, end = keys[index], keys[following]
        if self.from_end:
            end = end - (queries[following] - 1 - rows).clamp_min(0)
        elif self.causal:
            end = torch.minimum(end, first + rows - queries[index] + 1)
        return first, end

    def with_idle_rows_cleared(self, out: Tensor) -> Tensor:
        """Zeroes rows that see no key, which others leave unwritten. `out` is tokens first."""
        if self.known is not None and (self.are_shared or _all_rise(self.known[1])):
            if self.known[0][-1] < len(out):
                out[self.known[0][-1] :] = 0
            return out
        first, end = self.visible_range(torch.arange(len(out), device=out.device))
        return out.masked_fill_((end <= first)[:, None, None], 0)


def _all_rise(offsets: list[int]) -> bool:
    return all(start < end for start, end in pairwise(offsets))


def packed(tensor: Tensor) -> Tensor:
    """Views a call's (1, heads, tokens, head_dim) as (tokens, heads, head_dim)."""
    return tensor[0].transpose(0, 1)


def as_one_item(tensor: Tensor) -> Tensor:
    """Views (tokens, heads, head_dim) as a call's (1, heads, tokens, head_dim)."""
    return tensor.transpose(0, 1)[None]


def segments_of(call: Call) -> Segments | None:
    """Returns a call's segments, if it has variable lengths."""
    return call.mask if type(call.mask) is Segments else None


class OffsetCheck:
    """Checks the offsets of calls, without making the host wait for queued work.

    Until they arrive, the GPU tests them itself. With bad ones, kernels and guards see only empty
    segments, so none faults or is blamed, and the caller gets NaN.
    """

    def __init__(self) -> None:
        self._unread: deque[tuple[torch.cuda.Event, Segments]] = deque()  # copies on their way
        self._shapes: Bounded[object, None] = Bounded(MOST_SHAPES)

    def admit(self, segments: Segments) -> None:
        """Checks a call's offsets: at once if its shape is new or the GPU idle, else later."""
        q, k = segments.q, segments.k
        on_gpu = q.offsets if q.offsets.is_cuda else k.offsets
        if segments.known is not None or not on_gpu.is_cuda:
            segments.bounds()
        elif not torch.cuda.is_current_stream_capturing():
            self.read(wait=False)
            stream = torch.cuda.current_stream(on_gpu.device)
            shape = segments.key(), q.tokens, k.tokens
            if shape not in self._shapes or stream.query():
                segments.bounds()
                self._shapes[shape] = None
                return
            queries = q.offsets.to("cpu", non_blocking=True)
            keys = queries if segments.are_shared else k.offsets.to("cpu", non_blocking=True)
            copy = Segments(q._replace(offsets=queries), k._replace(offsets=keys), causal=False)
            self._unread.append((stream.record_event(), copy))

    def read(self, wait: bool) -> None:
        """Raises BadOffsets for an earlier call whose offsets have arrived and are bad."""
        while self._unread and (wait or self._unread[0][0].query()):
            arrived, copy = self._unread.popleft()
            arrived.synchronize()
            try:
                copy.bounds()
            except BadOffsets as error:
                self._unread.clear()
                raise BadOffsets(say("offsets.earlier", error=said_by(error))) from None
