"""Follows the sampler's steps, for the selector's start_percent and end_percent."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ....messages.message import say
from ...routing.router import Router
from ..base import Hook, rebind

NAME = "calc_cond_batch"


@dataclass
class SamplerStep:
    timestep: Any
    sigmas: Any

    @property
    def count(self) -> int:
        return max(1, len(self.sigmas) - 1)

    @cached_property
    def index(self) -> int:
        """A sampler may also evaluate the model inside a step."""
        sigma = float(self.timestep.flatten()[0]) * (1 - 1e-4)
        return min(self.count - 1, sum(later >= sigma for later in self.sigmas.tolist()[1:]))


class SamplingSteps(Hook):
    name = say("hook.sampling_steps")
    needs = "comfy.samplers"

    def __init__(self, router: Router, recheck_hooks: Callable[[], None]) -> None:
        super().__init__(router)
        self.recheck_hooks = recheck_hooks

    def install(self) -> None:
        original = self.original = getattr(sys.modules[self.needs], NAME)
        code = getattr(original, "__code__", None)
        if (
            code
            and code.co_argcount >= 5
            and code.co_varnames[3:5] != ("timestep", "model_options")
        ):
            raise TypeError(f"{NAME} has other parameters than timestep and model_options")

        def calc_cond_batch(
            model: Any,
            conds: Any,
            x_in: Any,
            timestep: Any,
            model_options: Any,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            self.recheck_hooks()  # some packs patch attention as sampling starts
            scope = self.router.scope
            sigmas = model_options.get("transformer_options", {}).get("sample_sigmas")
            before = scope.step
            scope.move_to(None if sigmas is None else SamplerStep(timestep, sigmas))
            try:
                return original(model, conds, x_in, timestep, model_options, *args, **kwargs)
            finally:
                scope.move_to(before)

        self.ours = calc_cond_batch
        rebind(NAME, original, self.ours)

    def undo(self) -> None:
        rebind(NAME, self.ours, self.original)
