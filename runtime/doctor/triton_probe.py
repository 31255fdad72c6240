"""Takes Triton through its stages in a child process."""

from __future__ import annotations

import importlib.util
import inspect
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ...messages.message import Text, say
from ..system import process
from ..system.findings import lines, progress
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


def _import() -> None:
    importlib.import_module("triton.compiler")


def _c_helper() -> None:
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


def _launch() -> None:
    import torch

    from .sample_kernel import count_up

    out = torch.zeros(16, dtype=torch.int32, device="cuda")
    count_up[(1,)](out, enable_fp_fusion=True)  # or Triton 3.9 warns
    if out.tolist() != list(range(16)):
        raise RuntimeError(f"a kernel that counts to 15 gave {out.tolist()}")


def run_stages(machine: Machine, ptxas_variables: Mapping[str, str], launch: bool) -> Progress:
    """Imports Triton, compiles with it and, with `launch`, runs a kernel on the GPU."""
    progress.debug("Compiling a small kernel with Triton.")
    steps = [partial(_import), partial(_c_helper), partial(_ptxas, machine.arch or 80)]
    # An empty cache makes each stage really run, and leaves the user's own untouched.
    with tempfile.TemporaryDirectory(prefix="ar", ignore_cleanup_errors=True) as cache:
        environment = {**ptxas_variables, "TRITON_CACHE_DIR": cache, "TRITON_INTERPRET": "0"}
        done = tracebacks.attempt(
            [*steps, partial(_launch)] if launch else steps, TIME_LIMIT, environment
        )
    passed, status = STAGES[: len(done.values)], done.tool_status
    if not done.trace:
        return Progress(passed)
    is_ptx = str(done.trace.error).startswith("PTXASError")  # it printed the whole PTX
    ending = say("triton.tool_ended", ending=process.describe_exit(status)) if status else ""
    message = lines("" if is_ptx else done.printed[-1500:], done.trace.error, ending)
    return Progress(passed, STAGES[len(passed)], message, done.ran_out)
