"""torch.nn.functional.scaled_dot_product_attention: SeedVR2, transformers, diffusers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ....kernels.backends.sdpa import NATIVE, plain
from ...calls.scope import DIRECT, WRAPPED, Origin
from ...routing.router import dispatch, nested
from ..base import Hook
from ..packs import trial as other_packs

NAME = "scaled_dot_product_attention"


class TorchSdpa(Hook):
    name = "torch's scaled_dot_product_attention"

    def __init__(self) -> None:
        self.ours: list[Callable[..., Tensor]] = []
        self.displaced: Any = NATIVE
        self.accepted: Any = None

    def _stand_in(self, origin: Origin, wrapper: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def scaled_dot_product_attention(
            query: Tensor,
            key: Tensor,
            value: Tensor,
            attn_mask: Tensor | None = None,
            dropout_p: float = 0.0,
            is_causal: bool = False,
            *,
            scale: float | None = None,
            enable_gqa: bool = False,
        ) -> Tensor:
            if self.on_trial and not is_dynamo_compiling():
                self.reached = True
            if not self.active:
                return plain(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
            out = dispatch(
                query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, origin
            )
            if out is not None:
                return out
            options: dict[str, Any] = {
                "attn_mask": attn_mask,
                "dropout_p": dropout_p,
                "is_causal": is_causal,
            }
            # Older wrappers know neither of these.
            if scale is not None:
                options["scale"] = scale
            if enable_gqa:
                options["enable_gqa"] = enable_gqa
            return nested(WRAPPED, wrapper, query, key, value, **options)

        scaled_dot_product_attention.__doc__ = NATIVE.__doc__
        # TorchScript then emits the native operator, as it does without the hook.
        torch.jit._builtins._register_builtin(scaled_dot_product_attention, f"aten::{NAME}")
        self.ours.append(scaled_dot_product_attention)  # that table holds only its id
        return scaled_dot_product_attention

    def install(self) -> None:
        self.accepted = None
        self.recheck()

    def recheck(self) -> None:
        found = getattr(functional, NAME)
        if found is self.accepted:
            return
        self.accepted, origin = found, DIRECT
        if any(found is function for function in self.ours):
            return
        if found is not NATIVE:
            pack = other_packs.culprit(found, NAME)
            behaviour = other_packs.try_out(
                self, lambda q, k, v, mask: found(q, k, v, attn_mask=mask)
            )
            if not behaviour.right:
                self.report_takeover(pack)
            else:
                self.report_wrapper(pack, behaviour.reaches_router)
                if behaviour.reaches_router:
                    return
                origin = Origin(wrapper=pack)
        self.displaced, self.accepted = found, self._stand_in(origin, found)
        setattr(functional, NAME, self.accepted)

    def undo(self) -> None:
        if any(getattr(functional, NAME) is function for function in self.ours):
            setattr(functional, NAME, self.displaced)
