"""xformers' memory-efficient attention."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

from torch import Tensor

from ...messages.message import say
from .. import installed
from ..call import Call, Runner, unrouted
from ..contract import HALF, Kernel, Support
from ..layout import aligned, aligned_bias, expand_kv
from ..signature import Signature


@cache
def _ops() -> Any:
    ops = importlib.import_module("xformers.ops")
    if not hasattr(ops, "memory_efficient_attention"):
        raise ImportError(say("refusal.xformers_incomplete"))
    return ops


def _attend(call: Call) -> Tensor:
    q, (k, v) = call.q, expand_kv(call.k, call.v, call.q.shape[1])
    bias = _ops().LowerTriangularMask() if call.mask.causal else None
    if call.mask.tensor is not None:
        bias = aligned_bias(call.mask.tensor, q, k.shape[2]).expand(*q.shape[:3], k.shape[2])
    q, k, v = (aligned(tensor).transpose(1, 2) for tensor in (q, k, v))
    attend = _ops().memory_efficient_attention
    out: Tensor = unrouted(attend, q, k, v, attn_bias=bias, scale=call.scale)
    return out.transpose(1, 2)


class Xformers(Kernel):
    """xformers' exact attention, on whichever kernel it chooses."""

    name = "xformers"
    about = say("about.xformers")
    packages = ("xformers",)
    support = Support(
        dtypes=(*HALF, "float32"),
        head_dims=range(8, 513, 8),
        min_arch=60,
        masks=True,
        causal=True,
        causal_unequal=True,
        gqa=True,
        custom_scale=True,
    )
    run_on = "H100"

    def load(self) -> str:
        _ops()
        return installed.version("xformers")

    def prepare(self, signature: Signature) -> Runner:
        return _attend
