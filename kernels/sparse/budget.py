"""Turns an error budget into the blocks to skip, from a kernel's forecast of their errors.

A forecast need only be right up to a factor for each head, which the router measures. Batch items
share nothing here. Nothing waits for the GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..call import Call, Sparsity

# A block's cost is the squared error, relative to its head, that skipping it adds. It is kept in
# a byte, as a level of a logarithmic scale. The level after the last marks a pinned block.
LEVELS, LEVELS_PER_OCTAVE, LEVEL_OF_ONE = 255, 4, 224
# On trained weights, the error at one share for all rows goes as (-log share) to about this power.
EXPONENT = 1.5
USUAL_ERROR = 0.03  # where that logarithm is 1
LEAST_KEEP = 0.03
# The fewest blocks meet a budget when a head's error goes as its loudness to minus this power.
LENIENCE = 0.7
Found = TypeVar("Found")


class Forecast(NamedTuple):
    """What a kernel expects of a run."""

    errors: Tensor  # (batch, heads), relative, before calibration
    sizes: Tensor  # (batch, heads): the norm of a row of the result, before calibration
    shares: Tensor  # (batch,): of the unmarked blocks
    needed: Tensor  # (batch,): the share that the budget asked for


class Terms(NamedTuple):
    """The errors that a run may have, and the factors that calibrate its forecast."""

    error: Tensor  # (batch, 1)
    head_error: Tensor  # (batch, 1)
    error_gains: Tensor  # (batch, heads)
    size_gains: Tensor  # (batch, heads)


@dataclass
class Budget:
    """One run of a call, which a mask may split into its batch items.

    An item that needs more than the most that saves time gets the least share. That run is quick,
    and shows whether the forecast was too gloomy.
    """

    terms: Terms
    found: dict[int, Any]  # by first item: what a repeat of the call need not find again
    forecasts: list[Forecast] = field(default_factory=list)  # the kernel adds one for each part

    @property
    def next_item(self) -> int:
        return sum(len(each.shares) for each in self.forecasts)

    def next_terms(self, items: int, device: torch.device | str) -> Terms:
        """Returns the terms of the part that is about to run."""
        part = slice(self.next_item, self.next_item + items)
        return Terms(*(x[part].to(device, non_blocking=True) for x in self.terms))

    def forecast(self) -> Forecast:
        """Returns that of the whole call, which is on the host after the next wait for the GPU."""
        parts = zip(*self.forecasts, strict=True)
        return Forecast(*(torch.cat(each).to("cpu", non_blocking=True) for each in parts))


def found_once(sparsity: Sparsity, find: Callable[[], Found]) -> Found:
    """Returns what `find` gives, which a repeat of the call takes from its first run."""
    found, key = (sparsity.budget.found, sparsity.budget.next_item) if sparsity.budget else ({}, 0)
    if key not in found:
        found[key] = find()
    result: Found = found[key]
    return result


def usual_error(keep: Tensor | float) -> Tensor:
    """Returns the error of a usual layer whose rows all have this share."""
    share = torch.as_tensor(keep, dtype=torch.float64, device="cpu").clamp(1e-3, 0.999)
    return USUAL_ERROR * (-share.log()) ** EXPONENT


def item_errors(errors: Tensor, sizes: Tensor) -> Tensor:
    """Returns each item's relative error, as (batch, 1), from those of its heads."""
    whole: Tensor = (errors * sizes).norm(dim=1, keepdim=True) / sizes.norm(dim=1, keepdim=True)
    return whole.nan_to_num_(0)


def shares_by_slice(call: Call, sparsity: Sparsity, at_once: int) -> tuple[Tensor, Tensor]:
    """Plans a run of a kernel that takes `at_once` heads at a time, at one share for all of them.

    It returns each item's heads in the order to run them, and each one's share in that order.
    Heads that add alike to the item's error share a slice, and those that add most get most blocks.
    """
    (batch, heads), device = call.q.shape[:2], call.q.device
    if sparsity.budget is None:
        shares = torch.full((batch, heads), sparsity.keep, dtype=torch.float64, device="cpu")
        return torch.arange(heads, device=device).expand(batch, heads), shares
    error, head_error, gains, sizes = sparsity.budget.next_terms(batch, "cpu")
    loudness = gains * (sizes / sizes.amax(1, keepdim=True)).nan_to_num_(1).clamp_min_(1e-6)
    order = loudness.argsort(stable=True)
    slices = order.argsort() // at_once

    def of_slice(x: Tensor, how: str) -> Tensor:
        return x.scatter_reduce(1, slices, x, how, include_self=False).gather(1, slices)

    allowed = of_slice(loudness, "mean") ** -LENIENCE
    allowed *= error / item_errors(gains * allowed, sizes)
    allowed = torch.minimum(allowed, head_error / of_slice(gains, "amax"))
    shares = (-((allowed / USUAL_ERROR) ** (1 / EXPONENT))).exp()
    needed = shares.mean(1)
    shares = shares.where(needed[:, None] <= sparsity.keep, 0).clamp_(LEAST_KEEP, 0.999)
    forecast = Forecast(usual_error(shares), torch.ones_like(gains), shares.mean(1), needed)
    sparsity.budget.forecasts.append(forecast)
    return order.to(device, non_blocking=True), shares.gather(1, order)


def _fitting(amounts: Tensor, total: Tensor | float) -> Tensor:
    """Returns the part of each amount that fits into the total, when they are taken in turn."""
    return ((total - amounts.cumsum(-1) + amounts) / (amounts + 1e-200)).clamp_(0, 1)


def _cheapest(prices: Tensor, amounts: Tensor, total: Tensor | float) -> Tensor:
    """Does as _fitting over all heads and levels of each item, with the lowest price first."""
    order = prices.expand_as(amounts).flatten(1).argsort(stable=True)
    parts = _fitting(amounts.flatten(1).gather(1, order), total)
    return torch.empty_like(parts).scatter_(1, order, parts).view_as(amounts)


def thresholds_for(counts: Tensor, sizes: Tensor, blocks: int, sparsity: Sparsity) -> Tensor:
    """Returns the level under which each head skips its blocks. A fraction skips part of a level.

    `counts` is (batch, heads, LEVELS), and an item has `blocks` that are not marked. Under a budget
    the blocks that add least to the item's error go first, whichever head they are in, but no head
    passes its own bound. A fixed share has no such bound, so it weighs quiet and loud heads alike.
    """
    ends = -LEVEL_OF_ONE / LEVELS_PER_OCTAVE, (LEVELS - 1 - LEVEL_OF_ONE) / LEVELS_PER_OCTAVE
    costs = torch.logspace(*ends, LEVELS, base=2, dtype=torch.float64, device=counts.device)
    counts = counts.double()
    if sparsity.budget is None:
        # Each level is taken from all heads alike.
        skipped = _fitting(counts.sum(1, keepdim=True), (1 - sparsity.keep) * blocks)
        return skipped.sum(2).float().expand_as(sizes).contiguous()
    terms = sparsity.budget.next_terms(len(counts), counts.device)
    prices = costs * terms.error_gains.square()[..., None]
    skipped = _fitting(counts * prices, terms.head_error.square()[..., None])
    weights = (sizes * terms.size_gains).square_().nan_to_num_(0, 0)
    prices *= weights[..., None]
    allowed = terms.error.square() * weights.sum(1, keepdim=True)
    skipped *= _cheapest(prices, counts * skipped * prices, allowed)
    needed = 1 - (counts * skipped).sum((1, 2)) / blocks
    counts *= skipped.masked_fill_((needed > sparsity.keep)[:, None, None], 1)
    errors, shares = (counts * costs).sum(2).sqrt(), 1 - counts.sum((1, 2)) / blocks
    sparsity.budget.forecasts.append(Forecast(errors, sizes, shares, needed))
    return skipped.sum(2).float()
