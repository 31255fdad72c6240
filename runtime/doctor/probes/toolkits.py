"""Finds the CUDA toolkits on this machine."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path

from ...system import process
from . import releases
from .machine import Machine

TIME_LIMIT = 10.0
VARIABLES = ("CUDA_PATH", "CUDA_HOME")
UNIX_PARENTS = (Path("/usr/local"), Path("/opt"))


@dataclass(frozen=True)
class Toolkit:
    folder: Path
    version: tuple[int, ...]
    nvcc: Path | None


def program(machine: Machine, name: str) -> str:
    return f"{name}.exe" if machine.windows else name


def on_path(machine: Machine, name: str) -> list[Path]:
    """Every copy on PATH; the first is the one that runs."""
    entries = [entry.strip('"') for entry in machine.environ.get("PATH", "").split(os.pathsep)]
    places = [Path(entry, program(machine, name)) for entry in entries if entry]
    return [place for place in places if os.path.isfile(place)]


def _by_name(folder: Path) -> tuple[int, ...]:
    """As in v12.8 and cuda-12.8."""
    return releases.parse(folder.name.rpartition("-")[2])[:2]


def versioned_folders(machine: Machine) -> list[Path]:
    """Those of torch's CUDA major come first, nearest minor first: the newest is often wrong."""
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
    """The CUDA version in the answer of `nvcc --version` or `ptxas --version`."""
    return releases.parse(text.partition(", release ")[2])[:2]


def describe(machine: Machine, folder: Path) -> Toolkit:
    nvcc = folder / "bin" / program(machine, "nvcc")
    has_nvcc = os.path.isfile(nvcc)
    try:
        version = releases.parse(
            str(json.loads((folder / "version.json").read_bytes())["cuda"]["version"])
        )[:2]
    except (OSError, ValueError, LookupError, TypeError):
        answer = process.run_tool([nvcc, "--version"], TIME_LIMIT).output if has_nvcc else ""
        version = release(answer) or _by_name(folder)
    return Toolkit(folder, version, nvcc if has_nvcc else None)


def find(machine: Machine) -> list[Toolkit]:
    named = [Path(value) for value in map(machine.variable, VARIABLES) if value]
    by_path = [nvcc.resolve().parent.parent for nvcc in on_path(machine, "nvcc")]
    folders = [*versioned_folders(machine), *named, *by_path]
    unique = dict.fromkeys(folder.resolve() for folder in folders if os.path.isdir(folder / "bin"))
    return [describe(machine, folder) for folder in unique]
