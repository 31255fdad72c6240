"""Turns a call's tensors into a Signature."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.call import Ambiguous, Bias, Call
from ...kernels.segments import Segments
from ...kernels.signature import Device, Signature
from ...messages.message import Text, say


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_grouped(call: Call) -> bool:
    if call.gqa is not True or not call.q.ndim == call.k.ndim == call.v.ndim == 4:
        return False
    heads, kv_heads = call.q.shape[1], call.k.shape[1]
    return 0 < kv_heads < heads and heads % kv_heads == 0 and call.v.shape[1] == kv_heads


def has_plain_options(call: Call) -> bool:
    return (
        type(call.dropout_p) in (float, int)
        and type(call.mask.causal) is type(call.gqa) is bool
        and type(call.scale) in (float, int, type(None))
    )


def has_plain_tensors(call: Call) -> bool:
    return all(
        type(x) is Tensor and not x.is_nested and x.layout == torch.strided for x in call.tensors
    )


def _malformations(call: Call) -> Iterator[Text]:
    q, k, v = call.qkv
    if not q.ndim == k.ndim == v.ndim == 4:
        yield say("irregular.rank", q=q.ndim, k=k.ndim, v=v.ndim)
        return
    if not (q.numel() and k.numel() and v.numel()):
        yield say("irregular.empty")
    if k.shape[:3] != v.shape[:3]:
        yield say("irregular.value_shape", value=str(tuple(v.shape)), key=str(tuple(k.shape)))
    for axis, name in ((0, "batch"), (1, "heads"), (3, "head_dim")):
        if q.shape[axis] != k.shape[axis] and not (axis == 1 and _is_grouped(call)):
            yield say("irregular.axis", axis=name, query=q.shape[axis], key=k.shape[axis])
    if not q.dtype == k.dtype == v.dtype:
        dtypes = [dtype_name(tensor.dtype) for tensor in (q, k, v)]
        yield say("irregular.dtypes", dtypes=dtypes)
    if call.mask.tensor is not None:
        yield from _mask_malformations(call.mask.tensor, call)


def _mask_malformations(mask: Tensor, call: Call) -> Iterator[Text]:
    scores = (*call.q.shape[:3], call.k.shape[2])
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if not 2 <= mask.ndim <= 4 or any(size != 1 and size != full for size, full in pairs):
        yield say("irregular.mask_shape", mask=str(tuple(mask.shape)), scores=str(scores))
    if mask.dtype not in (torch.bool, torch.float32, call.q.dtype):
        yield say("irregular.mask_dtype", dtype=dtype_name(mask.dtype))


def describe(call: Call, device: Device) -> Signature:
    """For plain tensors of any shape."""
    q, k, v, mask = *call.qkv, call.mask.tensor
    plain = has_plain_options(call)
    irregular: list[Text] = list(_malformations(call)) if plain else [say("irregular.option")]
    malformed, value_dim = bool(irregular), None
    if not malformed and v.shape[3] != k.shape[3]:
        value_dim = v.shape[3]
        irregular.append(
            say("irregular.value_shape", value=str(tuple(v.shape)), key=str(tuple(k.shape)))
        )
    if plain and mask is not None and call.mask.causal:
        irregular.append(say("irregular.mask_and_causal"))
    sizes: list[int] = [1, 1, 1, 1, *q.shape]
    *outer, heads, q_len, head_dim = sizes
    *_, kv_heads, kv_len, _ = (1, 1, 1, *k.shape)
    signature = Signature(
        device,
        batch=math.prod(outer),
        heads=heads,
        kv_heads=kv_heads,
        q_len=q_len,
        kv_len=kv_len,
        head_dim=head_dim,
        dtype=dtype_name(q.dtype),
        value_dim=value_dim,
        grouped=_is_grouped(call),
        causal=call.mask.causal is True,
        scale=call.scale if plain else None,
        dropout=call.dropout_p if plain else 0.0,
        malformed=malformed,
        irregular=tuple(irregular),
    )
    if type(segments := call.mask) is Segments:
        return replace(
            signature,
            batch=segments.count,
            q_len=segments.q.longest,
            kv_len=segments.k.longest,
            varlen=True,
            shares_offsets=segments.are_shared,
            from_end=segments.from_end,
        )
    if mask is None:
        return signature
    *_, mask_heads, mask_rows, _ = (1, 1, 1, *mask.shape)
    return replace(
        signature,
        mask="bool" if mask.dtype == torch.bool else "additive",
        mask_needs_cast=not malformed and mask.dtype == torch.float32 and q.element_size() == 2,
        mask_per_query=mask_rows > 1,
        mask_per_head=mask_heads > 1,
    )


def describe_foreign(call: Call) -> Signature:
    """For subclasses, nested tensors and proxies, where even reading a shape may not be safe."""
    kinds = sorted({type(x).__name__ for x in call.tensors if type(x) is not Tensor})
    reason = say("irregular.subclass", kinds=kinds or say("irregular.nested"))
    unknown = Signature(Device("unknown"), 0, 0, 0, 0, 0, 0, "unknown", malformed=True)
    return replace(unknown, irregular=(reason,), varlen=type(call.mask) is Segments)


def autocast(tensor: Tensor) -> Tensor:
    """The cast that native SDPA makes inside the operator under autocast."""
    kind = tensor.device.type
    if kind not in ("cuda", "cpu", "xpu") or not torch.is_autocast_enabled(kind):
        return tensor
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(kind)) if eligible else tensor


def under_autocast(call: Call) -> Call:
    if not has_plain_tensors(call):
        return call
    q, k, v = map(autocast, call.qkv)
    mask = call.mask
    if mask.tensor is not None:
        bias = autocast(mask.tensor)
        mask = Bias(bias) if type(mask) is Bias else Ambiguous(bias, mask.causal)
    return call.replace(q=q, k=k, v=v, mask=mask)
