"""Between the arguments of ComfyUI's attention functions and SDPA's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ....kernels.backends.kitchen import SLICING
from ....kernels.call import Call
from ....kernels.slicing import in_head_slices
from ...calls.choice import NESTED, nested
from ...guards.outcomes import Passthrough

HostAttention = Callable[..., Tensor]
HOST_RUNS = {
    "attention_pytorch": "sdpa",
    "attention_xformers": "xformers",
    "attention_comfy_kitchen_int8": "kitchen",
    "attention_basic": "exact",
    "attention_split": "exact",
    "attention_sub_quad": "exact",
    "attention_flash": "exact",
}


def as_sdpa(
    q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None, skip_reshape: bool, gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    if not skip_reshape:
        batch, width = q.shape[0], q.shape[-1] // heads
        kv_heads = k.shape[-1] // width if gqa else heads
        q = q.reshape(batch, -1, heads, width).transpose(1, 2)
        k = k.reshape(batch, -1, kv_heads, width).transpose(1, 2)
        v = v.reshape(batch, -1, kv_heads, width).transpose(1, 2)
    if mask is not None and mask.ndim in (2, 3):  # ComfyUI's 3-D masks are per batch item
        mask = mask[None, None] if mask.ndim == 2 else mask[:, None]
    return q, k, v, mask


def hosts_result(function: HostAttention, args: Any, kwargs: Any, *_: object) -> Passthrough:
    """With its first three arguments bound, this is a call's `own`."""
    return Passthrough(nested(NESTED, function, *args, **kwargs))


def on_call(function: HostAttention, kwargs: Any, call: Call) -> Tensor:
    """One of ComfyUI's functions, with a Call's tensors and in its layout."""
    inputs = *call.qkv, call.q.shape[1], call.mask.tensor
    options = {**kwargs, "skip_reshape": True, "skip_output_reshape": True}
    out: Tensor = nested(NESTED, function, *inputs, **options)
    return out


def kitchens_result(
    function: HostAttention, kwargs: Any, keeps_heads: bool, call: Call, *_: object
) -> Passthrough:
    """It would free Q, K and V early, which a fallback needs. Slices keep its peak as low."""
    out = in_head_slices(partial(on_call, function, kwargs), SLICING, call)
    return Passthrough(out if keeps_heads else heads_merged(out))


def heads_merged(out: Tensor) -> Tensor:
    batch, heads, tokens, width = out.shape
    return (out if tokens == 1 else out.transpose(1, 2)).reshape(batch, -1, heads * width)
