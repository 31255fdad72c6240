"""Runs every check. The node, the sidebar and the command all show this one result."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...messages.message import say
from ..system.findings import Finding, sentences
from ..system.settings import VERSION
from ..system.storage import read_text
from . import launch_flags, package_checks, ptxas, releases, toolkits, torch_checks, triton_checks
from .evidence import Evidence, gather
from .import_rules import Advisor
from .imports import ENTRIES, KITCHEN, SAGE, Package
from .installer import planning
from .inventory import dotted, parse_release
from .machine import Machine
from .package_checks import Check
from .startup_checks import Diagnosis

OFFERS = ("sage-2-absent",)  # the findings that only offer more speed
_WHERE_TO_PASTE = {
    "cmd": say("paste.cmd"),
    "PowerShell": say("paste.powershell"),
    "sh": say("paste.sh"),
}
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
OLDEST_COMFYUI = "0.3.64"
_WORKAROUNDS = re.compile(r"enable_cudnn_sdp\(\s*False|TRITON_PTXAS|sageattn|CUDNN_SDPA_ENABLED")


@dataclass(frozen=True)
class Examination:
    """The machine, the evidence, and what the report says of them."""

    machine: Machine
    environment: dict[str, Any]
    findings: list[Finding]
    evidence: Evidence


def _versions(machine: Machine) -> dict[str, Any]:
    torch = machine.torch
    return {
        "attention_router": VERSION,
        "comfyui": machine.comfyui_version(),
        "python": dotted(machine.python),
        "executable": machine.executable,
        "platform": machine.platform,
        "shell": machine.shell,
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
    return replace(
        finding,
        fix=sentences(finding.fix, _WHERE_TO_PASTE[machine.shell]),
        shell=machine.shell,
        offers_script=finding.command == machine.script_command(),
        offers_triton_script=finding.command == machine.script_command(triton_only=True),
    )


def _of_triton(
    machine: Machine, planned: Machine, evidence: Evidence, diagnosis: Diagnosis
) -> list[Finding]:
    changes, is_needed = planned.torch != machine.torch, diagnosis.blames("triton")
    is_explained = "triton" in diagnosis.explained and evidence.triton.failed == "import"
    if machine.other_vendor or is_explained or not (evidence.slots or is_needed):
        return []
    if not evidence.slots:
        has_script = not planning.refusal(machine, evidence, triton_only=True)
        return triton_checks.of_missing(planned, evidence, changes, has_script)
    found = triton_checks.of_installed(planned, evidence, changes)
    if is_needed or evidence.triton_breaks_torch or evidence.packages[SAGE].state != "absent":
        return list(found)
    return list(map(triton_checks.if_unneeded, found))


def advise(machine: Machine, evidence: Evidence) -> list[Finding]:
    """Judges the evidence, and returns the findings on imports, torch, Triton, packages and flags.

    Where torch has to change, all else is judged against the new one, so one look is enough.
    """
    packages = [each for each in evidence.packages.values() if each.state != "absent"]
    if evidence.packages[KITCHEN].state == "broken":
        machine = replace(machine, oldest_torch=(2, 7))  # which ComfyUI's comfy-kitchen asks for
    no_script = planning.refusal(machine, evidence)
    new_torch = None if machine.torch.ran_out else torch_checks.replacement(machine)
    planned = replace(machine, torch=new_torch or machine.torch)
    # Compiled packages care for torch's release and its CUDA's major version, and nothing else.
    before, after = ((t.series, t.cuda_series[:1]) for t in (machine.torch, planned.torch))

    diagnosis = Diagnosis(Advisor(planned, no_script, new_torch is not None), evidence)
    by_module = {
        "torch": list(torch_checks.findings(machine, "torch" in diagnosis.explained)),
        "triton": _of_triton(machine, planned, evidence, diagnosis),
    }
    for package in packages:
        if finding := Check(planned, package, not no_script).finding(before != after):
            by_module[package.name] = [finding]
    pairs = [(name, finding) for name, each in by_module.items() for finding in each]
    problems = {name: finding for name, finding in pairs[::-1] if finding.severity != "info"}
    tied = [each.name for each in packages if each.links_torch or each.name == KITCHEN]
    cures = (
        dict.fromkeys(tied, problems["torch"]) if before != after and "torch" in problems else {}
    )
    found = [
        *diagnosis.findings(cures | problems, problems),
        *(finding for _, finding in pairs),
        *triton_checks.about_to_break(planned, evidence, before != after),
        *package_checks.offer_of_sage(planned, evidence, no_script),
    ]

    commands = {finding.command for finding in found}
    working = [p.name for p in packages if p.state in ("working", "unknown")]
    removed = [
        p.name for p in packages if machine.pip("uninstall", "-y", p.distribution) in commands
    ]
    found += launch_flags.findings(machine.launch, working, removed)
    return [_with_its_shell(machine, finding) for finding in found]


def _ops_is_edited(source: str) -> bool:
    code = "\n".join(line.partition("#")[0] for line in source.splitlines())
    # Every supported release names cuDNN wherever it has the list.
    dropped_cudnn = "SDPA_BACKEND_PRIORITY" in code and "CUDNN_ATTENTION" not in code
    return dropped_cudnn or bool(_WORKAROUNDS.search(code))


def hand_edits(machine: Machine) -> Iterator[Finding]:
    """Reports edits to ComfyUI and SageAttention that the router makes needless."""
    ops = machine.comfyui / "comfy" / "ops.py" if machine.comfyui else None
    if ops and _ops_is_edited(read_text(ops)):
        words = ["git", "-C", str(machine.comfyui), "checkout", "--", "comfy/ops.py"]
        fix = say("edited.restore")
        command = machine.command(*words)
        # The portable build has a repository, but no git.
        if not (toolkits.on_path(machine, "git") and (ops.parents[1] / ".git").exists()):
            fix, command = say("edited.download"), ""
        yield Finding.of(
            "edited.ops", "info", "hand-patch", "ops", path=ops, fix=fix, command=command
        )
    if (sage := machine.inventory.get(SAGE)) and (core := sage.site / SAGE / "core.py").is_file():
        if core in sage.damage():
            yield Finding.of("edited.sage", "warning", "hand-patch", "sage", path=core)


def examine(machine: Machine, chosen: list[ptxas.Slot] | None = None) -> Examination:
    """Probes and judges a machine. `chosen` is the ptxas in force, if the router has set one."""
    evidence, kits = gather(machine, chosen), toolkits.find(machine)
    obstacles = toolkits.build_obstacles(machine, kits)
    others, comfyui = list(hand_edits(machine)), machine.comfyui_version()
    if () < parse_release(comfyui) < parse_release(OLDEST_COMFYUI):
        summary = say("comfyui.old", comfyui=comfyui, oldest=OLDEST_COMFYUI)
        others.append(Finding("comfyui-old", "warning", summary, say("comfyui.update")))
    if not machine.other_vendor:
        others += toolkits.findings(machine, kits)
    suits_sage_2 = machine.torch.cuda and machine.arch > releases.TURING
    if suits_sage_2 and machine.release_of(SAGE) < (2,) and not releases.windows_wheel(machine):
        others.append(toolkits.build_readiness(machine, obstacles))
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
    return Examination(machine, environment, found, evidence)
