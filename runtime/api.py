"""The public functions, and the one router that they share in a process."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..kernels.call import Call
from ..messages.message import in_words
from .calls.caller import DIRECT, VARLEN
from .calls.choice import by_number
from .calls.choice import use as use
from .calls.describe import varlen_call
from .calls.errors import UnsupportedAttention as UnsupportedAttention
from .lifecycle import Hooks
from .reporting.live_report import Reporter
from .reporting.report import Report
from .routing import compiled
from .routing.router import Router
from .system import paths

if TYPE_CHECKING:
    from .trials.finder import Finder


class Runtime:
    """A router with its hooks and its report."""

    def __init__(self, router: Router) -> None:
        self.router, self.hooks = router, Hooks(router)
        self.reporter = Reporter(self.hooks)

    @cached_property
    def finder(self) -> Finder:
        """The search for the fastest setting."""
        from .trials.finder import Finder  # it needs Pillow, which only ComfyUI is sure to have

        return Finder(self.hooks)


_runtime = Runtime(Router())


def current() -> Runtime:
    """Returns this process's runtime."""
    return _runtime


def start_over(router: Router) -> Runtime:
    """Replaces the router, as a restart would. Its hooks are installed if the old one's were."""
    global _runtime
    was_installed = _runtime.hooks.installed
    _runtime.hooks.uninstall()
    _runtime = Runtime(router)
    if was_installed:
        _runtime.hooks.install()
    return _runtime


def _in_the_present_home() -> Runtime:
    """A program may change ATTENTION_ROUTER_HOME as it runs."""
    old = _runtime.router
    if paths.home(old.findings) == old.home.folder:
        return _runtime
    return start_over(Router(hardware=old.hardware, kernels=old.kernels.values()))


def install() -> None:
    """Route this process's attention calls. Calling it again re-checks the hooks."""
    _in_the_present_home().hooks.install()


def uninstall() -> None:
    """Put back what install() changed, except where other code has changed it since."""
    _runtime.hooks.uninstall()


def report() -> dict[str, Any]:
    """The environment, findings, each backend's state and the calls that ran. It prints as text."""
    return Report(in_words(_in_the_present_home().reporter.report(wait_for_gpu=True)))


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's scaled_dot_product_attention, on the backend that is right for the call."""
    given = query, key, value, attn_mask, dropout_p, is_causal
    if is_dynamo_compiling():
        return compiled.trace(DIRECT, *given, scale=scale, enable_gqa=enable_gqa)  # type: ignore[return-value]
    return _runtime.router.attend(DIRECT, None, *given, scale, enable_gqa)


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Attention within each segment of (tokens, heads, head_dim) tensors, as one call.

    Segment i has queries cu_seqlens_q[i] up to cu_seqlens_q[i + 1], and keys likewise. So offsets
    [0, 3, 10] with max_seqlen 7 give two segments. is_causal starts at each one's top left.
    """
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    if is_dynamo_compiling() and compiled.can_take(q, k, v):
        return compiled.trace_library("", (q, k, v, None, lengths, is_causal, scale, True, ()))
    if is_dynamo_compiling():
        return torch.compiler.disable(_varlen)(q, k, v, lengths, is_causal, scale)
    return _varlen(q, k, v, lengths, is_causal, scale)


def _varlen(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return _runtime.router.run_varlen(varlen_call((q, k, v), *rest), VARLEN)


class Explanation(NamedTuple):
    """A call's route, in English."""

    backend: str
    reasons: tuple[str, ...]
    requested: str
    decided_by: str


def explain(*args: Any, **kwargs: Any) -> Explanation:
    """Takes attention()'s arguments, and gives its route. Nothing is tested, timed or recorded."""
    route = _runtime.router.explain(Call(*args, **kwargs))
    reasons, who = tuple(map(str, route.reasons)), str(by_number(route.decided_by))
    return Explanation(route.backend, reasons, route.requested, who)
