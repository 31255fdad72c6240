"""Follows the sampler's steps, for the selector's start_percent, end_percent and dense_percent."""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ....messages.message import say
from ...routing.router import Router
from ..base import Hook, rebind
from . import core_sparse
from .node_scope import NodeScope

NAME = "calc_cond_batch"
LEVELS = 1000  # of noise, as in ComfyUI's own tables


@dataclass
class SamplerStep:
    timestep: Any
    sigmas: Any
    model: Any

    @property
    def count(self) -> int:
        return max(1, len(self.sigmas) - 1)

    @cached_property
    def index(self) -> int:
        """A sampler may also evaluate the model inside a step."""
        sigma = float(self.timestep.flatten()[0]) * (1 - 1e-4)
        return min(self.count - 1, sum(later >= sigma for later in self.sigmas.tolist()[1:]))

    def _share_at(self, sigma: float) -> float:
        """The inverse of the model's percent_to_sigma."""
        to_sigma = self.model.model_sampling.percent_to_sigma
        return bisect_left(range(LEVELS), -sigma, key=lambda n: -to_sigma(n / LEVELS)) / LEVELS

    @cached_property
    def denoised(self) -> float:
        """The share of the whole denoising that is done. A sampler's first and last noise place it
        in a chain, however the workflow split the steps, and whichever part is cached."""
        try:
            start, end = (self._share_at(float(self.sigmas[at])) for at in (0, -1))
        except (AttributeError, TypeError):  # a pack's model, with no such table
            start, end = 0.0, 1.0
        whole = round(self.count / (end - start)) if end > start else 0
        return (round(start * whole) + self.index) / whole if whole else start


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
        is_in_force = self.until_undone()

        def calc_cond_batch(
            model: Any,
            conds: Any,
            x_in: Any,
            timestep: Any,
            model_options: Any,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            if not is_in_force():
                return original(model, conds, x_in, timestep, model_options, *args, **kwargs)
            self.recheck_hooks()  # some packs patch attention as sampling starts
            scope = self.router.scope
            options = model_options.get("transformer_options", {})
            sigmas, before = options.get("sample_sigmas"), scope.step
            if isinstance(scope, NodeScope) and core_sparse.runs_past_the_router(options):
                scope.has_cores_sparse = True
            scope.move_to(None if sigmas is None else SamplerStep(timestep, sigmas, model))
            try:
                return original(model, conds, x_in, timestep, model_options, *args, **kwargs)
            finally:
                scope.move_to(before)

        self.ours = calc_cond_batch
        rebind(NAME, original, self.ours)

    def undo(self) -> None:
        rebind(NAME, self.ours, self.original)
