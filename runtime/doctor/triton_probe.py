"""Takes Triton through its stages, and finds what each needs of the machine and lacks."""

from __future__ import annotations

import importlib.util
import inspect
import json
import os
import re
import shutil
import struct
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from glob import glob
from pathlib import Path
from typing import Any

from ...messages.message import Text, say
from ..system import process
from ..system.findings import Finding, lines, progress, sentences
from . import builds, toolkits, tracebacks
from .inventory import dotted, parse_release
from .machine import Machine
from .torch_checks import VC_RUNTIME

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


OLDEST_VC_RUNTIME = (14, 42)
_VERSION_SIGNATURE = struct.pack("<I", 0xFEEF04BD)
WINDOWS_PATH_LIMIT = 260
LONGEST_ENTRY = 150  # a hash folder, a temporary folder in it, and a kernel's file name
MOST_ENTRIES = 2000  # the newest; a cache can hold tens of thousands
MOST_NAMED = 20
MOVE_IT = say("triton_cache.move")
_COMPILED_HELPER = re.compile(r"(cuda_utils|__triton_launcher)\.(pyd|so)")
_ENTRY = re.compile(r"[0-9a-f]{32,64}|[A-Z2-7]{52}|[\w-]{43}")


def stopped(kind: str, cause: Text, fix: Text, subject: str = "") -> Finding:
    """Makes the finding on something that stops Triton."""
    return Finding(kind, "error", say("triton.stopped", cause=cause), fix, subject=subject)


def dll_version(path: Path) -> tuple[int, int] | None:
    """Reads a DLL's major and minor version from its file."""
    try:
        data = path.read_bytes()
        minor, major = struct.unpack_from("<HH", data, data.rindex(_VERSION_SIGNATURE) + 8)
    except (OSError, ValueError, struct.error):
        return None
    return major, minor


def old_runtimes(machine: Machine) -> Iterator[Finding]:
    """Reports each DLL of the Visual C++ runtime that is missing, or too old for Triton."""
    system = (machine.variable("SYSTEMROOT") or r"C:\Windows") + r"\System32"
    for name in ("msvcp140.dll", "vcruntime140.dll", "vcruntime140_1.dll"):
        own = Path(machine.executable).parent / name
        path = next(filter(os.path.isfile, (own, Path(system, name))), None)
        fix: Text = say("triton.install_runtime", url=VC_RUNTIME)
        if path is None:
            yield stopped("vc-runtime", say("triton.dll_missing", dll=name), fix, name)
        elif (version := dll_version(path)) and version < OLDEST_VC_RUNTIME:
            if path == own:  # it hides the system's
                fix = sentences(fix, say("triton.copy_dll", newer=f"{system}\\{name}", older=own))
            state = say("triton.dll_old", dll=name, version=dotted(version))
            yield stopped("vc-runtime", state, fix, name)


def bad_cc(machine: Machine, detail: Text = "") -> Finding:
    """Makes the finding on a CC that names no working compiler."""
    state = say("triton.bad_cc", value=machine.environ["CC"])
    return replace(stopped("bad-cc", state, say("triton.remove_cc")), detail=detail)


def _why_cc_fails(chosen: str, path: str) -> Text:
    program = shutil.which(chosen, path=path)
    if program is None and os.path.isdir(chosen):
        return say("triton.cc_is_folder", chosen=chosen)
    if program is None:
        return say("triton.cc_missing", chosen=chosen)
    with tempfile.TemporaryDirectory(prefix="ar", ignore_cleanup_errors=True) as folder:
        source = Path(folder, "probe.c")
        source.write_text("#define JOIN(a, b) a##b\nint JOIN(it_, compiles);\n")
        # gcc, clang, tcc and cl all take -E.
        outcome = process.run_tool([program, "-E", source], toolkits.TIME_LIMIT)
    if "it_compiles" in outcome.output or outcome.timed_out:
        return ""
    return lines(outcome.said_of(program), outcome.output[-300:].strip())


def _compiler(machine: Machine) -> Iterator[Finding]:
    path = machine.environ.get("PATH", "")
    if "CC" in machine.environ:
        if not (why := _why_cc_fails(machine.environ["CC"], path)):
            return
        yield bad_cc(machine, why)
    # triton-windows brings a compiler of its own.
    if not (machine.windows or any(shutil.which(name, path=path) for name in ("gcc", "clang"))):
        yield stopped("no-compiler", say("triton.no_compiler"), say("triton.install_gcc"))


def _unspellable(machine: Machine, home: Path) -> Iterator[Finding]:
    """Reports folders with letters that Windows' language lacks, as Triton's own compiler does."""
    if sys.platform != "win32" or "CC" in machine.environ or "VCINSTALLDIR" in machine.environ:
        return
    for what, folder, fix in (
        ("Python", str(home), say("triton.move_comfyui")),
        ("The temporary folder", tempfile.gettempdir(), say("triton.move_temp")),
    ):
        try:
            folder.encode("mbcs")
        except UnicodeEncodeError:
            yield stopped("awkward-path", say("triton.unspellable", folder=folder), fix, what)


def missing_headers(machine: Machine, home: Path) -> Iterator[Finding]:
    """Reports the files of Python's own, under `home`, that a C module is built with."""
    version, names = dotted(machine.python[:2]), ["Python.h"]
    fix = say("triton.install_headers", version=version)
    if machine.windows:
        library = f"libs/python{version.replace('.', '')}.lib"
        names = ["include/Python.h", "include/pyconfig.h", library]
        fix = say("triton.copy_headers", version=version, home=home)
        if url := builds.headers_for(machine):
            fix = say("triton.download_headers", url=url, home=home)
    if files := [home / name for name in names if not os.path.isfile(home / name)]:
        yield stopped("python-headers", say("triton.no_headers", files=files), fix)


def by_stage(machine: Machine) -> dict[str, list[Finding]]:
    """Returns what is lacking, by the stage of Triton's that needs it."""
    home = Path(machine.executable).parent
    if not machine.windows:
        home = Path(sysconfig.get_config_var("INCLUDEPY") or "")
    elif home.name.lower() == "scripts":  # a virtual environment uses its parent's files
        home = Path(sys.base_prefix)
    helper = [*_compiler(machine), *_unspellable(machine, home), *missing_headers(machine, home)]
    return {"import": list(old_runtimes(machine)) if machine.windows else [], "C helper": helper}


def cache_folder(machine: Machine) -> str:
    """Returns the folder in which Triton keeps what it has compiled."""
    usual = machine.variable("USERPROFILE" if machine.windows else "HOME")
    home = machine.variable("TRITON_HOME") or usual
    return machine.variable("TRITON_CACHE_DIR") or os.path.join(home, ".triton", "cache")


def _is_stale(machine: Machine, file: Path) -> bool:
    try:
        if file.suffix == ".json":  # a crash or a power cut leaves these empty
            json.loads(file.read_bytes())
        # Up to 3.3, Triton loads a compiled helper whichever Python it was made for.
        elif machine.triton_series <= (3, 3) and _COMPILED_HELPER.fullmatch(file.name):
            pythons = set(re.findall(rb"python3(\d+)\.dll", data := file.read_bytes()))
            return not data or bool(pythons - {b"%d" % machine.python[1]})
    except (ValueError, RecursionError):
        return True
    except OSError:
        pass  # another Triton may be writing or clearing it
    return False


def _stale(machine: Machine, folder: str) -> Iterator[Finding]:
    try:
        with os.scandir(folder) as listing:
            newest = sorted(listing, key=lambda entry: -entry.stat().st_mtime)
    except OSError:
        return
    entries = [Path(entry.path) for entry in newest if _ENTRY.fullmatch(entry.name)]
    files = (
        Path(each, name) for each in entries[:MOST_ENTRIES] for name in glob("*", root_dir=each)
    )
    if stale := list(dict.fromkeys(file.parent for file in files if _is_stale(machine, file))):
        summary = say("triton_cache.stale")
        fix = say("triton_cache.delete", folder=folder)
        if len(entries) < len(newest):  # the user keeps other things there
            fix = say("triton_cache.delete_listed")
        else:
            stale = stale[:MOST_NAMED]
        yield Finding("stale-cache", "warning", summary, fix, detail="\n".join(map(str, stale)))


def cache_findings(machine: Machine) -> Iterator[Finding]:
    """Reports what is wrong with Triton's own cache, which the probe goes around. It only reads."""
    folder = cache_folder(machine)
    if machine.windows and len(folder) + LONGEST_ENTRY > WINDOWS_PATH_LIMIT:
        summary = say(
            "triton_cache.long_path", length=len(folder), limit=WINDOWS_PATH_LIMIT, folder=folder
        )
        yield Finding("long-cache-path", "warning", summary, MOVE_IT)
    chosen = machine.variable("TRITON_CACHE_DIR") or machine.variable("TRITON_HOME")
    if machine.windows and machine.triton_series >= (3, 5) and not chosen.isascii():
        summary = say("triton_cache.not_ascii", folder=chosen)
        fix = say("triton_cache.remove_home", then=MOVE_IT)
        yield Finding("cache-unreadable-name", "warning", summary, fix)
    whole = Path(os.path.abspath(folder))
    nearest = next((path for path in (whole, *whole.parents) if os.path.exists(path)), None)
    if nearest is None or not (os.path.isdir(nearest) and os.access(nearest, os.W_OK)):
        yield Finding.of("triton_cache.unwritable", "warning", "cache-unwritable", folder=folder)
    yield from _stale(machine, folder)
