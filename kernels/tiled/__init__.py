"""Exact attention in Triton."""

import torch
from torch import Tensor

from ..layout import empty_output
from .exact import plan_flash
from .launch import Launch
from .operands import prepare
from .tiles import chip_of
from .wide import plan_wide

WIDEST_FLASH_HEAD = 256
MOST_PLANS = 256

_plans: dict[tuple[object, ...], Launch] = {}


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    fault_flags: Tensor | None,
) -> None:
    if mask is not None and mask.dtype == torch.bool:
        mask = mask.view(torch.uint8)
    key = (
        (
            q.shape,
            q.stride(),
            k.shape,
            k.stride(),
            v.stride(),
            out.stride(),
            q.dtype,
            q.get_device(),
        ),
        mask is not None and (mask.shape, mask.stride(), mask.dtype),
        (causal, scale, fault_flags is None),
    )
    bias = q if mask is None else mask
    plan = _plans.get(key)
    if plan and not (q.data_ptr() | k.data_ptr() | v.data_ptr() | bias.data_ptr()) % 16:
        return plan(q, k, v, out, bias, fault_flags)
    operands, chip = prepare(q, k, v, out, mask), chip_of(q.device)
    factor = float(q.shape[3] ** -0.5 if scale is None else scale)
    if q.shape[3] > WIDEST_FLASH_HEAD:
        plan = plan_wide(operands, causal, factor, chip)
    else:
        plan = plan_flash(operands, causal, factor, chip, repairing=fault_flags is not None)
    # A plan made for copies of the inputs holds the copies' strides.
    if all(
        a.data_ptr() == b.data_ptr()
        for a, b in zip(operands.tensors, (q, k, v, out, bias), strict=True)
    ):
        if len(_plans) >= MOST_PLANS:
            _plans.clear()
        _plans[key] = plan
    return plan(*operands.tensors, fault_flags)


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    out = empty_output(q)
    _run(q, k, v, out, mask, causal, scale, None)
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
    _run(q, k, v, out, mask, causal, scale, fault_flags)
    return out
