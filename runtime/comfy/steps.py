"""Finds which step a sampler is on, for the selector's start, end and dense_percent."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..calls.call_site import running_forwards
from .graph import at
from .host import percent_to_sigma

SCHEDULE_INPUTS = ("steps", "start_step", "denoise_strength", "sigmas", "scheduler")
ALL_IN_ONE = "sampler_inputs"  # of WanVideoSamplerFromSettings
Lists = Mapping[str, Sequence[Any]]


LEVELS = 1000  # of noise, as in ComfyUI's own tables


@dataclass
class SamplerStep:
    """A step of one of ComfyUI's samplers."""

    timestep: Any
    sigmas: Any
    model: Any

    @property
    def count(self) -> int:
        """How many steps the sampler takes."""
        return max(1, len(self.sigmas) - 1)

    @cached_property
    def index(self) -> int:
        """The step's number. A sampler may also evaluate the model inside a step."""
        sigma = float(self.timestep.flatten()[0]) * (1 - 1e-4)
        return min(self.count - 1, sum(later >= sigma for later in self.sigmas.tolist()[1:]))

    def _share_at(self, sigma: float) -> float:
        """Inverts the model's table from a share of the denoising to its noise."""
        to_sigma = percent_to_sigma(self.model)
        return bisect_left(range(LEVELS), -sigma, key=lambda n: -to_sigma(n / LEVELS)) / LEVELS

    @cached_property
    def denoised(self) -> float:
        """The share of the whole denoising that is done.

        A sampler's first and last noise place it in a chain, however the workflow split the steps,
        and whichever part is cached.
        """
        try:
            start, end = (self._share_at(float(self.sigmas[at])) for at in (0, -1))
        except Exception:  # a pack's model, with no such table
            start, end = 0.0, 1.0
        whole = round(self.count / (end - start)) if end > start else 0
        return (round(start * whole) + self.index) / whole if whole else start


@dataclass(frozen=True)
class PackStep:
    """A step of a pack's own sampler, such as WanVideoSampler, which ComfyUI never hears of."""

    index: int
    count: int
    denoised: float


def schedule_in(inputs: Lists) -> Lists:
    """Returns those of a node's inputs that say which steps it takes."""
    if bundles := [each for each in inputs.get(ALL_IN_ONE, ()) if isinstance(each, dict)]:
        return {name: [each.get(name) for each in bundles] for name in SCHEDULE_INPUTS}
    return {name: inputs[name] for name in SCHEDULE_INPUTS if inputs.get(name)}


def _step(index: int, given: Mapping[str, Any]) -> PackStep:
    if isinstance(scheduler := given.get("scheduler"), dict):  # from WanVideoScheduler
        every, own = scheduler["sample_scheduler"].all_timesteps, scheduler["timesteps"]
        first = int((every > own[0]).sum())
        return PackStep(index, len(own), (first + index) / len(every))
    whole = given["steps"] if given.get("sigmas") is None else len(given["sigmas"]) - 1
    first, strength = given.get("start_step") or 0, given.get("denoise_strength") or 1.0
    if type(first) is not int:  # a level of noise, whose step only the pack knows
        raise TypeError(first)
    return PackStep(index, whole - first, 1 - strength + strength * (first + index) / whole)


def pack_step(schedule: Lists, place: int) -> PackStep | None:
    """Places the model's `current_step` argument in the schedule, for this item of a list."""
    indices = (each.inputs.get("current_step") for each in running_forwards())
    if not schedule or (index := next((x for x in indices if type(x) is int), None)) is None:
        return None
    try:
        return _step(index, {name: at(values, place) for name, values in schedule.items()})
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError):
        return None  # it is another pack's code
