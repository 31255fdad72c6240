"""flash-attn 2, or flash-attn 3 on the Hopper cards that it is built for."""

from __future__ import annotations

import importlib
from functools import cache, partial
from typing import Any, cast

from torch import Tensor

from ...messages.message import say
from .. import installed
from ..call import Call, Runner, unrouted
from ..contract import AsCalled, Kernel, Support
from ..layout import aligned
from ..segments import Segments, as_one_item, packed
from ..signature import Signature

# Each is (package, module). Top-level flash_attn proves nothing: stubs and version 4 use the name.
_SECOND = (("flash_attn", "flash_attn.flash_attn_interface"),)
_THIRD = (
    ("flash_attn_3", "flash_attn_3.flash_attn_interface"),
    ("flash_attn_interface", "flash_attn_interface"),
)


@cache
def _entry(prefer_third: bool) -> tuple[str, Any]:
    error: Exception = ModuleNotFoundError(say("refusal.flash_absent"))
    for package, module in _THIRD + _SECOND if prefer_third else _SECOND + _THIRD:
        if installed.location(package):
            try:
                return package, importlib.import_module(module)
            except Exception as failure:
                error = failure
    raise error


def _output(function: Any, call: Call, *arguments: Any) -> Tensor:
    result = unrouted(function, *arguments, softmax_scale=call.scale, causal=call.mask.causal)
    return result[0] if isinstance(result, tuple) else result


def _attend(library: Any, call: Call) -> Tensor:
    inputs = (aligned(tensor).transpose(1, 2) for tensor in call.qkv)
    return _output(library.flash_attn_func, call, *inputs).transpose(1, 2)


def _attend_varlen(library: Any, call: Call) -> Tensor:
    segments = cast(Segments, call.mask)
    inputs = (packed(aligned(tensor)) for tensor in call.qkv)
    lengths = *segments.on(call.q.device), segments.q.longest, segments.k.longest
    out = _output(library.flash_attn_varlen_func, call, *inputs, *lengths)
    return as_one_item(segments.with_idle_rows_cleared(out))


class Flash(Kernel):
    """flash-attn's exact attention."""

    name = "flash"
    about = say("about.flash")
    packages = ("flash_attn", "flash_attn_3", "flash_attn_interface")
    # Its causal mask ends at the bottom right, so only equal lengths agree with SDPA.
    support = Support(
        head_dims=range(8, 257, 8),
        causal=True,
        causal_from_end=True,
        varlen_up_to=256,
        gqa=True,
        custom_scale=True,
    )

    def load(self) -> str:
        return installed.version(_entry(False)[0])

    def _runner(self, signature: Signature, prefer_third: bool) -> Runner:
        return partial(_attend_varlen if signature.varlen else _attend, _entry(prefer_third)[1])

    def prepare(self, signature: Signature) -> Runner:
        return self._runner(signature, prefer_third=signature.device.arch == 90)

    def prepare_as_called(self, signature: Signature, called: AsCalled) -> Runner:
        return self._runner(signature, prefer_third=not called.module.startswith("flash_attn."))
