"""The order in which a sparse kernel takes each head's tokens.

First come the tokens that the model marks, then the strays, which no group's centre is near. Both
are pinned: every query computes those keys, and those queries compute every key.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..call import Call, Span

TOKENS_PER_STRAY = 128
STRAY_BLOCK = 128  # a multiple of every kernel's rows and keys
# Each slice of heads waits for its pinned rows, which in a small one take longer than the rest.
SMALLEST_SCRATCH = 176 * 2**20  # Wan 1.3B at 480p fits one slice of the Triton kernel


class Orders(NamedTuple):
    """Each is (batch * heads, tokens), in int32."""

    queries: Tensor
    keys: Tensor


class Marked(NamedTuple):
    queries: tuple[Span, ...]
    keys: tuple[Span, ...]


def marked_in(call: Call) -> Marked:
    """A reference is a picture too, so its queries have blocks to skip."""
    if call.context is None:
        return Marked((), ())
    dense = tuple(span for span in call.context.query_spans if span.kind != "reference")
    return Marked(dense, call.context.key_spans)


def count_of(spans: tuple[Span, ...]) -> int:
    return sum(span.stop - span.start for span in spans)


def pinned_count(tokens: int, spans: tuple[Span, ...]) -> int:
    """The strays fill up the last block."""
    blocks = max(1, round(tokens / TOKENS_PER_STRAY / STRAY_BLOCK))
    return min(tokens, (blocks - -count_of(spans) // STRAY_BLOCK) * STRAY_BLOCK)


def order_by(labels: Tensor, distances: Tensor, spans: tuple[Span, ...]) -> Tensor:
    """Both are (heads, tokens), and are overwritten. No label is negative."""
    for _, start, stop in spans:
        distances[:, start:stop] = float("inf")
    pinned = distances.topk(pinned_count(labels.shape[1], spans), sorted=False).indices
    labels.scatter_(1, pinned, -1)
    for _, start, stop in spans:  # a NaN would outrank them
        labels[:, start:stop] = -2
    return labels.sort(stable=True).indices.int()


def orders_for(call: Call, find: Callable[[Marked], Orders]) -> Orders:
    """Those that the router has kept for this layer, or new ones, which it may keep."""
    sparsity, marked = call.context and call.context.sparsity, marked_in(call)
    known = sparsity.orders if sparsity and sparsity.orders is not None else {}
    key = call.q.storage_offset(), call.q.shape, call.k.shape, marked  # a call may come in parts
    if key not in known:
        with torch.autocast(call.q.device.type, enabled=False):
            known[key] = find(marked)
    return Orders(*(order.to(call.q.device) for order in known[key]))
