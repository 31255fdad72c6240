"""comfy.ops.scaled_dot_product_attention: text encoders and VAEs."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from torch.compiler import is_dynamo_compiling

from ...calls.caller import COMFYUI, Caller
from ...guards.outcomes import Passthrough
from ...routing import compiled
from ..base import Hook, rebind
from ..packs import trial
from .host_call import hosts_result

NAME = "scaled_dot_product_attention"
CALLER = Caller("ops", COMFYUI)


def _in_order(
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Any, ...]:
    return attn_mask, dropout_p, is_causal, scale, enable_gqa


class ComfyOps(Hook):
    name = "comfy.ops.scaled_dot_product_attention"
    needs = "comfy.ops"

    def install(self) -> None:
        self.module = sys.modules[self.needs]
        original = self.original = self.displaced = getattr(self.module, NAME)

        def scaled_dot_product_attention(q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                out = compiled.trace(CALLER, q, k, v, *args, **kwargs) if self.active else None
                return original(q, k, v, *args, **kwargs) if out is None else out
            try:
                options = _in_order(*args, **kwargs)
            except TypeError:  # an option that only ComfyUI knows
                options = None
            if options is None or not (self.is_routing or self.note_call()):
                return original(q, k, v, *args, **kwargs)
            own = partial(hosts_result, original, (q, k, v, *args), kwargs)
            out = self.router.attend(CALLER, own, q, k, v, *options)
            return out.value if type(out) is Passthrough else out

        self.ours = self.accepted = scaled_dot_product_attention
        setattr(self.module, NAME, self.ours)

    def recheck(self) -> None:
        found = getattr(self.module, NAME)
        if found is self.accepted or found is self.ours:
            return
        if found is not self.original and trial.judge(self, found, NAME).right:
            self.accepted = found
            return
        self.displaced = found
        setattr(self.module, NAME, self.ours)

    def undo(self) -> None:
        rebind(NAME, self.ours, self.displaced)
