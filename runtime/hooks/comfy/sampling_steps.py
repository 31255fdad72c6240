"""Follows the sampler's steps, for the selector's start_percent and end_percent."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ...calls import scope
from ...calls.scope import Choice
from ..base import Hook, rebind

NAME = "calc_cond_batch"


@lru_cache(maxsize=16)
def _outside_window(choice: Choice) -> Choice:
    start, end = choice.window
    reason = f"the step is outside start_percent {start:g} to end_percent {end:g}"
    return replace(
        choice, backend="sdpa" if choice.backend == "comfy" else choice.backend, exact=reason
    )


def share_done(sigma: float, sigmas: list[float]) -> float:
    """The share of steps that began before this one. A sampler may also evaluate inside a step."""
    steps = max(1, len(sigmas) - 1)
    return min(steps - 1, sum(later >= sigma * (1 - 1e-4) for later in sigmas[1:])) / steps


def _for_step(choice: Choice | None, timestep: Any, model_options: Any) -> Choice | None:
    if choice is None or choice.window == (0.0, 1.0):
        return choice
    sigmas = model_options.get("transformer_options", {}).get("sample_sigmas")
    if sigmas is None:
        return choice
    done = share_done(float(timestep.flatten()[0]), sigmas.tolist()) + 1e-9
    return choice if choice.window[0] <= done < choice.window[1] else _outside_window(choice)


class SamplingSteps(Hook):
    name = "ComfyUI's sampling steps"
    needs = "comfy.samplers"

    def __init__(self, recheck_hooks: Callable[[], None]) -> None:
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
            where = scope.locate()
            before, where.choice = where.choice, _for_step(where.selected, timestep, model_options)
            try:
                return original(model, conds, x_in, timestep, model_options, *args, **kwargs)
            finally:
                where.choice = before

        self.ours = calc_cond_batch
        rebind(NAME, original, self.ours)

    def undo(self) -> None:
        rebind(NAME, self.ours, self.original)
