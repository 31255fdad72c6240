"""Seeded calls whose inputs are views with any offset and any strides."""

import random

import torch

from . import calls


def _view(rng, values):
    """The same values, inside a larger tensor that holds NaN everywhere else."""
    if rng.random() < 0.3:
        return values
    axes, stride, strides = list(range(values.ndim)), 1, [0] * values.ndim
    outer = rng.sample(axes[:-1], len(axes) - 1)
    for axis in rng.sample(axes, len(axes)) if rng.random() < 0.06 else [axes[-1], *outer]:
        strides[axis] = stride * (2 if rng.random() < 0.03 else 1)
        stride = strides[axis] * values.shape[axis] + rng.choice([0, 0, 0, 1, 2, 4, 8])
    offset = rng.choice([0, 0, 1, 2, 4, 8, 308])
    filler = False if values.dtype == torch.bool else float("nan")
    store = torch.full((offset + stride,), filler, dtype=values.dtype, device=values.device)
    view = store.as_strided(values.shape, strides, offset).copy_(values)
    axis = rng.choice(axes[:-1])
    return view.narrow(axis, 0, 1).expand_as(view) if axis < 2 and rng.random() < 0.1 else view


def random_call(seed, device, lengths=(1, 16, 77)):
    rng = random.Random(seed)
    kv_heads, batch = rng.choice([1, 2]), rng.choice([1, 2])
    heads, q_len, kv_len = kv_heads * rng.choice([1, 1, 2]), *rng.choices(lengths, k=2)
    dtype = rng.choice(["float16", "float16", "bfloat16", "float32"])
    sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads}
    call = calls.make(q_len, kv_len, rng.choice([64, 128]), dtype, device, seed, **sizes)
    call = call.replace(q=_view(rng, call.q), k=_view(rng, call.k), v=_view(rng, call.v))
    if rng.random() < 0.5:
        return call
    shapes = [(q_len, kv_len), (batch, 1, 1, kv_len), (1, heads, q_len, kv_len), (1, 1, q_len, 1)]
    values = torch.randn(rng.choice(shapes), generator=torch.Generator().manual_seed(seed))
    shown = values > -0.5
    shown[..., 0] = True
    kinds = [shown, values.to(call.q.dtype), values, torch.where(shown, 0, -1e4).to(call.q.dtype)]
    return calls.with_bias(call, _view(rng, rng.choice(kinds).to(device)))
