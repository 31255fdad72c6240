"""Tries an attention package in a child process, where a bad DLL can take nothing else down."""

from __future__ import annotations

import importlib
from typing import Any

from ...kernels import installed
from ..system import process
from ..system.findings import brief

TIME_LIMIT = 120.0
# The module that holds the real work, and the function in it.
ENTRIES = {
    "sageattention": ("sageattention.core", "sageattn"),
    "flash_attn": ("flash_attn.flash_attn_interface", "flash_attn_func"),
    "xformers": ("xformers.ops", "memory_efficient_attention"),
}


def _try(package: str) -> tuple[str, str]:
    module, function = ENTRIES[package]
    try:
        importlib.import_module("torch")  # compiled extensions find its DLLs only once it is loaded
        importlib.import_module(package)
        found = hasattr(importlib.import_module(module), function)
    except Exception as error:
        if not isinstance(error, ModuleNotFoundError) or error.name != module:
            return "broken", brief(error)
        found = False
    return ("working", "") if found else ("stub", f"it has no {module}.{function}")


def main(job: dict[str, Any]) -> None:
    state, detail = _try(job["package"])
    process.answer({"state": state, "detail": detail})


def probe(package: str) -> tuple[str, str]:
    """ "absent", "broken", "stub" or "working", and the cause."""
    if installed.location(package) is None:
        return "absent", ""
    outcome = process.run_job("import", {"package": package}, TIME_LIMIT)
    if not outcome.answers:
        return "broken", f"importing it, Python {outcome.ending}"
    return outcome.answers[0]["state"], outcome.answers[0]["detail"]
