"""What `sparse` did in each layer, for the report."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ....kernels.call import Span
from ....messages.message import Text


class Reading:
    """An error on its way from the GPU, which goes on working meanwhile."""

    def __init__(self, error: Tensor) -> None:
        self._error = error.to("cpu", non_blocking=True)
        self._arrived = (
            torch.cuda.current_stream(error.device).record_event() if error.is_cuda else None
        )

    def has_arrived(self) -> bool:
        return self._arrived is None or bool(self._arrived.query())

    def error(self) -> float:
        """Waits for the figure, which is NaN where either result is not finite."""
        if self._arrived is not None:
            self._arrived.synchronize()
        return float(self._error)


@dataclass(eq=False)
class SparseLayer:
    """The counts and errors of one layer's calls in one node."""

    node_id: str | None
    name: Text
    tokens: int
    budget: float | None  # None with a fixed share
    sparse_calls: int = 0
    dense_calls: int = 0  # because no share that pays met the budget
    repeated_calls: int = 0  # runs that were thrown away
    share_total: float = 0.0
    errors: int = 0
    error_total: float = 0.0
    worst_error: float = 0.0
    unread: Reading | None = None
    protected: dict[str, int] = field(default_factory=dict)  # tokens by kind, in its latest call

    def note_spans(self, spans: tuple[Span, ...]) -> None:
        counts = dict.fromkeys((span.kind for span in spans), 0)
        for span in spans:
            counts[span.kind] += span.stop - span.start
        self.protected = {str(kind): count for kind, count in counts.items()}

    def note_sparse(self, share: float) -> None:
        self.sparse_calls += 1
        self.share_total += share

    def note_error(self, error: float) -> None:
        if not math.isnan(error):  # the guard reports that
            self.errors += 1
            self.error_total += error
            self.worst_error = max(self.worst_error, error)

    def note_reading(self, reading: Reading | None) -> None:
        """Keeps a reading until the next one comes, so that no call waits for the GPU."""
        earlier, self.unread = self.unread, reading
        if earlier:
            self.note_error(earlier.error())

    def collect(self) -> None:
        """Takes in the last reading, if it has arrived."""
        with suppress(RuntimeError):  # after a crash on the GPU, the report must still open
            if self.unread and self.unread.has_arrived():
                self.note_reading(None)

    def as_dict(self) -> dict[str, Any]:
        """Returns the report's row, whose share and error are means over the sparse calls."""
        return {
            "node_id": self.node_id,
            "layer": self.name,
            "tokens": self.tokens,
            "protected": self.protected,
            "error_budget": self.budget,
            "share": self.share_total / self.sparse_calls if self.sparse_calls else 1.0,
            "error": self.error_total / self.errors if self.errors else None,
            "worst_error": self.worst_error if self.errors else None,
            "sparse_calls": self.sparse_calls,
            "dense_calls": self.dense_calls,
            "repeated_calls": self.repeated_calls,
        }
