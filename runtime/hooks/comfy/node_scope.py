"""One run of a node, whose selector is looked up only if the node makes an attention call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from ....messages.message import say
from ...calls.choice import Choice
from ...calls.roles import calling_role
from ...calls.scope import Scope, Step
from . import pack_steps
from .peak_vram import PeakVram
from .selection import Selection

WHOLE_RUN = (0.0, 1.0)


@lru_cache(maxsize=16)  # the router compares choices by identity
def _outside_window(choice: Choice) -> Choice:
    start, end = choice.window
    reason = say("exact.window", start=start, end=end)
    return replace(choice, exact_because=reason)


def _for_step(choice: Choice | None, step: Step | None) -> Choice | None:
    if choice is None or step is None or choice.window == WHOLE_RUN:
        return choice
    done = step.index / step.count + 1e-9
    return choice if choice.window[0] <= done < choice.window[1] else _outside_window(choice)


class _ChoiceNow:
    """Where one choice holds for the whole step, it becomes a plain attribute."""

    def __get__(self, scope: NodeScope | None, owner: type) -> Any:
        if scope is None:
            return None
        selection = scope.selection
        if selection.by_role:
            role = calling_role(scope.node_type)
            scope.latest_choice = selection.by_role.get(role, selection.main)
            return _for_step(scope.latest_choice, scope.step)
        scope.latest_choice = selection.main
        choice = vars(scope)["choice"] = _for_step(selection.main, scope.step)
        return choice


class NodeScope(Scope):
    choice: Any = _ChoiceNow()
    latest_choice: Choice | None = None  # that a call was made under
    has_cores_sparse = False  # on its model, where some calls never reach the router

    def __init__(
        self,
        place: int,
        select: Callable[[NodeScope], Selection],
        schedule: pack_steps.Lists,
        peak: PeakVram,
        **node: Any,
    ) -> None:
        """`place` is the item of a list that the node runs on."""
        super().__init__(**node)
        self.place, self._select, self._schedule = place, select, schedule
        self.peak = peak
        self.move_to(None)

    @cached_property
    def selection(self) -> Selection:
        return self._select(self)

    def move_to(self, step: Step | None) -> None:
        super().move_to(step)
        vars(self).pop("choice", None)

    def read_peak_vram(self) -> None:
        self.peak.read()

    def step_of_call(self) -> Step | None:
        return self.step or pack_steps.current(self._schedule, self.place)

    def share_denoised(self, step: Any) -> float | None:
        return None if step is None else step.denoised

    def windows_without_steps(self) -> list[Choice]:
        """Selectors whose step range came to nothing, though attention ran under them."""
        selection = vars(self).get("selection")
        if selection is None or self.has_steps:
            return []
        choices = selection.main, *selection.by_role.values()
        return [choice for choice in choices if choice and choice.window != WHOLE_RUN]
