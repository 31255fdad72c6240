"""The hooks route other libraries' functions too, so the adapters need a way past them."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

UNROUTED = ContextVar("attention_router_unrouted", default=False)


def unrouted(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = UNROUTED.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        UNROUTED.reset(token)
