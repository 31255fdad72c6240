"""Orders each head's tokens so that like ones share a block.

Two keys are alike if the queries score them alike, and the other way round. So each side is
measured under the other's second moments.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...call import Span
from ...sparse.orders import Marked, Orders, order_by
from ..constants import CENTRES, MOST_CENTRES, TOKENS
from ..int8.packing import Packer
from ..launch import Launch, Tiles, bind, ceil_div

MOMENT_SAMPLE = 512
SAMPLE_STRIDE = 5  # between the tokens that are fitted. With 9, outliers blur the clusters
ROUNDS = 2
TOKENS_PER_CENTRE = 128
MATRIX, ONE_WARP = Tiles(0, 0, warps=4, stages=2), Tiles(0, 0, warps=1, stages=1)
BF16, FP32, INT32 = torch.bfloat16, torch.float32, torch.int32


class _Fit(NamedTuple):
    """The tensors of assign_kernel, in its order."""

    x: Tensor
    mean: Tensor
    metric: Tensor
    directions: Tensor
    offsets: Tensor
    chain: Tensor
    places: Tensor
    labels: Tensor
    distances: Tensor


class _Side:
    """The queries or the keys."""

    def __init__(self, packer: Packer, heads: int, tokens: int, strides: list[int]) -> None:
        self.packer, self.tokens, self.strides = packer, tokens, strides
        self.heads, self.all_heads = heads, packer.units // packer.kv_heads * heads
        tile_count = round(tokens / TOKENS_PER_CENTRE / CENTRES)
        self.count = min(max(1, tile_count) * CENTRES, MOST_CENTRES)
        stride = SAMPLE_STRIDE if tokens >= self.count * TOKENS_PER_CENTRE // 2 else 1
        self.seed = self._bind_centres(0, 1, seeding=True)
        self.rounds = [
            (self._bind_assign(first, stride, False), self._bind_centres(first, stride, False))
            for first in (turn * 2 % stride for turn in range(ROUNDS))
        ]
        self.label = self._bind_assign(0, 1, final=True)

    def _numbers(self, first: int, stride: int) -> tuple[int, ...]:
        samples = len(range(first, self.tokens, stride))
        return *self.strides, self.heads, self.count, first, stride, samples, self.packer.head_dim

    def _bind_centres(self, first: int, stride: int, seeding: bool) -> Launch:
        packer = self.packer
        return bind(
            "centres_kernel",
            (self.count // CENTRES, self.all_heads, 1),
            MATRIX._replace(stages=3),
            packer.types(FP32, BF16, INT32, BF16, BF16, FP32),
            self._numbers(first, stride),
            (packer.width, seeding),
        )

    def _bind_assign(self, first: int, stride: int, final: bool) -> Launch:
        packer, numbers = self.packer, self._numbers(first, stride)
        return bind(
            "assign_kernel",
            (ceil_div(numbers[-2], TOKENS), self.all_heads, 1),
            MATRIX,
            packer.types(FP32, BF16, BF16, FP32, INT32, INT32, INT32, FP32),
            numbers,
            (packer.width, final),
        )

    def fit(self, x: Tensor, mean: Tensor, metric: Tensor) -> tuple[_Fit, Tensor]:
        """Fits the centres. It also returns how close each is to each other."""
        empty, heads, count = self.packer.empty, self.all_heads, self.count
        centres, directions = empty(2, heads, count, self.packer.width, dtype=BF16)
        offsets, (chain, places) = empty(heads, 1, count), empty(2, heads, count, dtype=INT32)
        labels, distances = empty(heads, self.tokens, dtype=INT32), empty(heads, self.tokens)
        moved = x, mean, metric, labels, centres, directions, offsets
        fit = _Fit(x, mean, metric, directions, offsets, chain, places, labels, distances)
        self.seed(*moved)
        for assign, move in self.rounds:
            assign(*fit)
            move(*moved)
        return fit, torch.baddbmm(offsets, centres.float(), directions.float().mT)

    def order(self, fit: _Fit, spans: tuple[Span, ...]) -> Tensor:
        """Sorts the tokens, once the centres are lined up."""
        self.label(*fit)
        return order_by(fit.labels, fit.distances, spans)


class KMeans:
    """Orders the queries and the keys of calls of one shape."""

    def __init__(self, packer: Packer) -> None:
        self.packer, heads = packer, packer.kv_heads * packer.group
        queries = self.queries = _Side(packer, heads, packer.q_len, packer.strides[:3])
        keys = self.keys = _Side(packer, packer.kv_heads, packer.kv_len, packer.strides[3:6])
        self.line_up = bind(
            "chain_kernel",
            (queries.all_heads, 2, 1),
            ONE_WARP,
            (packer.empty(0), INT32, INT32) * 2,
            (queries.count // CENTRES, keys.count // CENTRES, keys.all_heads),
            (),
        )

    def _sample(self, x: Tensor) -> Tensor:
        sample = x[:, :, :: x.shape[2] // MOMENT_SAMPLE | 1].flatten(0, 1).float()
        padding = self.packer.width - x.shape[3]
        return torch.nn.functional.pad(sample, (0, padding)) if padding else sample

    def __call__(self, q: Tensor, k: Tensor, marked: Marked) -> tuple[Orders, Tensor]:
        """Returns the orders, and for each key head the second moments of its queries."""
        group, queries, keys = self.packer.group, self._sample(q), self._sample(k)
        q_mean, k_mean = queries.mean(1), keys.mean(1)
        keys -= k_mean[:, None]
        if group > 1:  # heads that share keys have an equal say in their order, and a NaN has none
            queries = (queries / queries.norm(dim=(1, 2), keepdim=True)).nan_to_num_(0, 0, 0)
        queries = queries.reshape(len(keys), -1, self.packer.width)
        for_keys, for_queries = (torch.bmm(x.mT, x).to(BF16) for x in (queries, keys))
        del queries, keys
        if group > 1:
            for_queries = for_queries.repeat_interleave(group, 0)
        q_fit, q_closeness = self.queries.fit(q, q_mean, for_queries)
        k_fit, k_closeness = self.keys.fit(k, k_mean, for_keys)
        self.line_up(q_closeness, q_fit.chain, q_fit.places, k_closeness, k_fit.chain, k_fit.places)
        del q_closeness, k_closeness
        q_order = self.queries.order(q_fit, marked.queries)
        return Orders(q_order, self.keys.order(k_fit, marked.keys)), for_keys
