"""torch's CausalBias knows SDPA by identity, so any replacement of SDPA breaks it."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import torch.nn.functional as functional

from ....kernels.backends.sdpa import NATIVE
from ....messages.message import say
from ..base import Hook, restore

MODULE = "torch.nn.attention.bias"


class CausalBias(Hook):
    name = say("hook.causal_bias")

    def install(self) -> None:
        self.owner: Any = (sys.modules.get(MODULE) or importlib.import_module(MODULE)).CausalBias
        self.original = vars(self.owner)["__torch_function__"]
        inner = self.original.__func__

        def torch_function(cls: type, function: Any, *args: Any, **kwargs: Any) -> Any:
            if self.active and function is NATIVE:
                function = functional.scaled_dot_product_attention
            return inner(cls, function, *args, **kwargs)

        self.ours: Any = classmethod(torch_function)
        self.owner.__torch_function__ = self.ours

    def undo(self) -> None:
        restore(self.owner, "__torch_function__", self.ours, self.original)
