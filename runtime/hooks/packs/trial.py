"""Judges a function that another pack put where a hook belongs, and names that pack."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....kernels.backends.sdpa import NATIVE
from ...calls.scope import NESTED
from ...routing.router import nested
from ...system.findings import Finding
from ...system.host import is_cancellation
from ...system.paths import PACK
from ..base import Hook, namespaces

MOST_SOURCE_BYTES = 2**20


class Behaviour(NamedTuple):
    right: bool
    reaches_router: bool


def try_out(hook: Hook, call: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]) -> Behaviour:
    """One tiny masked fp32 call on the CPU, which a raw SageAttention gets wrong or rejects."""
    q, k, v = torch.linspace(-3, 3, 96, device="cpu", dtype=torch.float32).sin().view(3, 1, 1, 4, 8)
    mask = q.new_zeros(1, 1, 4, 4)
    mask[..., 0] = float("-inf")
    hook.on_trial, hook.reached = True, False
    try:
        out = nested(NESTED, call, q.clone(), k.clone(), v.clone(), mask)
        right = torch.allclose(
            out.reshape(q.shape).float(), NATIVE(q, k, v, mask).float(), atol=0.02
        )
    except Exception as error:
        if is_cancellation(error):
            raise
        right = False
    finally:
        hook.on_trial = False
    return Behaviour(right, hook.reached)


def _pack_holding(file: object) -> str | None:
    parts = Path(file).parts if isinstance(file, str) else ()
    if "custom_nodes" not in parts[:-1] or Path(str(file)).is_relative_to(PACK):
        return None
    return parts[len(parts) - parts[::-1].index("custom_nodes")]


@lru_cache(maxsize=4096)
def _holds(file: str, name: str, pattern: str) -> bool:
    try:
        with open(file, "rb") as source:
            text = source.read(MOST_SOURCE_BYTES)
    except OSError:
        return False
    return name.encode() in text and bool(re.search(rf"^[^#\n]*(?:{pattern})".encode(), text, re.M))


def suspects(name: str, pattern: str) -> str:
    """The loaded packs whose source has the pattern. Nothing else records who changed a global."""
    files = [str(file) for space in namespaces() if _pack_holding(file := space.get("__file__"))]
    packs = {str(_pack_holding(file)) for file in files if _holds(file, name, pattern)}
    return " or ".join(sorted(packs)) or "Other code"


def planted_stubs() -> Iterator[Finding]:
    """Packs put empty modules in sys.modules to get past another library's import."""
    for package in ("sageattention", "flash_attn", "xformers"):
        module = sys.modules.get(package)
        if module is not None and not isinstance(
            getattr(module, "__dict__", {}).get("__file__"), str
        ):
            pack = suspects(package, rf"sys\.modules\[.{package}.\]\s*=")
            summary = f"{pack} planted a stub {package} in this process. It is never routed to."
            yield Finding(f"stub-planted:{package}", "info", summary)


def culprit(function: Any, name: str) -> str:
    inner = getattr(function, "func", function)
    for candidate in (inner, inspect.unwrap(inner)):
        if pack := _pack_holding(
            getattr(getattr(candidate, "__code__", None), "co_filename", None)
        ):
            return pack
    pack = suspects(name, rf"\.{name}\s*=[^=]|setattr\([^)\n]*\b{name}\b")
    label = getattr(inner, "__name__", type(inner).__name__)
    return f"{pack} ({getattr(inner, '__module__', '')}.{label})"
