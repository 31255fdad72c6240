"""What a sparse kernel costs, as a share of the time of its dense twin. See docs/kernels.md."""

from __future__ import annotations

from typing import NamedTuple


class Costs(NamedTuple):
    """The constants of one sparse kernel's time."""

    backend: str
    twin: str  # the dense backend whose time is measured in its place
    usual_keep: float  # the share at which its error is about the default budget
    per_share: float  # what computing every block would take
    overhead: float  # ranking and pooling
    overhead_tokens: float  # over the tokens: k-means and packing
    overhead_ms: float

    def milliseconds(self, keep: float, tokens: int, twin_ms: float) -> float:
        share = self.per_share * keep + self.overhead + self.overhead_tokens / tokens
        return share * twin_ms + self.overhead_ms

    def keep_within(self, ms: float, tokens: int, twin_ms: float) -> float:
        """Returns the share at which a call takes that long."""
        return (ms - self.milliseconds(0, tokens, twin_ms)) / (self.per_share * twin_ms)


KERNELS = (
    Costs("sparse", "int8", 0.05, 1.0, 0.06, 5400, 0.9),
    Costs("sparse_kitchen", "kitchen", 0.18, 1.3, 0.05, 10500, 3.0),
)
