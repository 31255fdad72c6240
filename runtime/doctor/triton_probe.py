"""Looks at what Triton needs of the machine, and takes it through its stages in a child process."""

from __future__ import annotations

import importlib.util
import inspect
import os
import shutil
import struct
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...messages.message import Text, say
from ..system import process
from ..system.findings import lines
from . import toolkits, tracebacks
from .inventory import dotted, parse_release
from .machine import Machine

OLDEST_VC_RUNTIME = (14, 42)
_VERSION_SIGNATURE = struct.pack("<I", 0xFEEF04BD)
TIME_LIMIT = 180.0
STAGES = ("import", "C helper", "ptxas", "launch")
_HELPER = """#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "helper", NULL, -1, NULL};
PyMODINIT_FUNC PyInit_helper(void) { return PyModule_Create(&module); }
"""


@dataclass(frozen=True)
class OldRuntime:
    """A DLL of the Visual C++ runtime that is missing, or too old for Triton."""

    name: str
    version: str | None = None  # None where it is missing
    beside_python: str | None = None  # the copy that hides the system's


@dataclass(frozen=True)
class Needs:
    """The state of what Triton needs: Python's headers, a C compiler and the runtime."""

    python_home: str = ""
    missing_headers: tuple[str, ...] = ()
    cc_fails: Text | None = None  # what the program that CC names did, where it is no compiler
    has_compiler: bool = True
    old_runtimes: tuple[OldRuntime, ...] = ()
    # Folders whose letters Windows' language lacks, and so does the compiler that Triton brings.
    unspellable_python: str | None = None
    unspellable_temp: str | None = None


def dll_version(path: Path) -> tuple[int, int] | None:
    """Reads a DLL's major and minor version from its file."""
    try:
        data = path.read_bytes()
        minor, major = struct.unpack_from("<HH", data, data.rindex(_VERSION_SIGNATURE) + 8)
    except (OSError, ValueError, struct.error):
        return None
    return major, minor


def system_folder(machine: Machine) -> str:
    """Returns Windows' System32 folder."""
    return (machine.variable("SYSTEMROOT") or r"C:\Windows") + r"\System32"


def _old_runtimes(machine: Machine) -> Iterator[OldRuntime]:
    for name in ("msvcp140.dll", "vcruntime140.dll", "vcruntime140_1.dll"):
        own = Path(machine.executable).parent / name
        path = next(filter(os.path.isfile, (own, Path(system_folder(machine), name))), None)
        if path is None:
            yield OldRuntime(name)
        elif (version := dll_version(path)) and version < OLDEST_VC_RUNTIME:
            yield OldRuntime(name, dotted(version), str(own) if path == own else None)


def _headers(machine: Machine) -> tuple[Path, list[str]]:
    if not machine.windows:
        return Path(sysconfig.get_config_var("INCLUDEPY") or ""), ["Python.h"]
    home = Path(machine.executable).parent
    if home.name.lower() == "scripts":  # a virtual environment uses its parent's files
        home = Path(sys.base_prefix)
    library = f"libs/python{machine.python[0]}{machine.python[1]}.lib"
    return home, ["include/Python.h", "include/pyconfig.h", library]


def _cc_fails(machine: Machine) -> Text | None:
    if (chosen := machine.environ.get("CC")) is None:
        return None
    program = shutil.which(chosen, path=machine.environ.get("PATH", ""))
    if program is None:
        return (
            say("triton.cc_is_folder", chosen=chosen)
            if os.path.isdir(chosen)
            else say("triton.cc_missing", chosen=chosen)
        )
    with tempfile.TemporaryDirectory(prefix="ar", ignore_cleanup_errors=True) as folder:
        source = Path(folder, "probe.c")
        source.write_text("#define JOIN(a, b) a##b\nint JOIN(it_, compiles);\n")
        # gcc, clang, tcc and cl all take -E.
        outcome = process.run_tool([program, "-E", source], toolkits.TIME_LIMIT)
    if "it_compiles" in outcome.output or outcome.timed_out:
        return None
    ending = outcome.said_of(program)
    return lines(ending, outcome.output[-300:].strip())


def _unspellable(machine: Machine, folder: str) -> str | None:
    has_other_compiler = "CC" in machine.environ or "VCINSTALLDIR" in machine.environ
    if sys.platform != "win32" or has_other_compiler:
        return None
    try:
        folder.encode("mbcs")
    except UnicodeEncodeError:
        return folder
    return None


def prerequisites(machine: Machine) -> Needs:
    """Looks at what Triton needs, whether or not it is installed yet."""
    home, headers = _headers(machine)
    path = machine.environ.get("PATH", "")
    return Needs(
        str(home),
        tuple(str(home / name) for name in headers if not os.path.isfile(home / name)),
        _cc_fails(machine),
        # triton-windows brings a compiler of its own.
        machine.windows or any(shutil.which(name, path=path) for name in ("gcc", "clang")),
        tuple(_old_runtimes(machine)) if machine.windows else (),
        _unspellable(machine, str(home)),
        _unspellable(machine, tempfile.gettempdir()),
    )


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
