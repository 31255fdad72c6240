"""Who is calling, and what they chose."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from ...kernels.bounded import Bounded
from ...kernels.contract import AsCalled
from ..system import settings
from ..system.names import ON_UNSUPPORTED
from .sparse_options import USUAL_OPTIONS, SparseOptions, parse_options

MOST_PER_NODE = 4096
# What someone else's function uses. "exact" is any other exact way, and "other" is not known.
Runs = Literal["sdpa", "xformers", "exact", "kitchen", "other"]
MAY_BE_LOSSY = ("kitchen", "other")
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
    sparse: SparseOptions = USUAL_OPTIONS


@dataclass(frozen=True)
class Library:
    """A pack's own call of SageAttention or flash-attn."""

    backend: str
    called: AsCalled
    pack: str = ""
    passes: str = ""  # why only the library's own function can run it, if so
    is_provided: bool = False  # the library is the router's stand-in for flash-attn


@dataclass(frozen=True, eq=False)
class Origin:
    """The hook that a call came through, and what its caller asked for."""

    hosted: bool = False  # ComfyUI has a function of its own for the call
    host_runs: Runs = "sdpa"  # what that function uses
    host_exact: bool = False  # ComfyUI deliberately sends the call to exact attention
    text_encoder: bool = False
    any_layout: bool = False  # the hook reshapes the result, so its strides do not matter
    routed_only: bool = False  # the host's function cannot be called, as from a compiled graph
    model_exact: str = ""  # how the model asked for exact attention, if it did
    model_choice: str = ""  # why only the host's function may run the call, if so
    wrapper: str = ""  # the pack whose wrapper was on SDPA before the router
    override: str = ""  # the node whose function the model runs in place of ComfyUI's
    has_preference: bool = False  # the checkpoint names a function of its own
    model_runs: Runs = "other"  # what the override uses, or else the preference
    library: Library | None = None
    mended: tuple[str, ...] = ()  # what torch had refused the call for
    no_lossy: str = ""  # why the caller must get exact attention, if it must
    dense_because: str = ""  # why `sparse` is ruled out, if it is

    @lru_cache(maxsize=1024)  # noqa: B019
    def but(self, **changes: Any) -> Origin:
        """The same object each time, so that it finds its plans."""
        return replace(self, **changes)

    def without_models_function(self) -> Origin:
        return self.but(override="", has_preference=False, model_runs="other")

    @property
    def owner_of_function(self) -> str:
        """Names the function that the caller would have run without the router."""
        if self.library:
            return self.library.called.function
        if self.wrapper:
            return f"the wrapper of SDPA from {self.wrapper}"
        return "ComfyUI's own attention"


class Step(Protocol):
    """A step of a sampler. Reading it may wait for the GPU."""

    @property
    def index(self) -> int: ...
    @property
    def count(self) -> int: ...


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
    step: Step | None = None
    lengths: Bounded[object, Any] = field(default_factory=_per_node)  # by family of call
    ran: Bounded[object, Any] = field(default_factory=_per_node)  # the kernels that ran in it
    shares: Bounded[object, Any] = field(default_factory=_per_node)  # of each sparse layer
    checks: int = 0  # so far. It chooses their rows, which a second run of the node repeats
    has_steps: bool = False
    # Attention that no guard covered, by name: the sum of its results, where that is known.
    unchecked: dict[str, Tensor | None] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.title or self.node_type} #{self.node_id}" if self.node_id else "the program"

    def next_turn(self) -> int:
        self.checks += 1
        return self.checks

    def move_to(self, step: Step | None) -> None:
        self.step = step
        self.has_steps |= step is not None

    def note_unchecked(self, name: str, out: Tensor) -> None:
        """Nothing waits: the sum is read only if the node's own result turns out not finite."""
        if not (out.is_cuda and torch.cuda.is_current_stream_capturing()):
            total, before = out.detach().sum(dtype=torch.float32), self.unchecked.get(name)
            self.unchecked[name] = total if before is None else total + before.to(total.device)


DIRECT = Origin()
VARLEN = Origin(any_layout=True)
# In force while a hook runs someone else's function: calls from inside it are already recorded.
NESTED = Choice("comfy", "the outer call", recorded=False)
# The same inside another pack's wrapper of SDPA, which must not be entered again.
WRAPPED = Choice("comfy", "the outer call", recorded=False)
CHOSEN: ContextVar[Choice | None] = ContextVar("attention_router_choice", default=None)
INSIDE_NODE: ContextVar[Scope | None] = ContextVar("attention_router_node", default=None)


@dataclass
class Overridden:
    """A call that the model's own function is running."""

    label: str  # of the node that set that function
    outer_choice: Choice | None
    recorded_inside: bool = False  # it came back to the router, which recorded what really ran


OVERRIDDEN: ContextVar[Overridden | None] = ContextVar("attention_router_override", default=None)


def nested(marker: Choice, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run someone else's attention function. Hooks below it do not record the call again."""
    token = CHOSEN.set(marker)
    try:
        return function(*args, **kwargs)
    finally:
        CHOSEN.reset(token)


@lru_cache(maxsize=256)
def _choice(backend: str, strict: bool, sparse: SparseOptions) -> Choice:
    return Choice(backend, "use()", strict, sparse=sparse)


@contextmanager
def use(
    backend: str,
    on_unsupported: str = "fallback",
    *,
    error_budget: float | None = None,
    keep: float | None = None,
) -> Iterator[None]:
    """Send the attention calls that this thread makes inside the block to `backend`.

    "sparse" takes an `error_budget`, 0.08 by default, or else a fixed share of blocks to `keep`.
    """
    if on_unsupported not in ON_UNSUPPORTED:
        raise ValueError(f"on_unsupported is {on_unsupported!r}, but must be fallback or error")
    backend, sparse = settings.parse("backend", backend), USUAL_OPTIONS
    if error_budget is not None or keep is not None:
        if backend != "sparse":
            raise ValueError(f"error_budget and keep are for sparse, and the backend is {backend}")
        if error_budget is not None and keep:
            raise ValueError("give error_budget or keep, not both: a fixed share has no budget")
        given = {"error_budget": error_budget, "keep": keep}
        sparse = parse_options({name: x for name, x in given.items() if x is not None})
    token = CHOSEN.set(_choice(backend, on_unsupported == "error", sparse))
    try:
        yield
    finally:
        CHOSEN.reset(token)
