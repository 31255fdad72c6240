"""Names the cause, and the fix, where a stage of Triton fails."""

from __future__ import annotations

import os
import shutil
import struct
import sysconfig
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..system.findings import Finding
from . import versions
from .machine import Machine, dotted
from .triton_stages import Progress

WINDOWS_PATH_LIMIT = 260
LONGEST_CACHE_ENTRY = 150  # a hash folder, a temporary folder in it, and a kernel's file name
OLDEST_VC_RUNTIME = (14, 42)
_VERSION_SIGNATURE = struct.pack("<I", 0xFEEF04BD)
_COST = "Triton and SageAttention cannot run until this is fixed."


def dll_version(path: Path) -> tuple[int, int] | None:
    try:
        data = path.read_bytes()
        minor, major = struct.unpack_from("<HH", data, data.rindex(_VERSION_SIGNATURE) + 8)
    except (OSError, ValueError, struct.error):
        return None
    return major, minor


def _old_runtime(machine: Machine) -> Iterator[Finding]:
    system = Path(machine.variable("SYSTEMROOT") or r"C:\Windows", "System32")
    for name in ("msvcp140.dll", "vcruntime140.dll", "vcruntime140_1.dll"):
        places = [Path(machine.executable).parent / name, system / name]
        path = next(filter(os.path.isfile, places), None)
        version = dll_version(path) if path else None
        if path is None or (version and version < OLDEST_VC_RUNTIME):
            state = f"{path} is version {dotted(version)}" if version else f"{name} is missing"
            summary = f"{state}, and Triton needs the Visual C++ runtime 14.42 or later. {_COST}"
            fix = "Install the latest Microsoft Visual C++ Redistributable (x64)."
            if path == places[0]:
                fix += f" Then copy {places[1]} over {path}, which hides it."
            yield Finding(f"vc-runtime:{name}", "error", summary, fix)


def _python_files(machine: Machine) -> Iterator[Finding]:
    version = dotted(machine.python[:2])
    if machine.windows:
        home = Path(machine.executable).parent
        if home.name.lower() == "scripts":  # a virtual environment uses its parent's files
            home = Path(sysconfig.get_paths()["include"]).parent
        needed = [
            "include/Python.h",
            "include/pyconfig.h",
            f"libs/python{version.replace('.', '')}.lib",
        ]
        fix = (
            f"Copy the folders include and libs (not Lib) from a full Python {version} into "
            f"{home}. The triton-windows README offers them as a zip."
        )
    else:
        home, needed = Path(sysconfig.get_paths()["include"]), ["Python.h"]
        fix = f"Install Python's development files, such as the package python{version}-dev."
    if missing := [str(home / name) for name in needed if not os.path.isfile(home / name)]:
        summary = f"This Python lacks {', '.join(missing)}, as portable ones do. {_COST}"
        yield Finding("python-headers", "error", summary, fix)


def _compiler(machine: Machine) -> Iterator[Finding]:
    chosen, path = machine.environ.get("CC"), machine.environ.get("PATH", "")
    if chosen is not None and (os.path.isdir(chosen) or not shutil.which(chosen, path=path)):
        what = "a folder" if os.path.isdir(chosen) else "not a program"
        summary = f'The variable CC is "{chosen}", which is {what}. {_COST}'
        fix = "Remove CC from your environment variables, or set it to a compiler's file, unquoted."
        yield Finding("bad-cc", "error", summary, fix)
    elif not (
        chosen or machine.windows or any(shutil.which(cc, path=path) for cc in ("gcc", "clang"))
    ):
        yield Finding("no-compiler", "error", f"No C compiler is on PATH. {_COST}", "Install gcc.")


def _cache_folder(machine: Machine) -> str:
    home = machine.variable("TRITON_HOME") or machine.variable("USERPROFILE")
    return machine.variable("TRITON_CACHE_DIR") or os.path.join(home, ".triton", "cache")


def _awkward_paths(machine: Machine) -> Iterator[Finding]:
    places = {
        "Python": (machine.executable, r"Move ComfyUI to a folder such as C:\ComfyUI."),
        "The temporary folder": (
            machine.variable("TEMP"),
            r"Create C:\Temp and set TEMP and TMP to it.",
        ),
        "Triton's cache": (_cache_folder(machine), r"Set TRITON_CACHE_DIR to C:\triton."),
    }
    for what, (place, fix) in places.items():
        if " " in place or not place.isascii():
            holds = "a space" if place.isascii() else "letters outside ASCII"
            summary = f"{what} is at {place}, which holds {holds}. Triton's tools can fail on that."
            yield Finding(f"awkward-path:{what}", "warning", summary, fix)


def _long_cache_path(machine: Machine) -> Iterator[Finding]:
    folder = _cache_folder(machine)
    if machine.windows and len(folder) + LONGEST_CACHE_ENTRY > WINDOWS_PATH_LIMIT:
        summary = (
            f"Triton's cache path has {len(folder)} characters, so its files can pass Windows' "
            f"limit of {WINDOWS_PATH_LIMIT} and kernels fail to compile: {folder}"
        )
        yield Finding("long-cache-path", "warning", summary, r"Set TRITON_CACHE_DIR to C:\triton.")


def findings(machine: Machine, progress: Progress) -> list[Finding]:
    always = list(_long_cache_path(machine))
    if progress.failed is None:
        return always
    causes: list[Finding] = []
    if progress.failed == "import" and machine.windows:
        causes = list(_old_runtime(machine))
    elif progress.failed in ("C helper", "launch"):
        causes = [*_compiler(machine), *_python_files(machine)]
    if not causes:
        summary = f'Triton fails at the stage "{progress.failed}". {_COST}'
        fix = "Reinstall Triton with this command, then delete .triton in your home folder."
        command = versions.triton_install(machine, "--force-reinstall", "--no-deps")
        causes = [Finding("triton-fails", "error", summary, fix, command)]
        always += _awkward_paths(machine) if machine.windows else ()
    causes[0] = replace(causes[0], detail=progress.message)
    # With no GPU to use it on, a broken Triton costs nothing.
    return [f if machine.gpus else replace(f, severity="warning") for f in causes] + always
