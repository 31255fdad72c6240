"""Names the pack behind a function, a changed flag or a planted module."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any

from ....messages.message import Message, say
from ...calls.scope import INSIDE_NODE
from ...system.findings import Finding
from ...system.paths import PACK
from ..base import namespaces

MOST_SOURCE_BYTES = 2**20


@lru_cache(maxsize=8192)
def _pack_of(file: str) -> str | None:
    parts = Path(file).parts
    if "custom_nodes" not in parts[:-1] or Path(file).is_relative_to(PACK):
        return None
    return parts[len(parts) - parts[::-1].index("custom_nodes")]


def pack_holding(file: object) -> str | None:
    return _pack_of(file) if isinstance(file, str) else None


def pack_running(frame: FrameType) -> str:
    """Outside ComfyUI's nodes, the caller's package stands for a pack."""
    if pack := _pack_of(frame.f_code.co_filename):
        return pack
    return "" if INSIDE_NODE.get() else str(frame.f_globals.get("__name__", "")).partition(".")[0]


@lru_cache(maxsize=4096)
def source_holds(file: str, name: str, pattern: str) -> bool:
    try:
        with open(file, "rb") as source:
            text = source.read(MOST_SOURCE_BYTES)
    except OSError:
        return False
    return name.encode() in text and bool(re.search(rf"^[^#\n]*(?:{pattern})".encode(), text, re.M))


def _packs_with(name: str, pattern: str) -> list[str]:
    """The loaded packs whose source has the pattern. Nothing else records who changed a global."""
    files = [str(file) for space in namespaces() if pack_holding(file := space.get("__file__"))]
    packs = {str(pack_holding(file)) for file in files if source_holds(file, name, pattern)}
    return sorted(packs)


def suspects(name: str, pattern: str) -> Message:
    """To begin a sentence with."""
    packs = _packs_with(name, pattern)
    return say("hook.any_of", packs=packs) if packs else say("hook.other_code")


def planted_stubs() -> Iterator[Finding]:
    """Packs put empty modules in sys.modules to get past another library's import."""
    for package in ("sageattention", "flash_attn", "xformers"):
        module = sys.modules.get(package)
        if module is not None and not isinstance(
            getattr(module, "__dict__", {}).get("__file__"), str
        ):
            pack = suspects(package, rf"sys\.modules\[.{package}.\]\s*=")
            summary = say("hook.stub", pack=pack, package=package)
            yield Finding(f"stub-planted:{package}", "info", summary)


def culprit(function: Any, name: str) -> str:
    inner = getattr(function, "func", function)
    for candidate in (inner, inspect.unwrap(inner)):
        if pack := pack_holding(getattr(getattr(candidate, "__code__", None), "co_filename", None)):
            return pack
    packs = _packs_with(name, rf"\.{name}\s*=[^=]|setattr\([^)\n]*\b{name}\b")
    label = getattr(inner, "__name__", type(inner).__name__)
    full_name = f"{getattr(inner, '__module__', '')}.{label}"
    return f"{' / '.join(packs)} ({full_name})" if packs else full_name
