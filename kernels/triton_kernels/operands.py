"""Turns a call's tensors into the pointers, strides and constants that the kernels take."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..layout import unbroadcast
from ..segments import Segments

NO_MASK, KEY_MASK, DENSE_MASK = 0, 1, 2
# Offsets inside a tile are 32-bit; the offset of the tile itself is 64-bit.
LARGEST_TOKEN_STRIDE = 2**22


class Operands(NamedTuple):
    """A call's tensors and strides, as the kernels take them."""

    tensors: tuple[Tensor, Tensor, Tensor, Tensor, Tensor]  # q, k, v, out, mask
    strides: list[int]  # batch, head and token stride of each, divided by its unit
    unit: int  # dividing here and multiplying in the kernel tells the compiler the alignment
    mask_unit: int
    mask_kind: int


def _readable(tensor: Tensor) -> Tensor:
    *_, by_token, by_channel = tensor.stride()
    if by_channel == 1 and by_token < LARGEST_TOKEN_STRIDE and not tensor.data_ptr() % 16:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _in_units(strides: list[int]) -> tuple[list[int], int]:
    if any(stride % 8 for stride in strides):
        return strides, 1
    return [stride // 8 for stride in strides], 8


def prepare(q: Tensor, k: Tensor, v: Tensor, out: Tensor, mask: Tensor | None) -> Operands:
    """Makes the operands, and copies only the tensors that a kernel could not read."""
    q, k, v = _readable(q), _readable(k), _readable(v)
    strides, unit = _in_units(
        [*q.stride()[:3], *k.stride()[:3], *v.stride()[:3], *out.stride()[:3]]
    )
    if mask is None:
        return Operands((q, k, v, out, q), [*strides, 0, 0, 0], unit, 1, NO_MASK)
    mask = unbroadcast(mask)
    if mask.shape[3] != k.shape[2]:
        mask = mask.expand(*mask.shape[:3], k.shape[2])
    mask = _readable(mask)
    by_axis = zip(mask.shape[:3], mask.stride(), strict=False)
    mask_strides, mask_unit = _in_units([stride if size > 1 else 0 for size, stride in by_axis])
    kind = DENSE_MASK if mask.shape[2] > 1 else KEY_MASK
    return Operands((q, k, v, out, mask), strides + mask_strides, unit, mask_unit, kind)


def readable_offsets(segments: Segments, device: torch.device) -> tuple[Tensor, ...]:
    """Returns the segments' offsets at the aligned addresses that the kernels are compiled for."""
    both = segments.on(device)
    return tuple(offsets.clone() if offsets.data_ptr() % 16 else offsets for offsets in both)
