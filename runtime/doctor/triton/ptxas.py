"""Chooses a ptxas that runs, that this Triton accepts and that knows the GPU."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ....kernels import installed
from ...system import process
from ...system.findings import Finding
from ..probes import toolkits
from ..probes.machine import Machine, dotted, numbers

TIME_LIMIT = 5.0
PLAIN = "TRITON_PTXAS_PATH"
# From 3.4, triton-windows builds the variable's name from the program's, ".exe" included.
DOTTED = "TRITON_PTXAS.EXE_PATH"
BUNDLED = "bundled with Triton"
_EMPTY_KERNEL = ".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry probe() { ret; }\n"


@dataclass(frozen=True)
class Rejection:
    path: str
    source: str
    reason: str


@dataclass
class Slot:
    """One ptxas that Triton looks up. Some releases have a second one for newer GPUs."""

    program: str
    variables: tuple[str, ...]
    archs: tuple[int, ...]
    path: str | None = None
    source: str | None = None
    version: str | None = None
    rejected: list[Rejection] = field(default_factory=list)


def _second_slot(machine: Machine) -> tuple[int, tuple[str, ...]] | None:
    """The first architecture that goes to ptxas-blackwell, and that program's variables."""
    triton, name = numbers(machine.triton), "TRITON_PTXAS_BLACKWELL_PATH"
    if triton >= (3, 9):
        return 90, (name, "TRITON_PTXAS_BLACKWELL.EXE_PATH") if machine.windows else (name,)
    if machine.windows:
        return None
    if triton == (3, 3):
        return 100, ("TRITON_PTXAS-BLACKWELL_PATH",)
    return (100, (name,)) if triton >= (3, 6) else None


def _slots(machine: Machine) -> list[Slot]:
    archs = tuple(sorted({gpu.arch for gpu in machine.gpus}))
    variables = (
        (DOTTED, PLAIN) if machine.windows and numbers(machine.triton) >= (3, 4) else (PLAIN,)
    )
    second = _second_slot(machine)
    if second is None or not archs or archs[-1] < second[0]:
        return [Slot("ptxas", variables, archs)]
    older = tuple(arch for arch in archs if arch < second[0])
    return [
        Slot("ptxas", variables, older),
        Slot("ptxas-blackwell", second[1], archs[len(older) :]),
    ]


def _candidates(machine: Machine, slot: Slot, triton: Path | None) -> Iterator[tuple[Path, str]]:
    name = toolkits.program(machine, "ptxas")
    for variable in dict.fromkeys((*slot.variables, PLAIN)):
        if value := machine.variable(variable):
            inside = [Path(value, name), Path(value, "bin", name)]  # people often name the folder
            yield next(filter(os.path.isfile, inside), Path(value)), variable
    if triton:
        tools = triton / "backends" / "nvidia" / "bin"
        own = tools / toolkits.program(machine, slot.program)
        yield own if os.path.isfile(own) else tools / name, BUNDLED
    for variable in toolkits.VARIABLES:
        if value := machine.variable(variable):
            yield Path(value, "bin", name), variable
    for folder in toolkits.versioned_folders(machine):
        yield folder / "bin" / name, "CUDA toolkit"
    if triton:
        for pattern in (f"nvidia/*/bin/{name}", f"torch/bin/{name}"):
            yield from ((path, "pip package") for path in sorted(triton.parent.glob(pattern)))
    yield from ((path, "PATH") for path in toolkits.on_path(machine, "ptxas"))


def _assembly_problem(path: Path, arch: int) -> str | None:
    with tempfile.TemporaryDirectory(prefix="ar", ignore_cleanup_errors=True) as folder:
        source = Path(folder, "probe.ptx")
        source.write_text(_EMPTY_KERNEL)
        command: list[str | Path] = [
            path,
            f"-arch=sm_{arch}",
            source,
            "-o",
            Path(folder, "probe.o"),
        ]
        outcome = process.run_tool(command, TIME_LIMIT)
    if outcome.ok:
        return None
    if "is not defined" in outcome.output:
        return f"it does not know this GPU (sm_{arch} is not defined)"
    return f"asked to compile for sm_{arch}, it {outcome.ending}: {outcome.output[-200:]}"


def _trial(machine: Machine, slot: Slot, path: Path) -> tuple[tuple[int, ...], str | None]:
    """Its CUDA version, and what rules it out."""
    if not os.path.isfile(path):
        return (), "it is a folder with no ptxas in it" if os.path.isdir(path) else "it is missing"
    outcome = process.run_tool([path, "--version"], TIME_LIMIT)
    version = toolkits.release(outcome.output)
    if not outcome.ok:
        return (), f"it {outcome.ending}"
    if not version or "ptxas" not in outcome.output:
        return (), "it does not answer as ptxas does"
    named = f"it is from CUDA {dotted(version)}"
    if version[0] >= 13 and () < numbers(machine.triton) <= (3, 4):
        return version, f"{named}, which Triton {machine.triton} rejects"
    if machine.driver_cuda and version[0] > machine.driver_cuda[0]:
        return version, f"{named}, and the driver supports only {dotted(machine.driver_cuda)}"
    problem = next(filter(None, (_assembly_problem(path, arch) for arch in slot.archs)), None)
    return version, problem and f"{named}, and {problem}"


def choose(machine: Machine, triton: Path | None = None) -> list[Slot]:
    """Empty where there is no Triton for NVIDIA to serve."""
    triton = triton or installed.location("triton")
    slots = _slots(machine) if triton and not machine.other_vendor else []
    for slot in slots:
        tried = set()
        for path, source in _candidates(machine, slot, triton):
            if (real := os.path.normcase(os.path.realpath(path))) in tried:
                continue
            tried.add(real)
            version, problem = _trial(machine, slot, path)
            if problem is None:
                slot.path, slot.source, slot.version = (
                    os.path.abspath(path),
                    source,
                    dotted(version),
                )
                break
            slot.rejected.append(Rejection(str(path), source, problem))
    return slots


def _value(slot: Slot) -> str | None:
    if slot.path is None or slot.path.isascii():
        return slot.path
    if slot.source == BUNDLED and not slot.rejected:
        return None  # Triton finds it alone, and might not be able to read the variable
    return process.for_a_variable(slot.path)


def variables(slots: list[Slot]) -> dict[str, str]:
    return {name: value for slot in slots if (value := _value(slot)) for name in slot.variables}


def status(slots: list[Slot]) -> list[dict[str, Any]]:
    return [
        {**asdict(slot), "variables": list(slot.variables), "archs": list(slot.archs)}
        for slot in slots
    ]


def findings(machine: Machine, slots: list[Slot]) -> Iterator[Finding]:
    for slot in slots:
        detail = "\n".join(f"{r.path} ({r.source}): {r.reason}" for r in slot.rejected)
        if slot.path is None:
            yield Finding(
                f"ptxas-none:{slot.program}",
                "error" if machine.gpus else "warning",
                "No ptxas works here, so Triton cannot compile and SageAttention cannot run.",
                "Install one with this command, then restart ComfyUI.",
                machine.pip("install", "--upgrade", "nvidia-cuda-nvcc-cu12"),
                detail,
            )
        elif slot.rejected:
            first = slot.rejected[0]
            summary = (
                f"Triton cannot use {first.path}, so it was replaced by {slot.path} "
                f"(CUDA {slot.version})."
            )
            fix = "Nothing is needed."
            yield Finding(f"ptxas-replaced:{slot.program}", "info", summary, fix, detail=detail)
