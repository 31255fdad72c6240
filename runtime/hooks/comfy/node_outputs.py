"""Looks at what goes into and comes out of each node: switches, overrides and NaN."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ....messages.message import say
from ...routing.router import Router
from ..base import Hook
from . import non_finite, pack_steps
from .graph import Graph
from .node_context import NodeContext
from .overrides import OVERRIDE

NAME = "get_output_data"
PARAMETERS = ("prompt_id", "unique_id", "obj", "input_data_all")
Lists = Mapping[str, Sequence[Any]]


def _overrides(lists: Any) -> Iterator[Any]:
    for values in lists:
        for value in values:
            if "Patcher" in type(value).__name__:
                options = getattr(value, "model_options", {}).get("transformer_options", {})
                yield from filter(None, [options.get(OVERRIDE)])


class NodeOutputs(Hook):
    name = say("hook.node_results")
    needs = "comfy_execution.utils"

    def __init__(self, router: Router, nodes: NodeContext) -> None:
        super().__init__(router)
        self._nodes = nodes

    def _before(self, prompt_id: str, node_id: str, inputs: Lists) -> tuple[Graph, int]:
        graph = self._nodes.follow_prompt(prompt_id)
        self.router.ledger.current.enter(node_id)
        graph.note_inputs(node_id, inputs)
        self._nodes.schedules[node_id] = pack_steps.schedule_in(inputs)
        self._nodes.unchecked.clear()
        return graph, self.router.safety.non_finite_inputs

    def _after(self, before: tuple[Graph, int], node_id: str, inputs: Lists, result: Any) -> None:
        (graph, non_finite_before), (outputs, _, has_expanded, is_pending) = before, result[:4]
        if has_expanded:
            graph.note_expansion(node_id, outputs)
        if has_expanded or is_pending or not outputs:
            return
        graph.note_outputs(node_id, inputs, outputs)
        inherited = list(_overrides(inputs.values()))
        for override in _overrides(outputs):
            if override not in inherited:
                with suppress(TypeError):  # it cannot be referred to weakly
                    self.router.host.override_nodes[override] = graph.label(node_id)
        was_given_nan = self.router.safety.non_finite_inputs > non_finite_before
        attention = non_finite.Attention(was_given_nan, self._nodes.unchecked)
        non_finite.report(self.router.ledger, graph, node_id, inputs, outputs, attention)

    def install(self) -> None:
        self._module = sys.modules.get("execution")
        if self._module is None or not self._nodes.active:
            self.detail = say("hook.no_server")
            return
        original = self._original = getattr(self._module, NAME)
        if tuple(inspect.signature(original).parameters)[:4] not in (
            PARAMETERS,
            ("args", "kwargs"),
        ):
            raise TypeError(f"{NAME} has other parameters than {', '.join(PARAMETERS)}")
        safely, is_in_force = self._nodes.reporting_faults, self.until_undone()

        @functools.wraps(original)
        async def get_output_data(*args: Any, **kwargs: Any) -> Any:
            if not is_in_force() or len(args) < len(PARAMETERS):
                return await original(*args, **kwargs)
            prompt_id, node_id, _, inputs = args[:4]
            before = safely(self._before, prompt_id, node_id, inputs)
            result = await original(*args, **kwargs)
            if before and self.active:
                safely(self._after, before, node_id, inputs, result)
            return result

        self._ours = get_output_data
        setattr(self._module, NAME, get_output_data)

    def undo(self) -> None:
        if self._module is not None and getattr(self._module, NAME) is vars(self).get("_ours"):
            setattr(self._module, NAME, self._original)
