"""What a selector or use() chose, and the markers that hooks put in its place."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ...kernels.call import within
from ...messages.message import Message, Text, say
from ..system import settings
from ..system.settings import ON_UNSUPPORTED, SELECTOR_TITLE

LEAST_BUDGET = 0.01  # 8-bit rounding alone gives about this


class SparseOptions(NamedTuple):
    """What a user can tell `sparse`."""

    error_budget: float = 0.08
    keep: float = 0.0  # a fixed share of the blocks; with 0, the budget decides
    dense_percent: float = 0.0  # of the denoising, at its start


USUAL_OPTIONS = SparseOptions()
LEVELS = {
    "careful": SparseOptions(error_budget=0.04, dense_percent=0.2),
    "balanced": USUAL_OPTIONS,
    "fast": SparseOptions(error_budget=0.12),
}


def number_from(least: float, name: str, value: Any) -> float:
    """Reads a number between `least` and 1, or raises ValueError with the cause."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not least <= number <= 1:
        shown = repr(value)[:60]
        raise ValueError(say("route.option_out_of_range", name=name, value=shown, least=least))
    return number


def parse_options(values: Mapping[str, Any]) -> SparseOptions:
    """Reads sparse's options, each with its default. Raises ValueError with the cause."""
    given = {name: values.get(name, usual) for name, usual in USUAL_OPTIONS._asdict().items()}
    least = {"error_budget": LEAST_BUDGET}
    return SparseOptions(*(number_from(least.get(name, 0), name, x) for name, x in given.items()))


@dataclass(frozen=True, eq=False)
class Choice:
    """What a selector or use() asked for. Comparing by identity keeps the plan's key quick."""

    backend: str
    source: Message
    strict: bool = False
    window: tuple[float, float] = (0.0, 1.0)  # the share of sampling steps that may be lossy
    exact_because: Text = ""  # why lossy kernels are ruled out, if they are
    recorded: bool = True
    sparse: SparseOptions = USUAL_OPTIONS
    is_remembered: bool = False  # for the model's file, so it yields where a selector does not

    @property
    def terms(self) -> tuple[object, ...]:
        """What it asks for, whoever asked."""
        return self.backend, self.strict, *self.window, *self.sparse


def selector_source(node_id: str, title: str | None = None) -> Message:
    """Names a selector as the one who decided."""
    return say("who.selector", node_id=node_id, title=title or SELECTOR_TITLE)


def by_number(who: Text) -> Text:
    """Names a selector by its id, for programs. People know its title, which two may share."""
    if isinstance(who, Message) and who.code == "who.selector":
        return say("who.numbered_selector", node_id=who.values["node_id"])
    return who


# In force while a hook runs someone else's function: calls from inside it are already recorded.
NESTED = Choice("comfy", say("who.outer_call"), recorded=False)
# The same where the router stands in for a library that has failed.
NESTED_EXACT = Choice("sdpa", say("who.outer_call"), recorded=False)
# The same inside another pack's wrapper of SDPA, which must not be entered again.
WRAPPED = Choice("comfy", say("who.outer_call"), recorded=False)
CHOSEN: ContextVar[Choice | None] = ContextVar("attention_router_choice", default=None)
# Runs someone else's function under one of those, so that the hooks below do not record it again.
nested = partial(within, CHOSEN)


@dataclass
class Overridden:
    """A call that the model's own function is running."""

    label: Text  # of the node that set that function
    outer_choice: Choice | None
    recorded_inside: bool = False  # it came back to the router, which recorded what really ran


OVERRIDDEN: ContextVar[Overridden | None] = ContextVar("attention_router_override", default=None)


@lru_cache(maxsize=256)
def _choice(backend: str, strict: bool, sparse: SparseOptions) -> Choice:
    return Choice(backend, say("who.use"), strict, sparse=sparse)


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
