"""What Triton needs of the machine. These are looked at even before Triton is installed."""

from __future__ import annotations

import os
import shutil
import struct
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ....messages.message import Text, say
from ...system import process
from ...system.findings import lines
from ..probes import toolkits
from ..probes.machine import Machine
from ..probes.releases import dotted

OLDEST_VC_RUNTIME = (14, 42)
_VERSION_SIGNATURE = struct.pack("<I", 0xFEEF04BD)


@dataclass(frozen=True)
class OldRuntime:
    name: str
    version: str | None = None  # None where it is missing
    beside_python: str | None = None  # the copy that hides the system's


@dataclass(frozen=True)
class Needs:
    python_home: str = ""
    missing_headers: tuple[str, ...] = ()
    cc_fails: Text | None = None  # what the program that CC names did, where it is no compiler
    has_compiler: bool = True
    old_runtimes: tuple[OldRuntime, ...] = ()
    # Folders whose letters Windows' language lacks, and so does the compiler that Triton brings.
    unspellable_python: str | None = None
    unspellable_temp: str | None = None


def dll_version(path: Path) -> tuple[int, int] | None:
    try:
        data = path.read_bytes()
        minor, major = struct.unpack_from("<HH", data, data.rindex(_VERSION_SIGNATURE) + 8)
    except (OSError, ValueError, struct.error):
        return None
    return major, minor


def system_folder(machine: Machine) -> str:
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


def look(machine: Machine) -> Needs:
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
