"""Turns a call's tensors into the pointers, strides and numbers that the kernels take."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..call import Call, Mask
from ..layout import empty_output, unbroadcast
from ..segments import Segments
from .constants import ALIGNMENT, FROM_END, FROM_START, NOT_CAUSAL

NO_MASK, KEY_MASK, DENSE_MASK = 0, 1, 2
# Offsets inside a tile are 32-bit; the offset of the tile itself is 64-bit.
LARGEST_TOKEN_STRIDE = 2**22


class Operands(NamedTuple):
    """A call's tensors and strides, as the kernels take them."""

    tensors: tuple[Tensor, Tensor, Tensor, Tensor, Tensor]  # q, k, v, out, mask
    strides: list[int]  # batch, head and token stride of each
    mask_kind: int


def _strides(tensor: Tensor) -> list[int]:
    return [
        x if size > 1 else 0 for size, x in zip(tensor.shape[:3], tensor.stride(), strict=False)
    ]


def readable(tensor: Tensor) -> Tensor:
    """Returns the tensor, or a copy if its rows are not aligned. Few real inputs need one."""
    (*rows, width), (by_batch, by_head, by_token) = tensor.shape, _strides(tensor)
    is_aligned = not ((by_batch | by_head | by_token) % ALIGNMENT or tensor.data_ptr() % 16)
    if is_aligned and tensor.stride(3) == 1 and by_token < LARGEST_TOKEN_STRIDE:
        return tensor
    return tensor.new_empty(*rows, width + -width % ALIGNMENT)[..., :width].copy_(tensor)


def prepare(q: Tensor, k: Tensor, v: Tensor, out: Tensor, mask: Tensor | None) -> Operands:
    """Makes the operands, and copies only the inputs that a kernel could not read."""
    tensors = readable(q), readable(k), readable(v), out
    strides = [stride for tensor in tensors for stride in _strides(tensor)]
    if mask is None:
        return Operands((*tensors, tensors[0]), [*strides, 0, 0, 0], NO_MASK)
    mask = unbroadcast(mask)
    mask = readable(mask.expand(*mask.shape[:3], k.shape[2]))
    kind = DENSE_MASK if mask.shape[2] > 1 else KEY_MASK
    return Operands((*tensors, mask), strides + _strides(mask), kind)


def widened(tensor: Tensor) -> Tensor:
    """Pads each head with zeros, up to a width that the kernels take."""
    return torch.nn.functional.pad(tensor, (0, -tensor.shape[3] % ALIGNMENT))


def with_widened_heads(call: Call) -> Call:
    """Returns a call with the same result, but for further channels of zeros."""
    scale = call.q.shape[3] ** -0.5 if call.scale is None else call.scale
    return call.replace(q=widened(call.q), k=widened(call.k), v=widened(call.v), scale=scale)


def of_any_width(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Lets an attention function take heads whose width is not aligned."""

    @wraps(attend)
    def run(call: Call, *args: Any, **kwargs: Any) -> Tensor:
        if not (width := call.q.shape[3]) % ALIGNMENT:
            return attend(call, *args, **kwargs)
        out = attend(with_widened_heads(call), *args, **kwargs)
        return empty_output(call.q).copy_(out[..., :width])

    return run


def causal_code(mask: Mask) -> int:
    """Says where the mask's diagonal lies, if it has one."""
    if type(mask) is Segments and mask.from_end:
        return FROM_END
    return FROM_START if mask.causal else NOT_CAUSAL


def readable_offsets(segments: Segments, device: torch.device) -> tuple[Tensor, ...]:
    """Returns the segments' offsets at the aligned addresses that the kernels are compiled for."""
    both = segments.on(device)
    return tuple(offsets.clone() if offsets.data_ptr() % 16 else offsets for offsets in both)
