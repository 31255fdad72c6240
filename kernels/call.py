"""One attention call, as it travels from a hook to a kernel."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, NamedTuple

from torch import Tensor

from .layout import Layout


class Mask:
    """Which keys each query sees, as SDPA's attn_mask and is_causal say.

    Causal means that query i sees keys 0 to i. torch alone judges a mask that has both.
    """

    __slots__ = ("causal", "tensor")

    def __init__(self, tensor: Tensor | None = None, causal: Any = False) -> None:
        self.tensor, self.causal = tensor, causal

    def key(self) -> tuple[Any, ...]:
        """Returns all of the mask that a route may depend on, which is nothing for no mask."""
        bias = () if self.tensor is None else (self.tensor.shape, self.tensor.dtype)
        return bias if self.causal is False else (bias, repr(self.causal))


class Bias(Mask):
    """A tensor alone, which is added to the scores. A bool one hides the keys where it is false."""

    __slots__ = ()
    tensor: Tensor


NO_MASK, CAUSAL = Mask(), Mask(causal=True)


class Sparsity(NamedTuple):
    """How much of a call a sparse kernel computes, and how."""

    keep: float  # the share of the unmarked blocks; under a budget, the most that saves time
    values: str  # the variant of the pack's 8-bit kernel that computes them
    budget: Any = None  # a sparse.budget.Budget, by which the kernel chooses the share


class Span(NamedTuple):
    """Tokens of a joint sequence that are not the picture being made."""

    kind: Literal["text", "audio", "reference"]
    start: int
    stop: int


class Context(NamedTuple):
    """Where in a workflow a call is made. Each part is None where it is not known."""

    node: str | None = None
    layer: Any = None  # the same object for the same layer of a model, at every step
    step: Any = None  # has `index` and `count`
    sparsity: Sparsity | None = None  # this layer's, at this step
    # Each in order, with no overlap, and within the call's own lengths.
    query_spans: tuple[Span, ...] = ()
    key_spans: tuple[Span, ...] = ()
    layout: Layout | None = None  # that the result will be copied into, unless it has it already


_UNKNOWN = Context()


class Call:
    """One attention call, made from SDPA's arguments on (batch, heads, tokens, head_dim)."""

    __slots__ = ("context", "dropout_p", "gqa", "k", "mask", "own", "q", "scale", "v")
    mask: Mask

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> None:
        self.q = query
        self.k = key
        self.v = value
        if is_causal is False:
            self.mask = NO_MASK if attn_mask is None else Bias(attn_mask)
        else:
            self.mask = Mask(attn_mask, is_causal)
        self.dropout_p = dropout_p
        self.scale = scale
        self.gqa = enable_gqa
        self.context = _UNKNOWN
        self.own: OwnFunction | None = None

    @property
    def qkv(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.q, self.k, self.v

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Q, K, V and the mask's tensor, if it has one."""
        return self.qkv if self.mask.tensor is None else (*self.qkv, self.mask.tensor)

    def replace(self, **changes: Any) -> Call:
        """Copies the call with these fields changed."""
        changed = Call.__new__(Call)
        for name in self.__slots__:
            setattr(changed, name, changes.pop(name) if name in changes else getattr(self, name))
        if changes:
            raise TypeError(f"a Call has no {', '.join(changes)}")
        return changed

    def with_copied_inputs(self) -> Call:
        """Clones Q, K and V, for a kernel that may write to them."""
        return self.replace(q=self.q.clone(), k=self.k.clone(), v=self.v.clone())


Runner = Callable[[Call], Tensor]
# Runs a call on the caller's "fallback", the "model"'s function, or a library's exact "substitute".
OwnFunction = Callable[[Call, str], Any]


UNROUTED = ContextVar("attention_router_unrouted", default=False)


def within(variable: Any, value: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function while a context variable has this value."""
    token = variable.set(value)
    try:
        return function(*args, **kwargs)
    finally:
        variable.reset(token)


# Calls a library's function past the hooks, which would otherwise route it again.
unrouted = partial(within, UNROUTED, True)
