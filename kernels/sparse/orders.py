"""The order in which a sparse kernel takes each head's tokens.

First come the tokens that the model marks, then the strays, which no group's centre is near. Both
are pinned: every query computes those keys, and those queries compute every key.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..call import Call, Span

# A label holds a centre's place in 9 bits, and below it these, which sort that centre's tokens.
WITHIN_BITS = 13
HEADS_PER_SORT = 256
TOKENS_PER_STRAY = 128
STRAY_BLOCK = 128  # a multiple of every kernel's rows and keys
# Each slice of heads waits for its pinned rows, which in a small one take longer than the rest.
SMALLEST_SCRATCH = 176 * 2**20  # Wan 1.3B at 480p fits one slice of the Triton kernel


class Orders(NamedTuple):
    """The order of each side's tokens, as (batch * heads, tokens) in int32."""

    queries: Tensor
    keys: Tensor


class Marked(NamedTuple):
    """The tokens that the model marks, and that are never skipped."""

    queries: tuple[Span, ...]
    keys: tuple[Span, ...]


def marked_in(call: Call) -> Marked:
    """Returns a call's marked tokens. A reference is a picture too, so its queries may skip."""
    dense = tuple(span for span in call.context.query_spans if span.kind != "reference")
    return Marked(dense, call.context.key_spans)


def count_of(spans: tuple[Span, ...]) -> int:
    return sum(span.stop - span.start for span in spans)


def pinned_count(tokens: int, spans: tuple[Span, ...]) -> int:
    """Counts the marked tokens and the strays, which fill up the last block."""
    blocks = max(1, round(tokens / TOKENS_PER_STRAY / STRAY_BLOCK))
    return min(tokens, (blocks - -count_of(spans) // STRAY_BLOCK) * STRAY_BLOCK)


def order_by(labels: Tensor, distances: Tensor, spans: tuple[Span, ...]) -> Tensor:
    """Sorts the tokens by label, with the pinned first. It overwrites both (heads, tokens)."""
    for _, start, stop in spans:
        distances[:, start:stop] = float("inf")
    pinned = distances.topk(pinned_count(labels.shape[1], spans), sorted=False).indices
    labels.scatter_(1, pinned, -1)
    for _, start, stop in spans:  # a NaN would outrank them
        labels[:, start:stop] = -2
    # One flat sort, with the head in the high bits, is quicker than torch's sort of each row.
    for some in labels.split(HEADS_PER_SORT):
        heads = torch.arange(len(some), dtype=some.dtype, device=some.device)[:, None]
        places = some.add_(heads, alpha=2**31 // HEADS_PER_SORT).flatten().argsort(stable=True)
        some.copy_(places.view_as(some).sub_(heads, alpha=some.shape[1]))
    return labels
