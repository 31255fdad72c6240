"""Exact attention in Triton."""

import torch
from torch import Tensor

from ..call import Call
from ..layout import empty_output
from ..segments import Segments
from .exact import bind_exact
from .halves import bind_halved, halving_pays
from .launch import Launch, rehearsal, remember, start_triton
from .operands import prepare
from .tiles import chip_of
from .varlen import bind_varlen, readable_offsets
from .wide import bind_wide

__all__ = ["attend", "rehearsal", "repair", "start_triton"]
WIDEST_ONE_PASS_HEAD = 256
MOST_BOUND = 256

_bound: dict[tuple[object, ...], Launch] = {}


def _run(call: Call, out: Tensor, fault_flags: Tensor | None) -> None:
    q, k, v, mask, causal, scale = *call.qkv, call.mask.tensor, call.mask.causal, call.scale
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
        call.mask.key() if mask is None else (mask.shape, mask.stride(), mask.dtype),
        (causal, scale, fault_flags is None),
    )
    bias = q if mask is None else mask
    launch, offsets = _bound.get(key), None
    if type(call.mask) is Segments:
        offsets = readable_offsets(call.mask, q.device)
        offsets += (offsets[0] if fault_flags is None else fault_flags,)
    if launch and not (q.data_ptr() | k.data_ptr() | v.data_ptr() | bias.data_ptr()) % 16:
        return launch(q, k, v, out, *offsets or (bias, fault_flags))
    operands, chip = prepare(q, k, v, out, mask), chip_of(q.device)
    factor = float(q.shape[3] ** -0.5 if scale is None else scale)
    if type(call.mask) is Segments:
        launch = bind_varlen(operands, call.mask, factor, chip, repairing=fault_flags is not None)
    elif q.shape[3] > WIDEST_ONE_PASS_HEAD:
        launch = bind_wide(operands, causal, factor, chip)
    elif fault_flags is None and halving_pays(q, k):
        launch = bind_halved(operands, causal, factor, chip)
    else:
        launch = bind_exact(operands, causal, factor, chip, repairing=fault_flags is not None)
    # A launch bound for copies of the inputs holds the copies' strides.
    if all(
        a.data_ptr() == b.data_ptr()
        for a, b in zip(operands.tensors, (q, k, v, out, bias), strict=True)
    ):
        remember(_bound, key, launch, MOST_BOUND)
    return launch(*operands.tensors[:4], *offsets or (operands.tensors[4], fault_flags))


def attend(call: Call) -> Tensor:
    out = empty_output(call.q)
    _run(call, out, None)
    return out


def repair(out: Tensor, call: Call, fault_flags: Tensor) -> Tensor:
    """Recomputes each tile of `out` that is not finite, without waiting for the GPU."""
    if out.stride(3) != 1 or out.data_ptr() % 16:
        out = empty_output(call.q).copy_(out)
    _run(call, out, fault_flags)
    return out
