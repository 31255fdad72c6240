"""Turns a call's tensors into a Signature."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ...kernels.signature import Device, Signature

_C: Any = torch._C


class Arguments(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    dropout_p: float = 0.0
    causal: bool = False
    scale: float | None = None
    gqa: bool = False


@cache
def describe_device(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device(device.type)
    properties = torch.cuda.get_device_properties(device)
    arch = properties.major * 10 + properties.minor
    built = getattr(torch.backends.cuda, "is_flash_attention_available", lambda: False)()
    if torch.version.hip:
        return Device("rocm", device.index, properties.name, has_flash=built)
    return Device("nvidia", device.index, properties.name, arch, built and arch >= 80)


def nvidia_gpus() -> list[Device]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    devices = [describe_device(torch.device("cuda", index)) for index in range(count)]
    return [device for device in devices if device.is_nvidia]


def main_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_grouped(call: Arguments) -> bool:
    if call.gqa is not True or not call.q.ndim == call.k.ndim == call.v.ndim == 4:
        return False
    heads, kv_heads = call.q.shape[1], call.k.shape[1]
    return 0 < kv_heads < heads and heads % kv_heads == 0 and call.v.shape[1] == kv_heads


def has_plain_options(call: Arguments) -> bool:
    return (
        type(call.dropout_p) in (float, int)
        and type(call.causal) is type(call.gqa) is bool
        and type(call.scale) in (float, int, type(None))
    )


def _irregularities(call: Arguments) -> Iterator[str]:
    q, k, v, mask = call[:4]
    if not q.ndim == k.ndim == v.ndim == 4:
        yield f"inputs have {q.ndim}, {k.ndim} and {v.ndim} dimensions, not 4"
        return
    if not (q.numel() and k.numel() and v.numel()):
        yield "an input is empty"
    if k.shape != v.shape:
        yield f"value shape {tuple(v.shape)} differs from key shape {tuple(k.shape)}"
    for axis, name in ((0, "batch"), (1, "heads"), (3, "head_dim")):
        if q.shape[axis] != k.shape[axis] and not (axis == 1 and _is_grouped(call)):
            yield f"{name} differs between query ({q.shape[axis]}) and key ({k.shape[axis]})"
    if not q.dtype == k.dtype == v.dtype:
        yield "dtypes differ: " + ", ".join(dtype_name(tensor.dtype) for tensor in (q, k, v))
    if mask is not None:
        yield from _mask_irregularities(mask, call)


def _mask_irregularities(mask: Tensor, call: Arguments) -> Iterator[str]:
    scores = (*call.q.shape[:3], call.k.shape[2])
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if not 2 <= mask.ndim <= 4 or any(size not in (1, full) for size, full in pairs):
        yield f"mask shape {tuple(mask.shape)} does not fit scores of shape {scores}"
    if mask.dtype not in (torch.bool, torch.float32, call.q.dtype):
        yield f"mask dtype {dtype_name(mask.dtype)} differs from the query's"
    if call.causal:
        yield "a mask is combined with is_causal"


def describe(call: Arguments) -> Signature:
    """For plain tensors of any shape."""
    q, k, _, mask = call[:4]
    plain = has_plain_options(call)
    irregular = tuple(_irregularities(call)) if plain else ("an option is not a plain number",)
    sizes: list[int] = [1, 1, 1, 1, *q.shape]
    *outer, heads, q_len, head_dim = sizes
    *_, kv_heads, kv_len, _ = (1, 1, 1, *k.shape)
    signature = Signature(
        describe_device(q.device),
        batch=torch.Size(outer).numel(),
        heads=heads,
        kv_heads=kv_heads,
        q_len=q_len,
        kv_len=kv_len,
        head_dim=head_dim,
        dtype=dtype_name(q.dtype),
        grouped=_is_grouped(call),
        causal=call.causal is True,
        scale=call.scale if plain else None,
        dropout=call.dropout_p if plain else 0.0,
        irregular=irregular,
    )
    if mask is None:
        return signature
    *_, mask_heads, mask_rows, _ = (1, 1, 1, *mask.shape)
    return replace(
        signature,
        mask="bool" if mask.dtype == torch.bool else "additive",
        mask_needs_cast=not irregular and mask.dtype == torch.float32 and q.element_size() == 2,
        mask_per_query=mask_rows > 1,
        mask_per_head=mask_heads > 1,
    )


def describe_foreign(*inputs: object) -> Signature:
    """For subclasses, nested tensors and proxies, where even reading a shape may not be safe."""
    kinds = sorted({type(x).__name__ for x in inputs if x is not None and type(x) is not Tensor})
    reason = f"an input is a {', '.join(kinds) or 'nested tensor'}, not a plain tensor"
    return Signature(Device("unknown"), 0, 0, 0, 0, 0, 0, "unknown", irregular=(reason,))


SIDE_STREAM, CAPTURING = "side stream", "capturing"


def circumstances(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: object, direct: bool
) -> tuple[str, ...]:
    """What can differ between calls of one shape. Usually empty, and then quick."""
    found: tuple[str, ...] = ()
    index = q.get_device()
    if _C.is_grad_enabled() and (
        q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or (mask is not None and mask.requires_grad)
    ):
        found += ("an input requires gradients",)
    if type(causal) is not bool:  # 1 and True share a cache key, and torch takes only True
        found += ("is_causal is not a bool",)
    if not index == k.get_device() == v.get_device() or (
        mask is not None and mask.get_device() != index
    ):
        found += ("the inputs are on different devices",)
    if _C._is_tracing() or _C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        found += ("the call is being traced or transformed",)
    if direct and not (
        _C._get_flash_sdp_enabled()
        and _C._get_mem_efficient_sdp_enabled()
        and _C._get_math_sdp_enabled()
    ):
        found += ("the caller chose torch's kernels with sdpa_kernel",)
    if index >= 0 and _C._cuda_getCurrentRawStream(index):
        found += (CAPTURING if torch.cuda.is_current_stream_capturing() else SIDE_STREAM,)
    return found


def under(signature: Signature, found: tuple[str, ...]) -> Signature:
    if not found:
        return signature
    obstacles = tuple(text for text in found if text not in (SIDE_STREAM, CAPTURING))
    return replace(
        signature,
        side_stream=SIDE_STREAM in found,
        capturing=CAPTURING in found,
        irregular=signature.irregular + obstacles,
    )


def autocast_inputs(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The casts that native SDPA makes inside the operator under autocast."""
    kind = q.device.type
    if kind not in ("cuda", "cpu") or not torch.is_autocast_enabled(kind):
        return q, k, v, mask
    dtype = torch.get_autocast_dtype(kind)

    def cast(tensor: Tensor) -> Tensor:
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible else tensor

    return cast(q), cast(k), cast(v), None if mask is None else cast(mask)
