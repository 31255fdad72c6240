"""SageAttention 3: FP4, for Blackwell cards."""

from __future__ import annotations

import importlib
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import installed
from ..base import Kernel, Support
from ..slicing import in_head_slices


@cache
def _function() -> Any:
    return importlib.import_module("sageattn3").sageattn3_blackwell


def _call(causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    own_k = k.clone(memory_format=torch.contiguous_format)  # it centres K in place
    out: Tensor = _function()(q.contiguous(), own_k, v.contiguous(), is_causal=causal)
    return out


class Sage3(Kernel):
    name = "sage3"
    packages = ("sageattn3",)
    support = Support(head_dims=(64, 128), archs=(120, 121), causal=True)
    bits = 4
    tolerance = 0.30
    safer = "sage"
    key_block = 128

    def load(self) -> str:
        _function()
        return installed.version("sageattn3")

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float | None,
    ) -> Tensor:
        return in_head_slices(partial(_call, causal), q, k, v)
