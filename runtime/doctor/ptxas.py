"""Chooses a ptxas that runs, that this Triton accepts and that knows the GPU."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...kernels import installed
from ...messages.message import Text, say
from ..system import process
from ..system.findings import Finding, Severity, lines
from . import toolkits
from .inventory import dotted
from .machine import Machine

TIME_LIMIT = 5.0
PLAIN = "TRITON_PTXAS_PATH"
# From 3.4, triton-windows builds the variable's name from the program's, ".exe" included.
DOTTED = "TRITON_PTXAS.EXE_PATH"
BUNDLED = say("ptxas.bundled")
_EMPTY_KERNEL = ".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry probe() { ret; }\n"


@dataclass(frozen=True)
class Rejection:
    """A ptxas that was passed over, with where it was found and why."""

    path: str
    source: Text
    reason: Text


@dataclass
class Slot:
    """One ptxas that Triton looks up. Some releases have a second one for newer GPUs."""

    program: str
    variables: tuple[str, ...]
    archs: tuple[int, ...]
    path: str | None = None
    source: Text | None = None
    version: str | None = None
    rejected: list[Rejection] = field(default_factory=list)


def _second_slot(machine: Machine) -> tuple[int, tuple[str, ...]] | None:
    """Returns the first architecture that goes to ptxas-blackwell, and its variables."""
    triton, name = machine.triton_series, "TRITON_PTXAS_BLACKWELL_PATH"
    if triton >= (3, 9):
        return 90, (name, "TRITON_PTXAS_BLACKWELL.EXE_PATH") if machine.windows else (name,)
    if machine.windows:
        return None
    if triton == (3, 3):
        return 100, ("TRITON_PTXAS-BLACKWELL_PATH",)
    return (100, (name,)) if triton >= (3, 6) else None


def _slots(machine: Machine) -> list[Slot]:
    archs = tuple(sorted({gpu.arch for gpu in machine.gpus}))
    variables = (DOTTED, PLAIN) if machine.windows and machine.triton_series >= (3, 4) else (PLAIN,)
    second = _second_slot(machine)
    if second is None or not archs or archs[-1] < second[0]:
        return [Slot("ptxas", variables, archs)]
    older = tuple(arch for arch in archs if arch < second[0])
    return [
        Slot("ptxas", variables, older),
        Slot("ptxas-blackwell", second[1], archs[len(older) :]),
    ]


def _candidates(machine: Machine, slot: Slot, triton: Path | None) -> Iterator[tuple[Path, Text]]:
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
        yield folder / "bin" / name, say("ptxas.from_toolkit")
    if triton:
        for pattern in (f"nvidia/*/bin/{name}", f"torch/bin/{name}"):
            for path in sorted(triton.parent.glob(pattern)):
                yield path, say("ptxas.from_pip")
    yield from ((path, "PATH") for path in toolkits.on_path(machine, "ptxas"))


def _assembly_problem(path: Path, arch: int) -> Text | None:
    with tempfile.TemporaryDirectory(prefix="ar", ignore_cleanup_errors=True) as folder:
        source = Path(folder, "probe.ptx")
        source.write_text(_EMPTY_KERNEL)
        options = [f"-arch=sm_{arch}", "-o", os.path.join(folder, "probe.o")]
        outcome = process.run_tool([path, *options, source], TIME_LIMIT)
    if outcome.ok:
        return None
    if "is not defined" in outcome.output:
        return say("ptxas.unknown_gpu", arch=arch)
    return say(
        "ptxas.cannot_compile", arch=arch, ending=outcome.ending, printed=outcome.output[-200:]
    )


def _validate(machine: Machine, slot: Slot, path: Path) -> tuple[str, Text | None]:
    """Runs a ptxas, and returns its CUDA version and what rules it out, if anything."""
    if not os.path.isfile(path):
        return "", say("ptxas.folder") if os.path.isdir(path) else say("ptxas.missing")
    outcome = process.run_tool([path, "--version"], TIME_LIMIT)
    version = toolkits.release(outcome.output)
    if not outcome.ok:
        return "", say("ptxas.ended", ending=outcome.ending)
    if not version or "ptxas" not in outcome.output:
        return "", say("ptxas.wrong_answer")
    cuda = dotted(version)
    if version[0] >= 13 and () < machine.triton_series <= (3, 4):
        return cuda, say("ptxas.too_new_for_triton", cuda=cuda, triton=machine.triton)
    if machine.driver_cuda and version[0] > machine.driver_cuda[0]:
        return cuda, say(
            "ptxas.too_new_for_driver", cuda=cuda, supported=dotted(machine.driver_cuda)
        )
    problem = next(filter(None, (_assembly_problem(path, arch) for arch in slot.archs)), None)
    return cuda, problem and say("ptxas.unfit", cuda=cuda, problem=problem)


def choose(machine: Machine, triton: Path | None = None) -> list[Slot]:
    """Fills each slot with the first ptxas that works. Without Triton for NVIDIA there are none."""
    triton = triton or installed.location("triton")
    slots = _slots(machine) if triton and not machine.other_vendor else []
    for slot in slots:
        tried = set()
        for path, source in _candidates(machine, slot, triton):
            if (real := os.path.normcase(os.path.realpath(path))) in tried:
                continue
            tried.add(real)
            version, problem = _validate(machine, slot, path)
            if problem is None:
                slot.path, slot.source, slot.version = os.path.abspath(path), source, version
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
    """Returns the environment variables that point Triton at the chosen programs."""
    return {name: value for slot in slots if (value := _value(slot)) for name in slot.variables}


def findings(machine: Machine, slots: list[Slot]) -> Iterator[Finding]:
    """Reports each slot that has no working ptxas, or another than Triton would take."""
    for slot in slots:
        rejected = (
            say("ptxas.rejected", path=r.path, source=r.source, reason=r.reason)
            for r in slot.rejected
        )
        name, detail = slot.program, lines(*rejected)
        if slot.path is None:
            severity: Severity = "error" if machine.gpus else "warning"
            pip = machine.pip("install", "--upgrade", "nvidia-cuda-nvcc-cu12")
            yield Finding.of("ptxas.none", severity, "ptxas-none", name, command=pip, detail=detail)
        elif slot.rejected:
            first, fix = slot.rejected[0].path, say("doctor.nothing_needed")
            summary = say("ptxas.replaced", rejected=first, chosen=slot.path, cuda=slot.version)
            yield Finding("ptxas-replaced", "info", summary, fix, detail=detail, subject=name)
