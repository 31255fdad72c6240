"""Runs every check. The node, the sidebar and the command all show this one result."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...messages.message import Text, say
from ..system.findings import Finding, Severity, lines, sentences
from ..system.paths import PACK
from ..system.settings import VERSION
from ..system.storage import read_text
from . import builds, import_rules, library_checks, ptxas, toolkits, torch_checks
from .import_rules import TORCHES, Advisor, Cause, ImportFailure
from .installer import planning
from .inventory import dotted, module_in, normalize, parse_release
from .library_checks import Check
from .machine import Machine
from .probes import COMPILER, ENTRIES, KITCHEN, LIBRARIES, SAGE, Evidence, Package, gather
from .tracebacks import Trace


class Diagnosis:
    """The causes of every failed import: of ComfyUI, of its packs, and of the doctor's probes."""

    def __init__(self, advisor: Advisor, evidence: Evidence) -> None:
        self._advisor, self._machine, self._startup = advisor, advisor.machine, evidence.startup
        self._by_key: dict[str, list[tuple[ImportFailure, Cause]]] = defaultdict(list)
        self._is_stopped_by_other = False
        self.explained: set[str] = set()  # modules that their own checks must not blame
        for trace in self._startup.traces:
            failure = ImportFailure(self._machine, self._startup, trace)
            if failure.is_about_attention():
                self._add(failure)
            elif not trace.subject and not self._startup.starts_alone:
                self._is_stopped_by_other = True
        torch = self._machine.torch
        probes = {x.name: x.trace for x in evidence.packages.values() if x.state == "broken"}
        probes.pop(COMPILER, None)  # Triton's own check tells of that
        if torch.error and not torch.ran_out:
            probes["torch"] = torch.trace or Trace("", torch.error)
        for name, found in probes.items():
            failure = ImportFailure(self._machine, self._startup, found or Trace("", ""), name)
            if name in ("torch", *LIBRARIES) or failure.is_about_attention():
                self._add(failure)

    def _add(self, failure: ImportFailure) -> None:
        cause = import_rules.cause_of(failure, self._advisor)
        self._by_key[cause.key].append((failure, cause))
        if cause.overrules:
            self.explained |= {cause.module, failure.probed}
        elif failure.probed == "torch" and cause.module not in ("", "torch"):
            self.explained.add("torch")

    def blames(self, module: str) -> bool:
        """Tells whether some import fails for want of this module, or inside it."""
        return any(cause.module == module for each in self._by_key.values() for _, cause in each)

    def _effects(self, failures: list[ImportFailure]) -> tuple[Text, Severity]:
        """Says what these failures stop."""
        startup, told = self._startup, list[Text]()
        subjects = [each.trace.subject for each in failures if not each.probed]
        is_fatal = "" in subjects or any(
            x.probed == "torch" if x.probed else x.trace.is_crash for x in failures
        )
        if "" in subjects and startup.starts_alone:  # only older records tell of this
            told.append(say("start.last_failed"))
        elif is_fatal:
            told.append(say("start.comfyui_fails"))
        failed = [Path(x) for x in subjects if x and x not in startup.foreseen]
        # A pack's prestartup script goes by the pack's folder and its own name.
        if names := [x.relative_to(Path(startup.pack_of(x) or x).parent) for x in failed]:
            told.append(say("start.packs_failed", packs=names))
        if likely := [Path(x).name for x in subjects if x in startup.foreseen]:
            told.append(say("start.packs_may_fail", packs=likely))
        if not subjects:
            told.append(say("start.packages_fail", packages=[each.probed for each in failures]))
        is_a_library = not subjects and any(each.probed in LIBRARIES for each in failures)
        return sentences(*told), "error" if is_fatal or is_a_library else "warning"

    def findings(self, cures: Mapping[str, Finding], faulty: Collection[str]) -> Iterator[Finding]:
        """Reports each cause.

        `cures` are other findings, by the module that each mends. `faulty` have one of their own.
        """
        for found in self._by_key.values():
            # What stops ComfyUI itself is the one to quote.
            failure, cause = min(found, key=lambda x: (bool(x[0].probed), bool(x[0].trace.subject)))
            effects, severity = self._effects([failure for failure, _ in found])
            cure = None if cause.overrules else cures.get(cause.module)
            if failure.probed and not cause.overrules and (cure or failure.probed in faulty):
                continue  # that finding says it all
            if cure:
                cause = cause._replace(fix=say("start.follow", problem=cure.summary), command="")
            summary, detail = sentences(effects, cause.text), failure.trace.error
            yield Finding("start", severity, summary, cause.fix, cause.command, detail, cause.key)
        yield from self._unseen()
        if self._machine.comfyui:
            yield from self._latent()

    def _unseen(self) -> Iterator[Finding]:
        startup = self._startup
        if python := startup.other_python:
            command = replace(self._machine, executable=python).python_command(str(PACK), "doctor")
            finding = Finding.of("start.other_python", "warning", "other-python", python=python)
            yield replace(finding, command=command)
        if startup.cut_short:
            summary, fix = say("start.cut_short"), say("package.free_memory")
            yield Finding("unseen", "info", summary, fix, detail=startup.cut_short, subject="start")
        elif self._is_stopped_by_other:
            yield Finding.of("start.stopped_by_other", "info", "unseen", "start")
        traced = [trace.subject for trace in startup.traces]
        unrun = [pack for pack in startup.foreseen if os.path.isdir(pack) and pack not in traced]
        if startup.is_unheard:
            yield Finding.of("start.unheard", "info", "unseen", "packs")
        elif unrun and "" not in traced:
            yield Finding.of("start.packs_unseen", "info", "unseen", "packs", count=len(unrun))

    def _latent(self) -> Iterator[Finding]:
        """Reports what has stopped nothing so far."""
        inventory = self._machine.inventory
        kitchen = self._machine.requirements.get(normalize(KITCHEN))
        if kitchen and inventory.lags(kitchen) and "requirements" not in self._by_key:
            severity: Severity = "warning" if inventory.get(KITCHEN) else "info"
            cause = self._advisor.requirements(kitchen)
            yield Finding(
                "start", severity, cause.text, cause.fix, cause.command, subject=cause.key
            )
        # pip sets a folder aside by writing ~ over its first letter.
        names = {name[1:] for name in (*TORCHES, *LIBRARIES, "triton_windows")}
        aside = [x for x in inventory.entries if x.name[0] == "~" and module_in(x)[1:] in names]
        if aside:
            detail = lines(*map(str, sorted(aside)))
            yield Finding.of("start.set_aside", "info", "pip-leftovers", detail=detail)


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
        return library_checks.missing_triton(planned, evidence, changes, has_script)
    found = library_checks.installed_triton(planned, evidence, changes)
    if is_needed or evidence.triton_breaks_torch or evidence.packages[SAGE].state != "absent":
        return list(found)
    return list(map(library_checks.if_unneeded, found))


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
        *library_checks.about_to_break(planned, evidence, before != after),
        *library_checks.offer_of_sage(planned, evidence, no_script),
    ]

    commands = {finding.command for finding in found}
    working = [p.name for p in packages if p.state in ("working", "unknown")]
    removed = [
        p.name for p in packages if machine.pip("uninstall", "-y", p.distribution) in commands
    ]
    found += library_checks.blocking_flags(machine.launch, working, removed)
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
        if sage.is_edited(f"{SAGE}/core.py"):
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
    suits_sage_2 = machine.torch.cuda and machine.arch > builds.TURING
    if suits_sage_2 and machine.release_of(SAGE) < (2,) and not builds.windows_wheel(machine):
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
