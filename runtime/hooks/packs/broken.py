"""A pack's call of a library that has failed, where only that library understands the call."""

from __future__ import annotations

from typing import Any

from ....kernels.flash_shim import by_definition, flash_attn_interface
from ....kernels.unrouted import unrouted
from ....messages.message import Text, say
from ...calls.choice import NESTED, nested
from ...guards.self_test_cache import Verdict
from .dialects import Asked


class BrokenLibrary(RuntimeError):
    """Raised in place of a call that would end the process."""


def refuse_if_fatal(verdict: Verdict | None, backend: str, function: Text) -> None:
    if verdict and verdict.ended_its_process:
        raise BrokenLibrary(say("broken.refused", backend=backend, function=function))


def on_flash_shim(function: str, given: dict[str, Any]) -> Any:
    """It has flash-attn 2's options, and raises on any other."""
    return nested(NESTED, unrouted, getattr(flash_attn_interface, function), **given)


def log_sums(asked: Asked) -> Any:
    """Sage's second result. Its causal calls have as many keys as queries."""
    q, k = (x if asked.tokens_first else x.transpose(1, 2) for x in asked[:2])
    options = by_definition.Options(0.0, asked.scale, asked.causal, (-1, -1), 0.0, None)
    return by_definition.dense_log_sums(q, k, options)
