"""Imports packages in a child process, where a bad DLL can take nothing else down."""

from __future__ import annotations

import importlib
import re
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from ....messages.message import Text
from ...system import process
from ...system.findings import brief, progress
from ..start import trace
from ..start.trace import Trace
from . import shortage

TIME_LIMIT = 120.0
# The module that holds the real work, and the function in it.
ENTRIES = {
    "sageattention": ("sageattention.core", "sageattn"),
    "flash_attn": ("flash_attn.flash_attn_interface", "flash_attn_func"),
    "xformers": ("xformers.ops", "memory_efficient_attention"),
}
# These import next to nothing until a part of them is asked for.
LAZY = {
    "diffusers": "diffusers.models.attention_processor",
    "transformers": "transformers.modeling_utils",
}
SUSPECTS = ("triton", "bitsandbytes", *ENTRIES)
State = Literal["absent", "broken", "stub", "working", "unknown"]


@dataclass(frozen=True)
class Package:
    name: str  # as it is imported
    state: State = "absent"
    version: str = ""
    distribution: str = ""  # as pip knows it
    build: str = ""  # the tags that say which torch and CUDA it is for
    links_torch: bool = False  # it has parts that were compiled against one torch
    shadow: str | None = None  # a folder that Python finds first
    cause: Text = ""
    through: tuple[str, ...] = ()  # the other suspects that were involved when its import failed
    lacks_triton: bool = False  # its import failed because no Triton is installed
    trace: Trace | None = None
    on_gpu: Text | None = None  # how one call of it failed; empty if it ran, None if untried


def _modules_involved(error: BaseException | None) -> Iterator[str]:
    for _ in range(10):  # a chain of causes can be a loop
        if error is None:
            return
        for frame, _line in traceback.walk_tb(error.__traceback__):
            yield str(frame.f_globals.get("__name__"))
        yield from re.findall(r"(?:module|named|from) '([\w.]+)'", str(error))
        error = error.__cause__ or error.__context__


def _has_attention(name: str) -> bool:
    package = importlib.import_module(LAZY.get(name, name))
    if name == "comfy_kitchen":
        return bool(getattr(package, "int8_attention_is_available", bool)())
    if name not in ENTRIES:
        return True
    module, function = ENTRIES[name]
    try:
        return hasattr(importlib.import_module(module), function)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        return False


def main(job: dict[str, Any]) -> None:
    importlib.import_module("torch")  # compiled extensions find its DLLs only once it is loaded
    for name in job["packages"]:
        try:
            process.answer({"state": "working" if _has_attention(name) else "stub"})
        except Exception as error:
            involved = {module.partition(".")[0] for module in _modules_involved(error)} - {name}
            through = [suspect for suspect in SUSPECTS if suspect in involved]
            lacks_triton = "No module named 'triton'" in str(error)
            found = {"cause": brief(error), "through": through, "lacks_triton": lacks_triton}
            process.answer({"state": "broken", "trace": asdict(trace.of(error)), **found})
            return  # what a failed import leaves behind would mislead about the next


def probe(packages: Sequence[Package]) -> list[Package]:
    """Each with its state. One child takes them all, until one fails."""
    done: list[Package] = []
    while waiting := packages[len(done) :]:
        names = [package.name for package in waiting]
        progress.debug(f"Loading these packages: {', '.join(names)}")
        outcome = process.run_job("import", {"packages": names}, TIME_LIMIT)
        answers = list(outcome.answers)
        if len(answers) < len(names) and not (answers and answers[-1]["state"] == "broken"):
            answers.append({"state": "broken", "cause": outcome.said_of("Python")})
        for package, answer in zip(waiting, answers, strict=False):
            state, cause = answer["state"], answer.get("cause", "")
            if state == "broken" and shortage.explains(outcome, cause):
                state = "unknown"
            traced = Trace.read(answer["trace"]) if "trace" in answer else None
            through, lacks_triton = (
                tuple(answer.get("through", ())),
                bool(answer.get("lacks_triton")),
            )
            found = replace(package, state=state, cause=cause, trace=traced)
            done.append(replace(found, through=through, lacks_triton=lacks_triton))
    return done
