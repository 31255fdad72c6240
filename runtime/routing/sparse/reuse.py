"""Keeps a layer's order of tokens for its next calls, while that saves more than it costs.

An order goes stale as the picture changes, and a larger share must make up for that.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import Tensor

from .budget import share_for

MOST_BYTES = 512 * 2**20  # of system memory, for all the layers of a node
STALING = 2.0  # over the whole denoising, the error would rise by this many times itself
OTHER_PROMPT = 0.01  # a second call in one step is taken to be this much of the denoising away
Orders = dict[object, tuple[Tensor, ...]]


@dataclass(eq=False)
class KeptOrders:
    """Moments are shares of the denoising."""

    grouping: float  # the share of the blocks that takes as long as a new order
    orders: Orders = field(default_factory=dict)
    found_at: float = 0.0
    now: float = -1.0
    shortest_gap: float = 1.0  # between two calls
    staling: float = STALING

    @property
    def size(self) -> int:
        return sum(order.nbytes for orders in self.orders.values() for order in orders)

    def _share(self, keep: float, age: float) -> float | None:
        """Only half of the saving is staked, since a miss costs the whole call."""
        larger = share_for(1, keep, 1 + self.staling * (age + OTHER_PROMPT))
        return larger if larger - keep < self.grouping / 2 else None

    def share_to_reuse(self, keep: float, now: float) -> float | None:
        """The share that gives the error that `keep` gives in a new order, if that pays."""
        self.shortest_gap, self.now = min(self.shortest_gap, abs(now - self.now)), now
        return self._share(keep, abs(now - self.found_at)) if self.orders else None

    def missed(self, times_budget: float) -> None:
        """So a layer that gets several tiles of a picture in one step soon stops trying."""
        age = abs(self.now - self.found_at) + OTHER_PROMPT
        self.staling = max(2 * self.staling, (times_budget - 1) / age)

    def put(self, orders: Orders, keep: float, room: int) -> None:
        self.orders, self.found_at = orders, self.now
        if self.size > room or self._share(keep, self.shortest_gap) is None:
            self.orders = {}
        self.orders = {key: tuple(x.cpu() for x in each) for key, each in self.orders.items()}
