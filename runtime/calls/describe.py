"""Describes a call: its Signature, the mode that torch runs it in, and what is wrong with it."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...kernels import torch_compat
from ...kernels.call import Call
from ...kernels.segments import Cuts, Segments, as_one_item
from ...kernels.signature import Device, Signature
from ...kernels.torch_compat import (
    has_dispatch_mode,
    has_pre_dispatch_mode,
    is_efficient_on,
    is_flash_on,
    is_jit_tracing,
    is_math_on,
    is_transformed,
)
from ...messages.message import Message, Text, say
from .caller import Caller


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_grouped(call: Call) -> bool:
    if call.gqa is not True or not call.q.ndim == call.k.ndim == call.v.ndim == 4:
        return False
    heads, kv_heads = call.q.shape[1], call.k.shape[1]
    return 0 < kv_heads < heads and heads % kv_heads == 0 and call.v.shape[1] == kv_heads


def has_plain_options(call: Call) -> bool:
    """Says whether dropout, causality and the scale have the types that torch declares."""
    return (
        type(call.dropout_p) in (float, int)
        and type(call.mask.causal) is type(call.gqa) is bool
        and type(call.scale) in (float, int, type(None))
    )


def has_plain_tensors(call: Call) -> bool:
    """Says whether all are dense tensors of no subclass."""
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
    """Returns the Signature of a call on plain tensors of any shape."""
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
    """Describes subclasses, nested tensors and proxies, whose shape may be unsafe to read."""
    kinds = sorted({type(x).__name__ for x in call.tensors if type(x) is not Tensor})
    reason = say("irregular.subclass", kinds=kinds or say("irregular.nested"))
    unknown = Signature(Device("unknown"), 0, 0, 0, 0, 0, 0, "unknown", malformed=True)
    return replace(unknown, irregular=(reason,), varlen=type(call.mask) is Segments)


def autocast(tensor: Tensor) -> Tensor:
    """Makes the cast that native SDPA makes inside the operator under autocast."""
    kind = tensor.device.type
    if kind not in ("cuda", "cpu", "xpu") or not torch.is_autocast_enabled(kind):
        return tensor
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(kind)) if eligible else tensor


def under_autocast(call: Call) -> Call:
    """Returns the call with those casts made."""
    if not has_plain_tensors(call):
        return call
    q, k, v = map(autocast, call.qkv)
    mask = call.mask
    if mask.tensor is not None:
        mask = type(mask)(autocast(mask.tensor), mask.causal)
    return call.replace(q=q, k=k, v=v, mask=mask)


SIDE_STREAM, CAPTURING = "side stream", "capturing"
NEEDS_GRADIENTS = say("irregular.gradients")
_ON_DIFFERENT_DEVICES = say("irregular.devices")
_TRACED = say("irregular.traced")
_KERNELS_CHOSEN = say("irregular.kernels_chosen")
# Any of the above; and an unusual V or dtype.
ExecutionMode = tuple[object, ...]


def execution_mode_of(call: Call, caller: Caller) -> ExecutionMode:
    """Returns what is unusual about this call. That is most often nothing, and then quick."""
    q, k, v, mask = call.q, call.k, call.v, call.mask.tensor
    found: ExecutionMode = ()
    index = q.get_device()
    if v.shape != k.shape or not q.dtype is k.dtype is v.dtype or type(call.gqa) is not bool:
        found += ((v.shape, k.dtype, v.dtype, type(call.gqa)),)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors):
        found += (NEEDS_GRADIENTS,)
    if not index == k.get_device() == v.get_device() or (
        mask is not None and mask.get_device() != index
    ):
        found += (_ON_DIFFERENT_DEVICES,)
    if is_jit_tracing() or has_dispatch_mode() or has_pre_dispatch_mode() or is_transformed():
        found += (_TRACED,)
    if caller.kind == "direct" and not (is_efficient_on() and is_math_on() and is_flash_on()):
        found += (_KERNELS_CHOSEN,)
    if index >= 0 and q.is_cuda and torch_compat.raw_stream(index):
        found += (CAPTURING if torch.cuda.is_current_stream_capturing() else SIDE_STREAM,)
    return found


def under(signature: Signature, found: ExecutionMode) -> Signature:
    """Adds an execution mode to a Signature."""
    if not found:
        return signature
    reasons = (each for each in found if isinstance(each, Message))
    return replace(
        signature,
        side_stream=SIDE_STREAM in found,
        capturing=CAPTURING in found,
        irregular=(*signature.irregular, *reasons),
    )


def check_tensors(q: Any, k: Any, v: Any, axes: tuple[str, ...]) -> None:
    """Raises, with the cause, for inputs that torch does not check for us.

    `axes` names the dimensions, "heads" and "head_dim" among them.
    """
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
    """Checks the arguments of a variable-length call, and makes its Call.

    `lengths` are the offsets of the queries and of the keys, then the longest of each.
    """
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
