"""flash-attn 2, or flash-attn 3 on the Hopper cards that it is built for."""

from __future__ import annotations

import importlib
from functools import cache, partial
from typing import Any

from torch import Tensor

from .. import installed
from ..call import Call, Runner
from ..contract import Kernel, Support
from ..layout import aligned
from ..signature import Signature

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


def _attend(flash_attn_func: Any, call: Call) -> Tensor:
    q, k, v = (aligned(tensor).transpose(1, 2) for tensor in call.qkv)
    result = flash_attn_func(q, k, v, softmax_scale=call.scale, causal=call.mask.causal)
    out: Tensor = result[0] if isinstance(result, tuple) else result
    return out.transpose(1, 2)


class Flash(Kernel):
    name = "flash"
    packages = ("flash_attn", "flash_attn_3", "flash_attn_interface")
    # Its causal mask starts at the bottom right, so only equal lengths agree with SDPA.
    support = Support(head_dims=range(8, 257, 8), causal=True, gqa=True, custom_scale=True)

    def load(self) -> str:
        return installed.version(_entry(False)[0])

    def prepare(self, signature: Signature) -> Runner:
        return partial(_attend, _entry(prefer_third=signature.device.arch == 90)[1])
