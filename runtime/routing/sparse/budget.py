"""Finds and follows the share of blocks that holds one layer's error to the budget."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from ....kernels.bounded import Bounded

FIRST_KEEP, LEAST_KEEP = 0.2, 0.03
AIM = 0.85  # of the budget, so that the next step seldom has to run twice
CLOSE_ENOUGH = 0.75  # of the budget; from here up to the aim, a share is left as it is
# On trained weights, the error goes as (-log share) to a power of about 1.2, and up to 2. A share
# that falls too far costs a whole call, so it falls as if by the steepest.
EXPONENT, STEEPEST = 1.2, 2.0
LEAST_RISE = 1.15
LONGEST_REST = 16
MOST_REMEMBERED = 512


def share_for(wanted: float, keep: float, error: float) -> float:
    ratio = min(wanted / max(error, 1e-9), 3.0)
    exponent = STEEPEST if ratio > 1 else EXPONENT
    return max(LEAST_KEEP, float(keep ** (ratio ** (1 / exponent))))


@dataclass(eq=False)
class Share:
    """Of one layer, on calls of one shape."""

    budget: float
    keep: float = FIRST_KEEP
    calls: int = 0
    rest: int = 0  # calls that run dense before it is tried again
    next_rest: int = 2
    # None where they ran dense.
    by_inputs: Bounded[float, float | None] = field(
        default_factory=lambda: Bounded(MOST_REMEMBERED)
    )

    def first_try(self, most: float) -> float | None:
        """For a new call. None where it is to run dense."""
        self.calls += 1
        if self.rest:
            self.rest -= 1
            return None
        return min(self.keep, most)

    def met(self, keep: float, error: float) -> None:
        is_close = CLOSE_ENOUGH <= error / self.budget <= AIM
        self.keep = keep if is_close else share_for(self.budget * AIM, keep, error)
        self.next_rest = 2

    def after_miss(self, keep: float, error: float, most: float) -> float | None:
        """The share to run the call again with. None where none that pays would do."""
        if math.isnan(error) or keep >= most:
            return None
        if share_for(self.budget, keep, error) > most:
            return None
        return min(most, max(keep * LEAST_RISE, share_for(self.budget * AIM, keep, error)))

    def give_up(self, most: float) -> None:
        """Attention sharpens as a picture forms, so the layer is tried again, ever more seldom."""
        self.keep, self.rest = most, self.next_rest
        self.next_rest = min(2 * self.next_rest, LONGEST_REST)
