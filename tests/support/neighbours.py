"""Seeded calls in which one quiet part has neighbours that must not touch its result."""

import random
from itertools import accumulate, product
from typing import NamedTuple

import torch

from . import calls, pack

segments = pack.module("kernels.segments")
ALL = slice(None)
PARTS = ("segment", "item", "head", "grouped head", "masked keys")
FINITE = {
    "times 30": lambda x: x.mul_(30),
    "times 300": lambda x: x.mul_(300),
    "offset": lambda x: x.add_(200),
    "one loud channel": lambda x: x[..., 3].mul_(1000),
}
HARMS = {
    **FINITE,
    "nan": lambda x: x[..., 3].fill_(float("nan")),
    "infinity": lambda x: x[..., 3].fill_(float("inf")),
}


class Case(NamedTuple):
    call: object
    quiet: tuple  # indexes the result: batch items, heads and rows
    calm: object  # the same call with harmless neighbours
    about: str

    def error(self, out, rows=256):
        """Of the quiet part. The reference takes the calm call, since a NaN would spoil it too."""
        items, heads, tokens = self.quiet
        picks = torch.arange(out.shape[2], device=out.device)[tokens]
        picks = picks[:: -(-len(picks) // rows)]
        exact = calls.reference.in_float64(self.calm, picks)
        return calls.reference.relative_error(out[items, heads][:, :, picks], exact[items, heads])


def harms_for(part):
    """Each is a tensor's name and what is done to it."""
    if part == "masked keys":  # 1,000 times a channel might really outweigh a bias of -1e4
        return list(product("kv", ("times 30", "times 300", "offset")))
    return list(product("q" if part == "grouped head" else "qkv", HARMS))


def _segment(rng, tokens, **more):
    """Among three, with tokens after the last."""
    lengths = [rng.randint(tokens // 2, tokens) for _ in range(3)]
    bounds = [0, *accumulate(lengths)]
    call = calls.make(bounds[-1] + 9, heads=1, **more)
    offsets = torch.tensor(bounds, dtype=torch.int32, device=call.q.device)
    cuts = (segments.Cuts(side, offsets, bounds[-1] + 9, max(lengths)) for side in "qk")
    first, end = bounds[(index := rng.randrange(3))], bounds[index + 1]
    call = call.replace(mask=segments.Segments(*cuts, causal=rng.random() < 0.3))
    others = [(ALL, ALL, slice(first)), (ALL, ALL, slice(end, None))]
    return call, (ALL, ALL, slice(first, end)), others


def _masked_keys(rng, tokens, **more):
    call = calls.make(tokens, heads=1, **more)
    first = rng.randrange(tokens // 2)
    hidden = slice(first, first + tokens // 3)
    mask = call.q.new_zeros(1, 1, 1, tokens)
    mask[..., hidden] = rng.choice([float("-inf"), torch.finfo(mask.dtype).min, -1e4])
    call = calls.with_bias(call, mask == 0 if rng.random() < 0.25 else mask)
    return call, (ALL, ALL, ALL), [(ALL, ALL, hidden)]


def _one_of_two(rng, tokens, part, **more):
    quiet, other = rng.sample([slice(0, 1), slice(1, 2)], 2)
    if part == "item":
        return calls.make(tokens, batch=2, heads=1, **more), (quiet, ALL, ALL), [(other, ALL, ALL)]
    call = calls.make(tokens, heads=2, kv_heads=2 if part == "head" else 1, **more)
    return call, (ALL, quiet, ALL), [(ALL, other, ALL)]


def case(seed, device, tokens, part=None, harms=None, head_dim=64):
    """`tokens` bounds a part's length. The seed chooses the part and a harm, unless given."""
    rng = random.Random(seed)
    part = part or rng.choice(PARTS)
    dtype = rng.choice(["float16", "bfloat16"])
    more = {"head_dim": head_dim, "dtype": dtype, "device": device, "seed": seed}
    if part == "segment":
        calm, quiet, others = _segment(rng, tokens, **more)
    elif part == "masked keys":
        calm, quiet, others = _masked_keys(rng, tokens, **more)
    else:
        calm, quiet, others = _one_of_two(rng, tokens, part, **more)
    call, harms = calm.with_copied_inputs(), harms or [rng.choice(harms_for(part))]
    for (name, harm), other in product(harms, others):
        HARMS[harm](getattr(call, name)[other])
    return Case(call, quiet, calm, f"seed {seed}: {part}, {dtype}, {harms}")
