"""comfy.ops.scaled_dot_product_attention: text encoders and VAEs."""

from __future__ import annotations

import sys
from typing import Any

from torch.compiler import is_dynamo_compiling

from ....kernels.call import Call
from ...calls.scope import NESTED, Origin, nested
from ...routing import compiled
from ..base import Hook, rebind
from ..packs import authors, trial

NAME = "scaled_dot_product_attention"
ORIGIN = Origin(hosted=True, host_exact=True)


class ComfyOps(Hook):
    name = "comfy.ops.scaled_dot_product_attention"
    needs = "comfy.ops"

    def install(self) -> None:
        self.module = sys.modules[self.needs]
        original = self.original = self.displaced = getattr(self.module, NAME)

        def scaled_dot_product_attention(q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                out = compiled.trace(ORIGIN, q, k, v, *args, **kwargs) if self.active else None
                return original(q, k, v, *args, **kwargs) if out is None else out
            try:
                call = Call(q, k, v, *args, **kwargs)
            except TypeError:  # an option that only ComfyUI knows
                call = None
            if call is None or not (self.is_routing or self.note_call()):
                return original(q, k, v, *args, **kwargs)
            out = self.router.run(call, ORIGIN)
            return nested(NESTED, original, q, k, v, *args, **kwargs) if out is None else out

        self.ours = self.accepted = scaled_dot_product_attention
        setattr(self.module, NAME, self.ours)

    def recheck(self) -> None:
        found = getattr(self.module, NAME)
        if found is self.accepted or found is self.ours:
            return
        if found is not self.original:
            pack = authors.culprit(found, NAME)
            behaviour = trial.try_out(self, lambda q, k, v, mask: found(q, k, v, attn_mask=mask))
            if behaviour.right:
                self.report_wrapper(pack, behaviour.reaches_router)
                self.accepted = found
                return
            self.report_takeover(pack)
        self.displaced = found
        setattr(self.module, NAME, self.ours)

    def undo(self) -> None:
        rebind(NAME, self.ours, self.displaced)
