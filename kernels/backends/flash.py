"""flash-attn 2, or flash-attn 3 on the Hopper cards that it is built for."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import installed
from ..base import Kernel, Support
from ..layout import aligned

# Each is (package, module). Top-level flash_attn proves nothing: stubs and version 4 use the name.
_SECOND = (("flash_attn", "flash_attn.flash_attn_interface"),)
_THIRD = (
    ("flash_attn_3", "flash_attn_3.flash_attn_interface"),
    ("flash_attn_interface", "flash_attn_interface"),
)


@cache
def _entry(prefer_third: bool) -> tuple[str, Any]:
    error: Exception = ModuleNotFoundError("flash-attn is not installed")
    for package, module in _THIRD + _SECOND if prefer_third else _SECOND + _THIRD:
        if installed.location(package):
            try:
                return package, importlib.import_module(module).flash_attn_func
            except Exception as failure:
                error = failure
    raise error


@cache
def _function(device: torch.device) -> Any:
    return _entry(torch.cuda.get_device_capability(device) == (9, 0))[1]


class Flash(Kernel):
    name = "flash"
    packages = ("flash_attn", "flash_attn_3", "flash_attn_interface")
    # Its causal mask starts at the bottom right, so only equal lengths agree with SDPA.
    support = Support(head_dims=range(8, 257, 8), causal=True, gqa=True, custom_scale=True)

    def load(self) -> str:
        return installed.version(_entry(False)[0])

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float | None,
    ) -> Tensor:
        q, k, v = (aligned(tensor).transpose(1, 2) for tensor in (q, k, v))
        result = _function(q.device)(q, k, v, softmax_scale=scale, causal=causal)
        out: Tensor = result[0] if isinstance(result, tuple) else result
        return out.transpose(1, 2)
