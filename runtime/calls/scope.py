"""The run of a node in which a call is made."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from ...kernels.bounded import Bounded
from ...messages.message import Message, Text, say
from .choice import Choice

MOST_PER_NODE = 4096


class SamplingStep(Protocol):
    """A step of a sampler. Reading it may wait for the GPU."""

    @property
    def index(self) -> int: ...
    @property
    def count(self) -> int: ...


def node_label(node_id: str, node_type: str | None, title: str | None) -> Message:
    """Names a node by its title, as the canvas does. The bug report gives its type instead."""
    return say("who.node", node_id=node_id, node_type=node_type, title=title or node_type)


def _per_node() -> Bounded[object, Any]:
    return Bounded(MOST_PER_NODE)


@dataclass(eq=False)
class Scope:
    """One run of one node, or the whole process outside ComfyUI."""

    node_id: str | None = None
    node_type: str | None = None
    title: str | None = None
    pack: str | None = None  # that the node comes from; None for ComfyUI's own
    choice: Choice | None = None  # the selector's, as it applies at this step
    step: SamplingStep | None = None
    lengths: Bounded[object, Any] = field(default_factory=_per_node)  # by family of call
    ran: Bounded[object, Any] = field(default_factory=_per_node)  # the kernels that ran in it
    sparse_layers: Bounded[Any, Any] = field(default_factory=_per_node)  # the state of each
    checks: int = 0  # so far. It chooses their rows, which a second run of the node repeats
    planning: float = 0.0  # seconds, with self-tests and autotuning
    has_steps: bool = False
    lacked_steps: bool = False  # so `sparse` could not tell which calls open the run
    # The most bytes kept from each function that would have freed its inputs early.
    held_inputs: dict[Text, int] = field(default_factory=dict)
    # Attention that no guard covered, by name: the sum of its results, where that is known.
    unchecked: dict[Text, Tensor | None] = field(default_factory=dict)

    @cached_property
    def label(self) -> Text:
        if not self.node_id:
            return say("who.program")
        return node_label(self.node_id, self.node_type, self.title)

    def next_turn(self) -> int:
        """Counts a check, and returns the number that chooses its rows."""
        self.checks += 1
        return self.checks

    def move_to(self, step: SamplingStep | None) -> None:
        """Notes the sampler's step, or None between steps."""
        self.step = step
        self.has_steps |= step is not None

    def read_peak_vram(self) -> None:
        """Reads torch's peak counter, before a pack can reset it. Only a node keeps the figure."""

    def step_of_call(self) -> SamplingStep | None:
        """Returns the present step. It may look at the stack, so only `sparse` asks."""
        return self.step

    def share_denoised(self, step: SamplingStep | None) -> float | None:
        """Returns how much of the denoising is done as that step begins, if known."""
        return None if step is None else step.index / step.count

    def note_unchecked(self, name: Text, out: Tensor) -> None:
        """Adds up an unguarded result, to be read if the node's own is not finite."""
        if not (out.is_cuda and torch.cuda.is_current_stream_capturing()):
            total, before = out.detach().sum(dtype=torch.float32), self.unchecked.get(name)
            self.unchecked[name] = total if before is None else total + before.to(total.device)


INSIDE_NODE: ContextVar[Scope | None] = ContextVar("attention_router_node", default=None)
