"""Runs every check. The node, the sidebar and the command all show this one result."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ..system.findings import Finding
from ..system.names import VERSION
from . import (
    building,
    hand_patches,
    imports,
    ptxas,
    shell,
    toolkits,
    triton_causes,
    triton_stages,
    versions,
    wheels,
)
from .machine import Machine, dotted


@dataclass(frozen=True)
class Examination:
    machine: Machine
    environment: dict[str, Any]
    findings: list[Finding]
    ptxas: list[ptxas.Slot]


def _versions(machine: Machine) -> dict[str, Any]:
    torch = machine.torch
    return {
        "attention_router": VERSION,
        "comfyui": machine.comfyui_version(),
        "python": dotted(machine.python),
        "executable": machine.executable,
        "platform": machine.platform,
        "shell": shell.name(machine.windows, machine.environ),
        "gpus": [{"name": gpu.name, "arch": f"sm{gpu.arch}"} for gpu in machine.gpus],
        "driver": machine.driver,
        "driver_cuda": dotted(machine.driver_cuda) if machine.driver_cuda else None,
        "torch": torch.version,
        "torch_cuda": torch.cuda,
        "torch_kernels": list(torch.kernels_for),
        "torch_flash": torch.has_flash,
        "cudnn": torch.cudnn,
        "triton": machine.triton,
        "comfy_kitchen": machine.packages.get("comfy-kitchen"),
    }


def examine(machine: Machine, chosen: list[ptxas.Slot] | None = None) -> Examination:
    """`chosen` is the ptxas in force, where the router has set one."""
    slots = ptxas.choose(machine) if chosen is None else chosen
    packages = [] if machine.torch.error else list(imports.ENTRIES)  # they would only echo torch
    with ThreadPoolExecutor() as pool:
        staged = pool.submit(triton_stages.run, machine, ptxas.variables(slots)) if slots else None
        states = dict(zip(packages, pool.map(imports.probe, packages), strict=True))
        progress = staged.result() if staged else triton_stages.Progress()
    kits = toolkits.find(machine)
    obstacles = building.obstacles(machine, kits)
    found = [*versions.findings(machine), *ptxas.findings(machine, slots)]
    if staged and not (progress.failed == "ptxas" and any(slot.path is None for slot in slots)):
        found += triton_causes.findings(machine, progress)
    found += [*wheels.findings(machine, states), *building.toolkit_findings(machine, kits)]
    found += hand_patches.findings(machine)
    if wheels.wants_sage_2(machine):
        found.append(building.readiness(machine, obstacles))
    environment = {
        **_versions(machine),
        "triton_stages": {"passed": list(progress.passed), "failed": progress.failed},
        "wheels": [
            {"name": name, "state": state, "version": machine.packages.get(name)}
            for name, (state, _) in states.items()
        ],
        "toolkits": [{"folder": str(kit.folder), "version": dotted(kit.version)} for kit in kits],
        "nvcc": next(map(str, toolkits.on_path(machine, "nvcc")), None),
        "cuda_home": machine.variable("CUDA_HOME") or None,
        "cuda_path": machine.variable("CUDA_PATH") or None,
        "build_obstacles": obstacles,
    }
    return Examination(machine, environment, found, slots)
