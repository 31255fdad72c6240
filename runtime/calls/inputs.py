"""Checks the inputs of the functions that torch does not check for us, and makes their Call."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from ...kernels.call import Call
from ...kernels.segments import Cuts, Segments, as_one_item


def check_tensors(q: Any, k: Any, v: Any, axes: tuple[str, ...]) -> None:
    """`axes` names the dimensions, "heads" and "head_dim" among them."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a tensor")
        if tensor.ndim != len(axes):
            shape = tuple(tensor.shape)
            raise ValueError(f"{name} has shape {shape}, but must be ({', '.join(axes)})")
    heads = axes.index("heads")
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"k has shape {tuple(k.shape)}, and v's {tuple(v.shape)} does not match")
    if not k.shape[heads] or q.shape[heads] % k.shape[heads]:
        raise ValueError(
            f"q has {q.shape[heads]} heads, which is no multiple of k's {k.shape[heads]} heads"
        )
    for axis in (0, -1) if axes[0] == "batch" else (-1,):
        if q.shape[axis] != k.shape[axis]:
            raise ValueError(f"{axes[axis]} is {q.shape[axis]} in q, but {k.shape[axis]} in k")
    if not q.dtype is k.dtype is v.dtype or not q.is_floating_point():
        raise ValueError(
            f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}, but need one floating-point dtype"
        )
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v are on {q.device}, {k.device} and {v.device}, not one device")


def _cuts(side: str, offsets: Any, longest: Any, tokens: int) -> Cuts:
    name = f"cu_seqlens_{side}"
    if not isinstance(offsets, Tensor):
        raise TypeError(f"{name} is a {type(offsets).__name__}, but must be a tensor")
    if offsets.dtype not in (torch.int32, torch.int64) or offsets.ndim != 1 or not len(offsets):
        found = f"{offsets.dtype} of shape {tuple(offsets.shape)}"
        raise ValueError(f"{name} is {found}, but must be int32 or int64 of shape (segments + 1,)")
    try:
        longest = operator.index(longest)
    except TypeError:
        raise TypeError(f"max_seqlen_{side} is {longest!r:.60}, but must be an integer") from None
    if longest < 0:
        raise ValueError(f"max_seqlen_{side} is {longest}, but cannot be negative")
    return Cuts(side, offsets, tokens, min(longest, tokens))


def varlen_call(
    inputs: tuple[Any, Any, Any],
    lengths: tuple[Any, Any, Any, Any],
    causal: bool,
    scale: float | None,
    from_end: bool = False,
) -> Call:
    """`lengths` are the offsets of the queries and of the keys, then the longest of each."""
    q, k, v = inputs
    check_tensors(q, k, v, ("tokens", "heads", "head_dim"))
    queries = _cuts("q", lengths[0], lengths[2], q.shape[0])
    keys = _cuts("k", lengths[1], lengths[3], k.shape[0])
    if queries.offsets.shape != keys.offsets.shape:
        counts = f"{len(queries.offsets)} offsets, but cu_seqlens_k has {len(keys.offsets)}"
        raise ValueError(f"cu_seqlens_q has {counts}")
    scale = None if scale is None else float(scale)
    q, k, v = map(as_one_item, inputs)
    call = Call(q, k, v, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    call.mask = Segments(queries, keys, bool(causal), from_end)
    return call
