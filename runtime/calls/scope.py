"""Who is calling, and what they chose."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, Protocol

from torch import Tensor

from ..system import settings
from ..system.names import ON_UNSUPPORTED

# Choice, Origin and Scope are compared by identity, which keeps the router's cache key quick.


@dataclass(frozen=True, eq=False)
class Choice:
    """A selector node's or use()'s choice."""

    backend: str
    source: str
    strict: bool = False
    window: tuple[float, float] = (0.0, 1.0)  # the share of sampling steps that may be lossy
    exact_because: str = ""  # why lossy kernels are ruled out, if they are
    recorded: bool = True


@dataclass(frozen=True, eq=False)
class Origin:
    """The hook that a call came through, and what its caller asked for."""

    hosted: bool = False  # ComfyUI has a function of its own for the call
    host_runs: Literal["sdpa", "xformers", "other"] = "sdpa"  # what that function uses
    host_exact: bool = False  # ComfyUI deliberately sends the call to exact attention
    text_encoder: bool = False
    any_layout: bool = False  # the hook reshapes the result, so its strides do not matter
    compiled: bool = False  # the call comes from a graph, which cannot call the host's function
    model_exact: str = ""  # how the model asked for exact attention, if it did
    model_choice: str = ""  # why only the host's function may run the call, if so
    wrapper: str = ""  # the pack whose wrapper was on SDPA before the router


class Step(Protocol):
    """A step of a sampler. Reading it may wait for the GPU."""

    @property
    def index(self) -> int: ...
    @property
    def count(self) -> int: ...


@dataclass(eq=False)
class Scope:
    """One run of one node, or the whole process outside ComfyUI."""

    node_id: str | None = None
    node_type: str | None = None
    selected: Choice | None = None
    choice: Choice | None = None  # `selected`, as it applies at this step
    step: Step | None = None
    lengths: dict[object, Any] = field(default_factory=dict)  # seen so far, by family of call
    guards: dict[object, Any] = field(default_factory=dict)  # of the kernels that ran in it


DIRECT = Origin()
# In force while a hook runs someone else's function: calls from inside it are already recorded.
NESTED = Choice("comfy", "the outer call", recorded=False)
# The same inside another pack's wrapper of SDPA, which must not be entered again.
WRAPPED = Choice("comfy", "the outer call", recorded=False)
CHOSEN: ContextVar[Choice | None] = ContextVar("attention_router_choice", default=None)
INSIDE_NODE: ContextVar[Scope | None] = ContextVar("attention_router_node", default=None)


def nested(marker: Choice, function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Run someone else's attention function. Hooks below it do not record the call again."""
    token = CHOSEN.set(marker)
    try:
        return function(*args, **kwargs)
    finally:
        CHOSEN.reset(token)


@cache
def _choice(backend: str, strict: bool) -> Choice:
    return Choice(backend, "use()", strict)


@contextmanager
def use(backend: str, on_unsupported: str = "fallback") -> Iterator[None]:
    """Send the attention calls that this thread makes inside the block to `backend`."""
    if on_unsupported not in ON_UNSUPPORTED:
        raise ValueError(f"on_unsupported is {on_unsupported!r}, but must be fallback or error")
    token = CHOSEN.set(_choice(settings.parse("backend", backend), on_unsupported == "error"))
    try:
        yield
    finally:
        CHOSEN.reset(token)
