"""Which query rows a check compares with exact attention. check_kernels.py draws the same."""

from __future__ import annotations

import torch
from torch import Tensor

MOST_ROWS = 256
END_SHARE = 16  # one row in this many is at each end, where models put text and references
TURNS = 2**16
GOLDEN_STEP = 40503  # TURNS over the golden ratio, so that no stride of turns repeats early
ROW_ALLOWANCE = 4.0  # one row may be this many times worse than its head


def row_count(length: int) -> int:
    """Says how many rows to check. Rounding spoils only about one row in eight, so not a few."""
    return min(length, 64 if length < 1024 else 128 if length < 16384 else MOST_ROWS)


def rows_for(length: int, turn: int | Tensor, count: int | None = None) -> Tensor:
    """Picks the rows to check: both ends, and one anywhere in each stretch between.

    Even steps could hit one place in every frame of a video. Where `count` is over the length, rows
    repeat. A column of turns gives a row of the result for each.
    """
    count = count or row_count(length)
    distinct = min(count, length)
    places, ends = torch.arange(count, device="cpu") % distinct, max(distinct // END_SHARE, 1)
    within = (places * places + turn % TURNS) * GOLDEN_STEP % TURNS
    stretches = max(distinct - 2 * ends, 1)
    starts, stops = ((places - ends + n) * (length - 2 * ends) // stretches for n in (0, 1))
    between = ends + starts + (stops - starts) * within // TURNS
    last = places + (length - distinct)
    return torch.where(places < ends, places, torch.where(places < distinct - ends, between, last))


def smallest_size(dtype: torch.dtype, head_dim: int) -> float:
    """Returns the norm of a row below which the dtype has too few digits to judge a kernel by."""
    return max(torch.finfo(dtype).tiny, 1e-30) * float(head_dim**0.5)
