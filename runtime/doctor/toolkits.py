"""Finds the CUDA toolkits, and checks whether an extension such as SageAttention would compile."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...messages.message import Text, say
from ..system import process
from ..system.findings import Finding, lines
from ..system.storage import read_text
from .inventory import dotted, parse_release
from .machine import Machine

TIME_LIMIT = 10.0
VARIABLES = ("CUDA_PATH", "CUDA_HOME")
UNIX_PARENTS = (Path("/usr/local"), Path("/opt"))


@dataclass(frozen=True)
class Toolkit:
    """An installed CUDA toolkit."""

    folder: Path
    version: tuple[int, ...]
    has_nvcc: bool


def program(machine: Machine, name: str) -> str:
    """Returns a program's file name on this system."""
    return f"{name}.exe" if machine.windows else name


def on_path(machine: Machine, name: str) -> list[Path]:
    """Lists every copy of a program on PATH. The first is the one that runs."""
    entries = [entry.strip('"') for entry in machine.environ.get("PATH", "").split(os.pathsep)]
    places = [Path(entry, program(machine, name)) for entry in entries if entry]
    return [place for place in places if os.path.isfile(place)]


def _by_name(folder: Path) -> tuple[int, ...]:
    """Reads the version from a name such as v12.8 or cuda-12.8."""
    return parse_release(folder.name.rpartition("-")[2])[:2]


def versioned_folders(machine: Machine) -> list[Path]:
    """Lists the usual folders, the nearest to torch's CUDA first: the newest is often wrong."""
    if machine.windows:
        base = Path(machine.variable("PROGRAMFILES") or r"C:\Program Files")
        found = list((base / "NVIDIA GPU Computing Toolkit" / "CUDA").glob("v*"))
    else:
        found = [folder for parent in UNIX_PARENTS for folder in parent.glob("cuda-[0-9]*")]
    names = [name for name in machine.environ if name.startswith("CUDA_PATH_V")]
    found += [Path(machine.variable(name)) for name in names]
    wanted = (*machine.torch.cuda_series, 12, 8)

    def distance(folder: Path) -> tuple[int, int, str]:
        major, minor, *_ = (*_by_name(folder), 0, 0)
        return abs(major - wanted[0]), abs(minor - wanted[1]), folder.name

    return sorted(set(found), key=distance)


def release(text: str) -> tuple[int, ...]:
    """Reads the CUDA version from the answer of `nvcc --version` or `ptxas --version`."""
    return parse_release(text.partition(", release ")[2])[:2]


def describe(machine: Machine, folder: Path) -> Toolkit:
    """Looks at the toolkit in this folder."""
    nvcc = folder / "bin" / program(machine, "nvcc")
    has_nvcc = os.path.isfile(nvcc)
    answer = process.run_tool([nvcc, "--version"], TIME_LIMIT).output if has_nvcc else ""
    return Toolkit(folder, release(answer) or _by_name(folder), has_nvcc)


def _named(machine: Machine) -> list[Path]:
    """Lists the toolkits of the variables and PATH, in the order of torch's extension builder."""
    named = [Path(value) for value in map(machine.variable, reversed(VARIABLES)) if value]
    return named + [nvcc.resolve().parent.parent for nvcc in on_path(machine, "nvcc")]


def find(machine: Machine) -> list[Toolkit]:
    """Lists every toolkit in the usual folders, the variables and PATH."""
    folders = [*versioned_folders(machine), *_named(machine)]
    unique = dict.fromkeys(folder.resolve() for folder in folders if os.path.isdir(folder / "bin"))
    return [describe(machine, folder) for folder in unique]


def _compiler_problem(machine: Machine, toolkit: Toolkit | None) -> Text | None:
    found = on_path(machine, "cl" if machine.windows else "g++")
    if not found:
        return say("build.no_cl") if machine.windows else say("build.no_gxx")
    limits = read_text(toolkit.folder / "include/crt/host_config.h") if toolkit else ""
    if machine.windows:
        cap = re.search(r"_MSC_VER < \d+ \|\| _MSC_VER >= (\d+)", limits)
        seen = re.search(r"\b19\.(\d+)\.", process.run_tool(found[:1], TIME_LIMIT).output)
        too_new = cap and seen and 1900 + int(seen[1]) >= int(cap[1])
    else:
        cap = re.search(r"__GNUC__ > (\d+)", limits)
        seen = re.match(r"(\d+)", process.run_tool([found[0], "-dumpversion"], TIME_LIMIT).output)
        too_new = cap and seen and int(seen[1]) > int(cap[1])
    return say("build.compiler_too_new", compiler=found[0]) if too_new else None


def _nvcc_problem(machine: Machine, installed: list[Toolkit], used: Toolkit | None) -> Text | None:
    cuda, wanted = machine.torch.cuda, machine.torch.cuda_series[:1]
    remedy = say("build.install_toolkit", cuda=cuda)
    if fitting := [kit for kit in installed if kit.has_nvcc and kit.version[:1] == wanted]:
        remedy = say("build.choose_toolkit", folder=fitting[0].folder)
    if not (used and used.has_nvcc):
        return say("build.no_nvcc", remedy=remedy)
    if used.version[:1] != wanted:
        version = dotted(used.version)
        return say("build.other_cuda", used=version, folder=used.folder, cuda=cuda, remedy=remedy)
    first = on_path(machine, "nvcc")[:1]
    if first and (winner := first[0].resolve().parent.parent) != used.folder.resolve():
        return say("build.other_nvcc", winner=winner, folder=used.folder, remedy=remedy)
    return None


def build_obstacles(machine: Machine, installed: list[Toolkit]) -> list[Text]:
    """Lists what stands in the way of compiling an extension."""
    if not machine.torch.cuda:
        return [say("build.no_cuda")]
    used = next((describe(machine, folder) for folder in _named(machine)), None)
    found = [_nvcc_problem(machine, installed, used), _compiler_problem(machine, used)]
    # Without build isolation pip ignores the versions that the source asks for, and installs none.
    if not (setuptools := machine.release_of("setuptools")):
        found.append(say("build.no_setuptools"))
    elif setuptools < (70, 1) and "wheel" not in machine.packages:
        found.append(say("build.no_wheel"))
    return [text for text in found if text]


def findings(machine: Machine, installed: list[Toolkit]) -> Iterator[Finding]:
    """Reports variables that name no toolkit, and toolkits that lack their runtime."""
    for name in VARIABLES:
        if (value := machine.variable(name)) and not os.path.isdir(Path(value, "bin")):
            summary = say("build.bad_variable", variable=name, value=value)
            fix = say("build.bad_variable.fix")
            yield Finding("toolkit-variable", "info", summary, fix, subject=name)
    for kit in (each.folder for each in installed if machine.windows):
        if not any(kit.glob("bin/**/cudart64_*.dll")):  # CUDA 13 moved its DLLs into bin\x64
            yield Finding.of("build.no_cudart", "info", "toolkit-no-cudart", kit.name, folder=kit)


def build_readiness(machine: Machine, problems: list[Text]) -> Finding:
    """Says whether SageAttention 2 would compile here, and how to compile it."""
    summary = say("build.not_ready") if problems else say("build.ready")
    command = machine.pip("install", "--no-build-isolation", "--no-deps", ".")
    return Finding("build-readiness", "info", summary, say("build.how"), command, lines(*problems))
