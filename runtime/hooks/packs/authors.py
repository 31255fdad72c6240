"""Names the pack behind a function, a changed flag or a planted module."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...system.findings import Finding
from ...system.paths import PACK
from ..base import namespaces

MOST_SOURCE_BYTES = 2**20


def _pack_holding(file: object) -> str | None:
    parts = Path(file).parts if isinstance(file, str) else ()
    if "custom_nodes" not in parts[:-1] or Path(str(file)).is_relative_to(PACK):
        return None
    return parts[len(parts) - parts[::-1].index("custom_nodes")]


@lru_cache(maxsize=4096)
def source_holds(file: str, name: str, pattern: str) -> bool:
    try:
        with open(file, "rb") as source:
            text = source.read(MOST_SOURCE_BYTES)
    except OSError:
        return False
    return name.encode() in text and bool(re.search(rf"^[^#\n]*(?:{pattern})".encode(), text, re.M))


def suspects(name: str, pattern: str) -> str:
    """The loaded packs whose source has the pattern. Nothing else records who changed a global."""
    files = [str(file) for space in namespaces() if _pack_holding(file := space.get("__file__"))]
    packs = {str(_pack_holding(file)) for file in files if source_holds(file, name, pattern)}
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
