"""The steps of a pack's own sampler, such as WanVideoSampler, which ComfyUI never hears of.

The node's inputs give the schedule, and the model's `current_step` argument the place in it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..calls.call_site import running_forwards
from .graph import at

SCHEDULE_INPUTS = ("steps", "start_step", "denoise_strength", "sigmas", "scheduler")
ALL_IN_ONE = "sampler_inputs"  # of WanVideoSamplerFromSettings
Lists = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class PackStep:
    index: int
    count: int
    denoised: float


def schedule_in(inputs: Lists) -> Lists:
    """Of a node's inputs, only those that say which steps it takes."""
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


def current(schedule: Lists, place: int) -> PackStep | None:
    """`place` is the item of a list that the node runs on."""
    indices = (each.inputs.get("current_step") for each in running_forwards())
    if not schedule or (index := next((x for x in indices if type(x) is int), None)) is None:
        return None
    try:
        return _step(index, {name: at(values, place) for name, values in schedule.items()})
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError):
        return None  # it is another pack's code
