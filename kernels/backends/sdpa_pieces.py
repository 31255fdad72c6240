"""Keeps torch's attention in linear memory. Its math kernel holds every score at once."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend

from .. import torch_compat
from ..call import Bias, Call, Runner
from ..layout import aligned, aligned_bias, expand_kv
from ..signature import Device
from ..slicing import in_pieces, part_of, rows_of

MOST_SCORES = 2**24  # the math kernel needs up to 16 bytes for each, so 256 MiB
FUSED_SHARE = 4  # a fused kernel gets a call in at least so many slices, to bound their copies
MOST_MASKED_SCORES = 2**26  # where its copy of the mask has a value for each
# Hears of a call that has no fused kernel: the dtype in which it found one, or None for pieces.
Listener = Callable[[torch.dtype | None], None]


def _scores_in(call: Call) -> int:
    return call.q.shape[:-1].numel() * call.k.shape[-2]


def _is_recorded(call: Call) -> bool:
    """Gradients would keep every piece's scores, and a trace would fix the number of pieces."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors):
        return True
    return torch_compat.is_transformed() or torch_compat.is_jit_tracing() or call.q.is_meta


def _is_sound(call: Call) -> bool:
    """Says whether a call is free of the mistakes that padding or a cast would hide from torch."""
    (q, k, v), mask = call.qkv, call.mask.tensor
    return (
        (call.mask.causal is False or (call.mask.causal is True and mask is None))
        and min(q.ndim, k.ndim, v.ndim) >= 2
        and q.dtype is k.dtype is v.dtype
        and q.is_floating_point()
        and (q.shape[-1], k.shape[-2]) == (k.shape[-1], v.shape[-2])
        and bool(q.numel() and k.numel() and v.numel())
        and (mask is None or mask.dtype in (torch.bool, torch.float32, q.dtype))
    )


def as_4d(call: Call) -> tuple[Call, tuple[int, ...]] | None:
    """Returns the call with nothing to broadcast, and its result's shape, if it can be cut."""
    if _is_recorded(call) or not _is_sound(call):
        return None
    (q, k, v), mask = call.qkv, call.mask
    try:
        if call.gqa and (k.shape[-3] != v.shape[-3] or q.shape[-3] % k.shape[-3]):
            return None
        outer = torch.broadcast_shapes(
            *((*x.shape[:-3], q.shape[-3]) if call.gqa else x.shape[:-2] for x in call.qkv)
        )
        if mask.tensor is not None:
            mask.tensor.expand(*outer, q.shape[-2], k.shape[-2])
    except (IndexError, RuntimeError):
        return None
    *items, heads = outer or (1,)

    def flat(tensor: Tensor, heads: int) -> Tensor:
        return tensor.expand(*items, heads, *tensor.shape[-2:]).reshape(
            -1, heads, *tensor.shape[-2:]
        )

    if mask.tensor is not None and len(items) > 1:
        bias = mask.tensor[(None,) * (len(outer) + 2 - mask.tensor.ndim)]
        is_shared = bias.shape[:-3].numel() == 1
        mask = Bias(bias.flatten(0, -4) if is_shared else flat(bias, bias.shape[-3]))
    kv_heads = k.shape[-3] if call.gqa else heads
    whole = call.replace(q=flat(q, heads), k=flat(k, kv_heads), v=flat(v, kv_heads), mask=mask)
    return whole, (*outer, q.shape[-2], v.shape[-1])


def lands_on_math(call: Call) -> bool:
    """Asks torch whether it would use its math kernel, which build, card and flags decide."""
    if (kind := call.q.device.type) not in ("cuda", "xpu", "cpu"):
        return kind == "mps"  # torch cannot be asked, and other devices bring kernels of their own
    if not torch_compat.is_math_on():
        return False
    mask = call.mask
    grouped: dict[str, Any] = {"enable_gqa": True} if call.gqa else {}
    try:
        choice = torch_compat.fused_sdp_choice(
            *call.qkv, mask.tensor, call.dropout_p, mask.causal, scale=call.scale, **grouped
        )
    except (RuntimeError, TypeError):  # an older torch has no fused kernel to choose there
        return True
    return bool(choice == SDPBackend.MATH.value)


def _fitted(call: Call, dtype: torch.dtype) -> Call:
    """Casts, pads and aligns a call for the fused kernels. Channels of zeros change no score."""

    def fit(tensor: Tensor) -> Tensor:
        missing = -tensor.shape[3] % 8
        tensor = tensor.to(dtype)
        return aligned(functional.pad(tensor, (0, missing)) if missing else tensor)

    q, k, v = map(fit, (call.q, *expand_kv(call.k, call.v, call.q.shape[1])))
    mask = call.mask
    if mask.tensor is not None:
        mask = Bias(aligned_bias(mask.tensor, q, k.shape[2]))
    scale = call.q.shape[3] ** -0.5 if call.scale is None else call.scale
    return call.replace(q=q, k=k, v=v, mask=mask, scale=scale, gqa=False)


class InLinearMemory:
    """Runs a call with many scores on a fused kernel if any form fits one, or else in pieces."""

    def __init__(self, native: Runner, device: Device, listener: Listener | None) -> None:
        self._native, self._listener = native, listener
        self._lacks = torch.bfloat16 if device.is_nvidia and device.arch < 80 else None

    def _is_fused(self, call: Call) -> bool:
        return call.q.dtype is not self._lacks and not lands_on_math(call)

    def _fused_dtype(self, call: Call) -> torch.dtype | None:
        """fp32 holds every value of fp16 and of bf16. fp16 would overflow on some of bf16's."""
        corner = rows_of(part_of(call, slice(0, 1), slice(0, 1)), slice(0, 16))
        dtypes = dict.fromkeys((call.q.dtype, torch.promote_types(call.q.dtype, torch.float32)))
        return next((each for each in dtypes if self._is_fused(_fitted(corner, each))), None)

    def _on_fused(self, dtype: torch.dtype, call: Call) -> Tensor:
        with torch_compat.without_autocast() if dtype is not call.q.dtype else nullcontext():
            return self._native(_fitted(call, dtype))[..., : call.v.shape[3]]

    def __call__(self, call: Call) -> Tensor:
        if self._is_fused(call) or (found := as_4d(call)) is None:
            return self._native(call)
        whole, shape = found
        attend, most = self._native, MOST_SCORES
        if dtype := self._fused_dtype(whole):
            attend, bias = partial(self._on_fused, dtype), whole.mask.tensor
            one_head = _scores_in(whole) // whole.k.shape[:2].numel()
            most = max(_scores_in(whole) // FUSED_SHARE, one_head)
            if bias is not None and bias.shape[-2:].numel() > whole.k.shape[2]:
                most = min(most, MOST_MASKED_SCORES)
        out = in_pieces(attend, most, "heads first", whole).view(shape)
        if self._listener:
            self._listener(dtype)
        return out
