"""Takes Triton through its stages in a child process."""

from __future__ import annotations

import importlib.util
import inspect
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...messages.message import Text, say
from ..system import process
from ..system.findings import lines
from . import tracebacks
from .inventory import parse_release
from .machine import Machine

TIME_LIMIT = 180.0
STAGES = ("import", "C helper", "ptxas", "launch")
_HELPER = """#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "helper", NULL, -1, NULL};
PyMODINIT_FUNC PyInit_helper(void) { return PyModule_Create(&module); }
"""


@dataclass(frozen=True)
class Progress:
    """How far Triton got through its stages, and why it stopped."""

    passed: tuple[str, ...] = ()
    failed: str | None = None
    message: Text = ""  # the failing tool's own words
    ran_out: bool = False  # of memory or time, so the failure says nothing about Triton


def _import(_arch: int) -> None:
    importlib.import_module("triton.compiler")


def _c_helper(_arch: int) -> None:
    """Builds a C module as Triton builds its launchers, but without the GPU driver."""
    build = importlib.import_module("triton.runtime.build")._build
    folder = os.environ["TRITON_CACHE_DIR"]
    source = Path(folder, "helper.c")
    source.write_text(_HELPER)
    # The lists of folders, libraries and flags that it needs differ by release.
    needed = [p for p in inspect.signature(build).parameters.values() if p.default is p.empty]
    lists: list[list[str]] = [[] for _ in needed[3:]]
    spec: Any = importlib.util.spec_from_file_location(
        "helper", build("helper", str(source), folder, *lists)
    )
    importlib.util.module_from_spec(spec)


def _ptxas(arch: int) -> None:
    import triton
    from triton.backends.compiler import GPUTarget

    from .sample_kernel import count_up

    by_name = parse_release(triton.__version__) >= (3, 2)
    source = triton.compiler.ASTSource(count_up, {"out" if by_name else 0: "*i32"}, {})
    triton.compile(source, target=GPUTarget("cuda", arch, 32))


def _launch(_arch: int) -> None:
    import torch

    from .sample_kernel import count_up

    out = torch.zeros(16, dtype=torch.int32, device="cuda")
    count_up[(1,)](out, enable_fp_fusion=True)  # or Triton 3.9 warns
    if out.tolist() != list(range(16)):
        raise RuntimeError(f"a kernel that counts to 15 gave {out.tolist()}")


def main(job: dict[str, Any]) -> None:
    """Runs the stages in a child process, and answers after each."""
    for name, stage in zip(job["stages"], (_import, _c_helper, _ptxas, _launch), strict=False):
        try:
            stage(job["arch"])
        except Exception as error:
            status = getattr(error, "returncode", None)
            process.answer({"error": f"{type(error).__name__}: {error}", "status": status})
            return
        process.answer({"passed": name})


def run_stages(machine: Machine, ptxas_variables: Mapping[str, str], launch: bool) -> Progress:
    """Imports Triton, compiles with it and, with `launch`, runs a kernel on the GPU."""
    stages = STAGES if launch else STAGES[:-1]
    job = {"stages": stages, "arch": machine.arch or 80}
    # An empty cache makes each stage really run, and leaves the user's own untouched.
    with tempfile.TemporaryDirectory(prefix="ar", ignore_cleanup_errors=True) as cache:
        environment = {**ptxas_variables, "TRITON_CACHE_DIR": cache, "TRITON_INTERPRET": "0"}
        outcome = process.run_job("triton", job, TIME_LIMIT, environment)
    passed = tuple(answer["passed"] for answer in outcome.answers if "passed" in answer)
    if passed == stages:
        return Progress(passed)
    failure = next((answer for answer in outcome.answers if "error" in answer), {})
    error, status = failure.get("error", ""), failure.get("status")
    printed = "" if error.startswith("PTXASError") else outcome.output  # it is the whole PTX
    message = lines(
        printed[-1500:].strip(),
        error[-1000:].strip() or outcome.said_of("Python"),
        say("triton.tool_ended", ending=process.describe_exit(status)) if status else "",
    )
    return Progress(
        passed, stages[len(passed)], message, tracebacks.ran_out(outcome, error, status)
    )
