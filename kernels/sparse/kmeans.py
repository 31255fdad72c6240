"""Orders each head's tokens so that like ones share a block, in plain torch.

Two keys are alike if the queries score them alike, and the other way round. So each side is
measured under the other's second moments. Nothing sums with atomics, so the same tokens give the
same order, and nothing waits for the GPU.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .orders import SMALLEST_SCRATCH, WITHIN_BITS, Marked, Orders, order_by

MOMENT_SAMPLE = 512
ROOT_ROUNDS = 5
TOKENS_PER_CENTRE, FEWEST_CENTRES, MOST_CENTRES = 128, 16, 512
SAMPLES_PER_CENTRE = 16
ROUNDS = 2
# A centre with fewer sampled tokens is dropped, so that those tokens stand out as strays.
FEWEST_MEMBERS = 3
DROPPED = -6e4
CHAIN = FEWEST_CENTRES


class _Fit(NamedTuple):
    """Each head's centres, among features `token @ basis + shift` with a length of about 1.

    The features' last channel is 1, and a centre's holds its offset. So one product gives how close
    a token is to each centre, with no pass over the result.
    """

    shift: Tensor
    basis: Tensor
    centres: Tensor


def _sample(x: Tensor, count: int) -> Tensor:
    """Picks evenly spread tokens of (heads, tokens, channels)."""
    return x[:, torch.arange(count, device=x.device) * x.shape[1] // count]


def _root(moments: Tensor) -> Tensor:
    """Takes the root by Newton and Schulz, since torch's factorisations load a library and wait."""
    root = moments / torch.linalg.matrix_norm(moments, keepdim=True).clamp_min(1e-30)
    inverse = identity = torch.eye(root.shape[1], device=root.device).expand_as(root)
    for _ in range(ROOT_ROUNDS):
        step = torch.baddbmm(identity, inverse, root, beta=1.5, alpha=-0.5)
        root, inverse = root @ step, step @ inverse
    return root


def _basis(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the shift and basis of the queries' heads, and then of the keys'."""
    queries, keys = (_sample(x, MOMENT_SAMPLE).float() for x in (q, k))
    both = torch.cat((queries, keys))
    means = both.mean(1, keepdim=True)
    both -= means
    others = torch.cat((both[len(q) :], queries))
    basis = _root(others.mT @ others)
    basis[..., -1] = 0
    size = torch.linalg.matrix_norm(both @ basis, keepdim=True) * MOMENT_SAMPLE**-0.5
    lacks_bf16 = q.is_cuda and torch.cuda.get_device_capability(q.device) < (8, 0)
    basis = (basis / size.clamp_min(1e-30)).to(torch.float16 if lacks_bf16 else q.dtype)
    shift = -means @ basis.float()
    shift[..., -1] = 1
    return shift.to(basis.dtype), basis


def _features(x: Tensor, shift: Tensor, basis: Tensor) -> Tensor:
    return torch.baddbmm(shift, x.to(basis.dtype), basis)


def _offsets(centres: Tensor) -> Tensor:
    """Returns what makes a token's product highest with its nearest centre."""
    return centres.square().sum(2) * -0.5


def _by_main_direction(nodes: Tensor) -> Tensor:
    spread = nodes - nodes.mean(1, keepdim=True)
    gram = spread @ spread.mT
    along = gram.take_along_dim(gram.diagonal(0, 1, 2).argmax(1)[:, None, None], 2)
    return (gram @ along).argsort(dim=1, stable=True)


def _chained(nodes: Tensor) -> Tensor:
    """Orders the nodes so that each is followed by the nearest that is left."""
    count, size, _ = nodes.shape
    closeness = torch.baddbmm(_offsets(nodes)[:, None], nodes, nodes.mT).nan_to_num_(0, 0, 0)
    chain = [nodes.new_zeros(count, 1, 1, dtype=torch.int64)]
    for _ in range(size - 1):
        closeness.scatter_(2, chain[-1].expand(count, size, 1), float("-inf"))
        chain.append(closeness.gather(1, chain[-1].expand(count, 1, size)).argmax(2, keepdim=True))
    return torch.cat(chain, 1)


def _lined_up(centres: Tensor) -> Tensor:
    """Orders the centres so that neighbours are alike, since half of the blocks straddle two.

    A chain takes three launches for each centre, so they are first quartered into short runs.
    """
    heads, size, channels = centres.shape
    nodes = centres.float().contiguous()
    places = torch.arange(size, device=centres.device).repeat(heads)
    for run in *(size >> n for n in (0, 2, 4) if size >> n > CHAIN), CHAIN:
        nodes = nodes.view(-1, run, channels)
        moves = _by_main_direction(nodes) if run > CHAIN else _chained(nodes)
        nodes, places = nodes.take_along_dim(moves, 1), places.view(moves.shape).gather(1, moves)
    return places.view(heads, -1, 1)


def _k_means(features: Tensor) -> Tensor:
    centres = features[:, SAMPLES_PER_CENTRE // 2 :: SAMPLES_PER_CENTRE].clone()
    centres[..., -1] = _offsets(centres[..., :-1])
    for _ in range(ROUNDS):
        belongs = centres @ features.mT
        nearest = belongs.argmax(1, keepdim=True)
        sums = belongs.zero_().scatter_(1, nearest, 1) @ features
        centres, members = sums / sums[..., -1:].clamp_min(1), sums[..., -1]
        centres[..., -1] = _offsets(centres[..., :-1]).masked_fill_(
            members < FEWEST_MEMBERS, DROPPED
        )
        del belongs
    return centres


def _fit(q: Tensor, k: Tensor, scratch: int) -> _Fit:
    """Fits both sides at once, which halves the launches."""
    wanted = max(q.shape[1], k.shape[1]) / TOKENS_PER_CENTRE
    count = min(MOST_CENTRES, max(FEWEST_CENTRES, 1 << int(wanted * 0.7).bit_length()))
    samples, (shift, basis) = count * SAMPLES_PER_CENTRE, _basis(q, k)
    features = _features(torch.cat([_sample(x, samples) for x in (q, k)]), shift, basis)
    at_once = max(1, scratch // (samples * count * q.element_size()))
    centres = torch.cat([_k_means(some) for some in features.split(at_once)])
    del features
    return _Fit(shift, basis, centres.take_along_dim(_lined_up(centres[..., :-1]), 1))


def _nearest(x: Tensor, fit: _Fit, sides: Tensor) -> tuple[Tensor, ...]:
    """Returns each token's length, its centre, and how close it is to that and its neighbours."""
    features = _features(x, fit.shift, fit.basis)
    closeness = fit.centres @ features.mT  # torch's argmax is slow along short rows
    place = closeness.argmax(1, keepdim=True)
    around = closeness.gather(1, (place + sides).clamp_(0, closeness.shape[1] - 1))
    return torch.linalg.vector_norm(features, dim=2, dtype=torch.float32), place[:, 0], around


def _labelled(x: Tensor, fit: _Fit, scratch: int) -> tuple[Tensor, Tensor]:
    """Returns labels that sort the tokens by centre and then towards the next, and distances."""
    each = x.shape[1] * (fit.centres.shape[1] + x.shape[2]) * x.element_size()
    at_once, sides = max(1, scratch // each), torch.arange(-1, 2, device=x.device)[:, None]
    slices = zip(*(part.split(at_once) for part in (x, *fit)), strict=True)
    found = (_nearest(some, _Fit(*parts), sides) for some, *parts in slices)
    length, place, around = map(torch.cat, zip(*found, strict=True))
    before, best, after = around.float().unbind(1)
    onward = (after - before).sigmoid_().nan_to_num_(0.0).mul_(2**WITHIN_BITS - 1)
    labels = torch.add(onward, place, alpha=2**WITHIN_BITS).int()
    return labels, length.square_().sub_(best, alpha=2)


def find_orders(q: Tensor, k: Tensor, marked: Marked) -> Orders:
    """Orders Q and K, which have as many heads. Its scratch is about the size of Q."""
    scratch, heads = max(SMALLEST_SCRATCH, q.numel() * q.element_size()), q.shape[1]
    queries, keys = [], []
    for item_q, item_k in zip(q, k, strict=True):
        fit = _fit(item_q, item_k, scratch)
        q_fit, k_fit = (_Fit(*(part[at : at + heads] for part in fit)) for at in (0, heads))
        queries.append(order_by(*_labelled(item_q, q_fit, scratch), marked.queries))
        keys.append(order_by(*_labelled(item_k, k_fit, scratch), marked.keys))
    return Orders(torch.cat(queries), torch.cat(keys))
