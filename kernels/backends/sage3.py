"""SageAttention 3: FP4, for Blackwell cards."""

from __future__ import annotations

import importlib
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ...messages.message import say
from .. import installed
from ..call import Call, Runner
from ..contract import AsCalled, Kernel, Support
from ..layout import aligned
from ..signature import Signature
from ..slicing import in_head_slices
from ..unrouted import unrouted
from .sage import SLICING, SLICING_AS_CALLED


@cache
def _function() -> Any:
    return importlib.import_module("sageattn3").sageattn3_blackwell


def _attend(call: Call, **tuning: Any) -> Tensor:
    q, v = aligned(call.q.contiguous()), aligned(call.v.contiguous())
    own_k = call.k.clone(memory_format=torch.contiguous_format)  # it centres K in place
    out: Tensor = unrouted(_function(), q, own_k, v, is_causal=call.mask.causal, **tuning)
    return out


class Sage3(Kernel):
    name = "sage3"
    about = say("about.sage3")
    packages = ("sageattn3",)
    support = Support(head_dims=(64, 128), archs=(120, 121), causal=True)
    quality = "quantised"
    bits = 4
    tolerance = 0.30
    key_block = 128

    def load(self) -> str:
        _function()
        return installed.version("sageattn3")

    def prepare(self, signature: Signature) -> Runner:
        return partial(in_head_slices, _attend, SLICING)

    def prepare_as_called(self, signature: Signature, called: AsCalled) -> Runner:
        return partial(in_head_slices, partial(_attend, **dict(called.tuning)), SLICING_AS_CALLED)
