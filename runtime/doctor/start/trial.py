"""Starts ComfyUI in a child process and a scratch folder, with no pack and no server."""

from __future__ import annotations

import faulthandler
import importlib.machinery
import logging
import os
import runpy
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from ....messages.message import Text
from ...system import process
from ..probes import shortage
from . import pack_imports, trace
from .pack_imports import Step
from .trace import Trace

TIME_LIMIT = 240.0
SECONDS_FOR_PACKS = 60.0
FLAGS = ("--quick-test-for-ci", "--disable-all-custom-nodes", "--database-url=sqlite:///:memory:")
WRONG_FLAGS = 2  # argparse's exit status
FLASH = "flash_attn"


@dataclass
class Trial:
    traces: list[Trace] = field(default_factory=list)
    started: bool = False
    tried: list[str] = field(default_factory=list)  # the packs whose imports it got through
    planters: dict[str, str] = field(default_factory=dict)
    cut_short: Text = ""  # why it says nothing of the rest


def _tell(failure: Trace) -> None:
    process.answer({"trace": asdict(failure)})


def _start(job: dict[str, Any]) -> bool:
    sys.path.insert(0, job["comfyui"])
    sys.argv[:] = [os.path.join(job["comfyui"], "main.py"), *job["flags"]]
    os.chdir(job["scratch"])
    logging.root.addFilter(trace.Listener(_tell))
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except BaseException as error:
        status = error.code if isinstance(error, SystemExit) else 1
        if status and status != WRONG_FLAGS:
            _tell(trace.of(error))
        return not status
    return True


def _plant_flash(pack: str) -> None:
    try:
        __import__(FLASH)
    except (ImportError, OSError):
        sys.modules[FLASH] = stub = ModuleType(FLASH)
        functions = dict.fromkeys(("flash_attn_func", "flash_attn_varlen_func"))
        vars(stub).update(functions, __spec__=importlib.machinery.ModuleSpec(FLASH, None))
        process.answer({"planter": pack})


def _take(step: Step) -> None:
    top = step.module.partition(".")[0]
    place = trace.place_of(top)
    # An editable install may lead into a pack.
    if (place is None and step.may_be_absent) or "custom_nodes" in Path(place or top).parts:
        return
    module = __import__(step.module, fromlist=step.names)
    for name in step.names:
        if not hasattr(module, name) and f"{step.module}.{name}" not in sys.modules:
            raise ImportError(f"cannot import name {name!r} from {step.module!r}")


def _try_imports(pack: str, provides_flash: bool) -> None:
    before: tuple[trace.Frame, ...] = ()
    try:
        for step in pack_imports.steps(Path(pack)):
            before = (step.frame,)
            if provides_flash and step.module.partition(".")[0] in ("", FLASH):
                continue
            _take(step) if step.module else _plant_flash(pack)
    except (Exception, SystemExit) as error:
        _tell(trace.of(error, pack, before))


def main(job: dict[str, Any]) -> None:
    faulthandler.enable(all_threads=False)
    if _start(job):
        process.answer({"started": True})
        sys.path.insert(0, os.path.join(job["comfyui"], "comfy"))  # as it does for packs
        deadline = time.monotonic() + SECONDS_FOR_PACKS
        for pack in job["packs"]:
            if time.monotonic() < deadline:
                process.answer({"loading": pack})
                _try_imports(pack, job["provides_flash"])
                process.answer({"tried": pack})
    process.answer({"ended": True})
    os._exit(0)  # the threads that libraries started would hold it up


def run(
    comfyui: Path, packs: Sequence[str], on_gpu: bool, provides_flash: bool, own_frontend: bool
) -> Trial:
    with tempfile.TemporaryDirectory(prefix="ar", ignore_cleanup_errors=True) as scratch:
        for name in ("custom_nodes", "user"):
            os.mkdir(os.path.join(scratch, name))
        flags = [*FLAGS, "--base-directory", scratch, *([] if on_gpu else ["--cpu"])]
        flags += ["--front-end-root", scratch] * own_frontend
        job = {
            "comfyui": str(comfyui),
            "flags": flags,
            "scratch": scratch,
            "packs": packs,
            "provides_flash": provides_flash,
        }
        outcome = process.run_job("start", job, TIME_LIMIT, {"HF_HUB_OFFLINE": "1"})

    def told(key: str) -> list[Any]:
        return [answer[key] for answer in outcome.answers if key in answer]

    traces = {each["subject"]: Trace.read(each) for each in told("trace")}
    planters = {FLASH: told("planter")[0]} if told("planter") else {}
    trial = Trial(list(traces.values()), bool(told("started")), told("tried"), planters)
    if not told("ended") and not shortage.explains(outcome, ""):
        subject = "".join(told("loading")[-1:])
        trial.traces.append(trace.of_crash(subject, outcome.said_of("Python"), outcome.output))
    elif not (trial.started or "" in traces):
        trial.cut_short = outcome.output[-500:] if outcome.ok else outcome.said_of("Python")
    return trial
