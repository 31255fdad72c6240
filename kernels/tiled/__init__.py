"""Exact attention in Triton."""

from torch import Tensor

from ..layout import empty_output
from .flash import flash_attention
from .operands import prepare
from .tuning import chip_of
from .wide import wide_attention

WIDEST_FLASH_HEAD = 256


def _scale(q: Tensor, scale: float | None) -> float:
    return float(q.shape[3] ** -0.5 if scale is None else scale)


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    out = empty_output(q)
    run = flash_attention if q.shape[3] <= WIDEST_FLASH_HEAD else wide_attention
    run(prepare(q, k, v, out, mask), causal, _scale(q, scale), chip_of(q.device))
    return out


def repair(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    fault_flags: Tensor,
) -> Tensor:
    """Recomputes each tile of `out` that is not finite, without waiting for the GPU."""
    if out.stride(3) != 1 or out.data_ptr() % 16:
        out = empty_output(q).copy_(out)
    operands = prepare(q, k, v, out, mask)
    flash_attention(operands, causal, _scale(q, scale), chip_of(q.device), fault_flags)
    return out
