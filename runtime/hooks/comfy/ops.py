"""comfy.ops.scaled_dot_product_attention: text encoders and VAEs."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from ...calls.scope import NESTED, Origin
from ...routing.router import dispatch, nested
from ..base import Hook, rebind
from ..packs import trial as other_packs

NAME = "scaled_dot_product_attention"
ORIGIN = Origin(hosted=True, host_exact=True)


def _known(
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    **unknown: object,
) -> tuple[Tensor | None, float, bool, float | None, bool] | None:
    return None if unknown else (attn_mask, dropout_p, is_causal, scale, enable_gqa)


class ComfyOps(Hook):
    name = "comfy.ops.scaled_dot_product_attention"
    needs = "comfy.ops"

    def install(self) -> None:
        self.module = sys.modules[self.needs]
        original = self.original = self.displaced = getattr(self.module, NAME)

        def scaled_dot_product_attention(
            q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any
        ) -> Any:
            options = _known(*args, **kwargs)
            if options is None or not self.active:
                return original(q, k, v, *args, **kwargs)
            out = dispatch(q, k, v, *options, ORIGIN)
            return nested(NESTED, original, q, k, v, *args, **kwargs) if out is None else out

        self.ours = self.accepted = scaled_dot_product_attention
        setattr(self.module, NAME, self.ours)

    def recheck(self) -> None:
        found = getattr(self.module, NAME)
        if found is self.accepted or found is self.ours:
            return
        if found is not self.original:
            pack = other_packs.culprit(found, NAME)
            if other_packs.try_out(
                self, lambda q, k, v, mask: found(q, k, v, attn_mask=mask)
            ).right:
                self.report_wrapper(pack, reaches_router=False)
                self.accepted = found
                return
            self.report_takeover(pack)
        self.displaced = found
        setattr(self.module, NAME, self.ours)

    def undo(self) -> None:
        rebind(NAME, self.ours, self.displaced)
