"""What it costs to keep Q, K and V from a function that would have freed them early."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ....messages.message import Text, say
from ...routing.router import Router
from ...system.findings import Finding, size_text


def may_free_inputs(function: Any) -> bool:
    """For any other, ComfyUI's own wrapper holds them until it returns."""
    return getattr(function, "container_function", None) is not None


def note(router: Router, holder: Text, *inputs: Tensor) -> None:
    scope, storages = router.scope, (tensor.untyped_storage() for tensor in inputs)
    held = sum({each.data_ptr(): each.nbytes() for each in storages}.values())
    if held > scope.held_inputs.get(holder, 0):
        scope.held_inputs[holder] = held
        summary = say("memory.held", node=scope.label, function=holder, size=size_text(held))
        name = f"held-inputs:{scope.node_id}"
        router.ledger.note(Finding(name, "info", summary, say("memory.held.fix")))
