"""A sparse call's error: that of the worst batch item, in the worst kind of token."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from ....kernels.call import Bias, Call
from ....kernels.layout import unbroadcast
from ...guards.result_check import ResultCheck, relative_errors

HEAD_ALLOWANCE = 3.0  # one head may have this many times the budget
# On trained weights, the worst of a sample's rows often has three to five times their error.
ROW_ALLOWANCE = 6.0


def _stretches(call: Call) -> Iterator[tuple[str, slice]]:
    done = 0
    for kind, start, stop in call.context.query_spans if call.context else ():
        if start > done:
            yield "picture", slice(done, start)
        yield kind, slice(start, done := stop)
    if done < call.q.shape[2]:
        yield "picture", slice(done, None)


def _on_rows(call: Call, rows: slice) -> Call:
    mask = call.mask
    if mask.tensor is not None:
        bias = unbroadcast(mask.tensor)
        mask = Bias(bias[:, :, rows] if bias.shape[2] > 1 else bias)
    return call.replace(q=call.q[:, :, rows], mask=mask)


def _worst(norms: Tensor) -> Tensor:
    """Over all of an item's heads, of which a quiet one cannot hide."""
    norms = norms.double()
    by_head = torch.linalg.vector_norm(norms, dim=3)
    worst_head = (by_head[..., 0] / by_head[..., 1]).max()
    worst_item = relative_errors(torch.linalg.vector_norm(norms, dim=1), ROW_ALLOWANCE).max()
    return torch.maximum(worst_item, worst_head / HEAD_ALLOWANCE)


def error_of(out: Tensor, call: Call, inspection: ResultCheck, turn: int | None) -> Tensor:
    """Each kind has rows of its own, or a few hundred of sound would be lost among the video's."""
    by_kind = defaultdict(list)
    for kind, rows in _stretches(call):
        by_kind[kind].append(inspection.measure(out[:, :, rows], _on_rows(call, rows), turn))
    return torch.stack([_worst(torch.cat(norms, 3)) for norms in by_kind.values()]).max()
