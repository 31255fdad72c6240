"""Measures a sparse call's error for each batch item and head, in the worst kind of token."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ....kernels.call import Call
from ....kernels.slicing import rows_of
from ...guards.result_check import ResultCheck, relative_errors

HEAD_ALLOWANCE = 3.0  # one head may have this many times the budget
# On trained weights, the worst of a sample's rows often has three to five times their error.
ROW_ALLOWANCE = 6.0


class Errors(NamedTuple):
    """The relative errors of a result, with a row for each batch item."""

    items: Tensor  # (batch, 1)
    heads: Tensor
    sizes: Tensor  # the norm of a row of each head

    @property
    def worst(self) -> Tensor:
        """Returns what each item holds against the budget, in which a quiet head cannot hide."""
        return torch.maximum(self.items, self.heads.amax(1, keepdim=True) / HEAD_ALLOWANCE)

    def read(self) -> Errors:
        """Returns them on the host, with one wait for the GPU."""
        return Errors(*torch.cat(self, 1).cpu().split([x.shape[1] for x in self], 1))


def _stretches(call: Call) -> Iterator[tuple[str, slice]]:
    done = 0
    for kind, start, stop in call.context.query_spans:
        if start > done:
            yield "picture", slice(done, start)
        yield kind, slice(start, done := stop)
    if done < call.q.shape[2]:
        yield "picture", slice(done, None)


def _of_one_kind(norms: Tensor) -> Errors:
    missed, sizes = torch.linalg.vector_norm(norms, dim=(2, 3)).unbind(2)
    items = relative_errors(torch.linalg.vector_norm(norms, dim=1), ROW_ALLOWANCE)
    return Errors(items, missed / sizes, sizes * norms.shape[3] ** -0.5)


def errors_of(out: Tensor, call: Call, check: ResultCheck, turn: int | None = None) -> Errors:
    """Measures rows of each kind, or a few hundred of sound would be lost among the video's."""
    by_kind = defaultdict(list)
    with torch.cuda.device_of(out):
        for kind, rows in _stretches(call):
            by_kind[kind].append(check.measure(out[:, :, rows], rows_of(call, rows), turn))
    kinds = [_of_one_kind(torch.cat(norms, 3).double()) for norms in by_kind.values()]
    return Errors(*(reduce(torch.maximum, each) for each in zip(*kinds, strict=True)))
