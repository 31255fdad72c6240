"""Runs every check. The node, the sidebar and the command all show this one result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...messages.message import say
from ..system.findings import Finding, sentences
from ..system.names import VERSION
from .advice import (
    building,
    hand_patches,
    launch_flags,
    old_comfyui,
    package_faults,
    start_faults,
    torch_faults,
    triton_faults,
)
from .installer import planning
from .probes import shell, toolkits
from .probes.evidence import Evidence, gather
from .probes.imports import ENTRIES, Package
from .probes.machine import Machine
from .probes.releases import dotted
from .start.scene import Setting
from .triton import cache, ptxas, versions
from .wheels import sage_releases

# In English these read as the report's documented values.
_STATES = {
    "absent": say("environment.absent"),
    "broken": say("environment.broken"),
    "stub": say("environment.stub"),
    "working": say("environment.working"),
    "unknown": say("environment.unknown"),
}
_STAGES = {
    "import": say("environment.import"),
    "C helper": say("environment.c_helper"),
    "ptxas": "ptxas",
    "launch": say("environment.launch"),
}


@dataclass(frozen=True)
class Examination:
    machine: Machine
    environment: dict[str, Any]
    findings: list[Finding]
    ptxas: list[ptxas.Slot]
    evidence: Evidence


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


def _packages(tried: Mapping[str, Package]) -> dict[str, Any]:
    def entry(package: Package, state: str) -> dict[str, Any]:
        return {"name": package.name, "state": _STATES[state], "version": package.version or None}

    others = [p for p in tried.values() if p.name not in ENTRIES and p.state != "absent"]
    return {
        "wheels": [entry(p, p.state) for p in tried.values() if p.name in ENTRIES],
        # Whether comfy-kitchen has attention for this GPU is told among the backends.
        "other_packages": [entry(p, "working" if p.state == "stub" else p.state) for p in others],
    }


def _with_its_shell(machine: Machine, finding: Finding) -> Finding:
    if not finding.command:
        return finding
    name = shell.name(machine.windows, machine.environ)
    return replace(finding, fix=sentences(finding.fix, shell.WHERE_TO_PASTE[name]), shell=name)


def advise(machine: Machine, evidence: Evidence) -> list[Finding]:
    """Where torch has to change, all else is judged against the new one, so one look is enough."""
    if evidence.packages[package_faults.KITCHEN].state == "broken":
        machine = replace(machine, oldest_torch=(2, 7))  # which ComfyUI's comfy-kitchen asks for
    no_script = planning.refusal(machine, evidence)
    adds_triton = planning.refusal(machine, evidence, triton_only=True) is None
    new_torch = None if machine.torch.ran_out else torch_faults.replacement(machine)
    planned, changes = replace(machine, torch=new_torch or machine.torch), new_torch is not None
    # Compiled packages care for torch's release and its CUDA's major version, and nothing else.
    before, after = ((t.series, t.cuda_series[:1]) for t in (machine.torch, planned.torch))
    found = [
        *torch_faults.findings(machine),
        *triton_faults.findings(planned, evidence, changes, has_script=adds_triton),
        *package_faults.findings(planned, evidence, before != after, no_script),
    ]
    refusal = partial(planning.refusal, machine, evidence)
    setting = Setting(machine, evidence.start, refusal, changes)
    found = start_faults.amend(setting, evidence, found)
    commands = {finding.command for finding in found}
    removed = [
        n for n, p in evidence.packages.items() if package_faults.removal(machine, p) in commands
    ]
    found += launch_flags.findings(machine.launch, evidence.packages, removed)
    return [_with_its_shell(machine, finding) for finding in found]


def _would_compile_sage(machine: Machine) -> bool:
    suited = machine.torch.cuda and machine.arch > versions.TURING
    lacks_it = machine.release_of("sageattention") < (2,)
    return bool(suited and lacks_it and not sage_releases.windows_wheel(machine))


def examine(machine: Machine, chosen: list[ptxas.Slot] | None = None) -> Examination:
    """`chosen` is the ptxas in force, where the router has set one."""
    evidence, kits = gather(machine, chosen), toolkits.find(machine)
    obstacles = building.obstacles(machine, kits)
    others = [*old_comfyui.findings(machine), *hand_patches.findings(machine)]
    if evidence.slots and triton_faults.is_in_use(machine):
        others += cache.findings(machine)
    if not machine.other_vendor:
        others += building.toolkit_findings(machine, kits)
    if _would_compile_sage(machine):
        others.append(building.readiness(machine, obstacles))
    found = advise(machine, evidence) + [_with_its_shell(machine, finding) for finding in others]
    environment = {
        **_versions(machine),
        "triton_stages": {
            "passed": [_STAGES[name] for name in evidence.triton.passed],
            "failed": _STAGES.get(evidence.triton.failed or ""),
        },
        **_packages({} if machine.torch.error else evidence.packages),
        "toolkits": [{"folder": str(kit.folder), "version": dotted(kit.version)} for kit in kits],
        "nvcc": next(map(str, toolkits.on_path(machine, "nvcc")), None),
        "cuda_home": machine.variable("CUDA_HOME") or None,
        "cuda_path": machine.variable("CUDA_PATH") or None,
        "build_obstacles": obstacles,
    }
    return Examination(machine, environment, found, evidence.slots, evidence)
