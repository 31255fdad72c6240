"""Judges the builds of attention libraries, and offers SageAttention 2.

A failed import that no build's tags explain is for `import_rules` to judge.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...messages.message import Message, Text, say
from ..system.findings import Finding, Severity, sentences
from . import build_tags, releases, torch_checks, wheels
from .evidence import Evidence
from .imports import ENTRIES, KITCHEN, SAGE, Package
from .inventory import parse_release
from .machine import Machine

FIRST_WITH_FP8 = 89
GENERATIONS_WITH_OUR_KERNELS = (8, 9, 12)
BY_SCRIPT = say("package.by_script")


def removal(machine: Machine, name: str, distribution: str, has_script: bool) -> tuple[Text, str]:
    """Returns the fix and the command for a build that does not fit. The script replaces Sage."""
    if name == SAGE and has_script:
        return BY_SCRIPT, machine.script_command()
    instead: Text = say("start.needs_build")
    if name in ENTRIES and (name != SAGE or machine.arch > releases.TURING):
        instead = wheels.what_to_look_for(machine, name)
    fix = sentences(say("start.remove", package=distribution), instead)
    return fix, machine.pip("uninstall", "-y", distribution)


@dataclass(frozen=True)
class Check:
    """Judges one installed package."""

    machine: Machine  # with the torch that other advice will leave it with
    package: Package
    has_script: bool

    def _remove(self, kind: str, severity: Severity, summary: Text) -> Finding:
        package = self.package
        fix, command = removal(self.machine, package.name, package.distribution, self.has_script)
        if not package.distribution:
            fix, command = say("package.move", folder=package.shadow), ""
        detail = package.on_gpu or package.cause
        return Finding(kind, severity, summary, fix, command, detail, package.name)

    def _stub(self) -> Finding:
        machine, package = self.machine, self.package
        if package.name != "xformers" or parse_release(package.version) < (0, 0, 36):
            return self._remove("wheel-stub", "warning", say("package.stub", package=package.label))
        summary = say("package.lacks_mslk", package=package.label)
        if any(machine.release_of("mslk")) or machine.windows or not machine.torch.cuda:
            return self._remove("wheel-stub", "warning", summary)
        # PyPI's mslk is empty. The real one is in PyTorch's index, by CUDA version.
        index = f"{torch_checks.INDEX}/cu{machine.torch.cuda.replace('.', '')}"
        command = machine.pip("install", "--upgrade", "--no-deps", "mslk", "--index-url", index)
        fix = say("package.install_mslk")
        return Finding("wheel-stub", "warning", summary, fix, command, subject=package.name)

    def _fails_on_this_gpu(self) -> bool:
        """Tells whether xformers failed its call, or is known to end the process on an RTX 50."""
        if self.package.on_gpu is not None or self.package.name != "xformers":
            return bool(self.package.on_gpu)
        is_known = (0, 0, 30) <= parse_release(self.package.version) < (0, 0, 33)
        return is_known and self.machine.arch >= 100

    def finding(self, torch_changes: bool) -> Finding | None:
        """Returns what is wrong with its build, if anything is."""
        machine, package, name = self.machine, self.package, self.package.name
        tags = list(build_tags.judge(machine, package.build)) if package.links_torch else []
        misfits = [each for each in tags if each.fits is False]
        label, reasons = package.label, sentences(*(each.reason for each in misfits))
        if package.shadow and package.distribution:
            folder = package.shadow
            return Finding.of(
                "package.hidden", "error", "wheel-shadowed", name, folder=folder, package=name
            )
        if torch_changes and package.links_torch:  # it may fail now, and be right for the new one
            if any(each.tag == "torch" for each in tags) and not misfits:
                return None
            summary = say("package.not_for_new_torch", package=label, torch=machine.torch.version)
            return self._remove("wheel-mismatch", "warning", summary)
        if misfits and package.state in ("broken", "unknown"):
            summary = say("package.wrong_build", package=label, reasons=reasons)
            return self._remove("wheel-broken", "error", summary)
        if package.state == "stub" and name != KITCHEN:  # kitchen has other uses than attention
            return self._stub()
        if package.state == "unknown" and not machine.torch.error and package.cause:
            summary, fix = say("package.ran_out", package=label), say("package.free_memory")
            return Finding("unseen", "info", summary, fix, detail=package.cause, subject=name)
        if package.state == "working" and self._fails_on_this_gpu():
            gpu = max(machine.gpus, key=lambda each: each.arch).name
            summary = say("package.xformers_fails", package=label, gpu=gpu)
            return self._remove("wheel-mismatch", "error", summary)
        if not (misfits and machine.arch):
            return None
        summary = say("package.other_build", package=label, reasons=reasons)
        if any(each.tag == "GPU" for each in misfits):
            return self._remove("wheel-mismatch", "warning", summary)
        return Finding("wheel-mismatch", "info", summary, say("package.leave"), subject=name)


def _gain_of_sage(machine: Machine, evidence: Evidence) -> Message:
    """Says what Sage 2 would add. Before FP8, it uses the other kernels' instructions."""
    if machine.arch // 10 not in GENERATIONS_WITH_OUR_KERNELS and not evidence.has_kitchen(machine):
        return say("worth.sage_first")
    return say("worth.sage_fp8") if machine.arch >= FIRST_WITH_FP8 else say("worth.sage_same")


def offer_of_sage(
    machine: Machine, evidence: Evidence, no_script: Text | None
) -> Iterator[Finding]:
    """Offers SageAttention 2 where the GPU suits it and it is not installed."""
    sage = evidence.packages[SAGE]
    has_first = sage.state == "working" and parse_release(sage.version) < (2,)
    is_suited = machine.torch.cuda and machine.arch >= releases.TURING and not machine.torch.error
    if not (is_suited and (has_first or sage.state == "absent")):
        return
    state = say("package.sage_1") if has_first else say("package.no_sage")
    summary, fix, command = sentences(state, _gain_of_sage(machine, evidence)), no_script, ""
    if has_first and not machine.windows:
        fix = say("package.compile_sage_2")
    elif not fix:
        fix, command = BY_SCRIPT, machine.script_command()
        summary = sentences(summary, "" if machine.windows else say("package.only_sage_1"))
    yield Finding("sage-2-absent", "info", summary, fix, command)
