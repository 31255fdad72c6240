"""Explains each package that does not import, or will not once the other advice is followed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...system.findings import Finding, Severity
from ...system.paths import PACK
from ..probes import inventory
from ..probes.evidence import Evidence
from ..probes.imports import ENTRIES, Package, lacks_triton
from ..probes.launchers import PACKAGE_OF_FLAG
from ..probes.machine import Machine, numbers
from ..triton import versions
from ..wheels import build_tags, filenames
from . import torch_faults, triton_faults

SAGE, KITCHEN = "sageattention", "comfy_kitchen"
REMOVE = "Close ComfyUI, then remove it with this command."


def script_name(machine: Machine) -> str:
    return "install-sage.bat" if machine.windows else "install-sage.sh"


def _by_script(machine: Machine, finding: Finding) -> Finding:
    fix = (
        "The install script sets it up, and asks before it changes anything. Download the script "
        "in the sidebar's Attention tab, or write it with this command."
    )
    command = machine.python_command(str(PACK), "doctor", "--script", script_name(machine))
    return replace(finding, fix=fix, command=command, offers_script=True)


def removal(machine: Machine, package: Package) -> str:
    return machine.pip("uninstall", "-y", package.distribution)


def _by_removal(machine: Machine, package: Package, finding: Finding) -> Finding:
    if not package.distribution:
        return replace(finding, fix=f"Close ComfyUI, then move or rename {package.shadow}.")
    steps = [REMOVE]
    steps += [
        f"If you start ComfyUI with {flag}, remove that flag too."
        for flag, name in PACKAGE_OF_FLAG.items()
        if name == package.name
    ]
    if package.name in ENTRIES and (package.name != SAGE or machine.arch > versions.TURING):
        steps.append(filenames.what_to_look_for(machine, package.name))
    return replace(finding, fix=" ".join(steps), command=removal(machine, package))


def _misfits(machine: Machine, package: Package) -> list[build_tags.Judgement]:
    tags = build_tags.judge(machine, package.build) if package.links_torch else ()
    return [judgement for judgement in tags if judgement.fits is False]


def _label(package: Package) -> str:
    return f"{package.distribution or package.name} {package.version}".strip()


def _stub(machine: Machine, package: Package) -> Finding:
    name = f"wheel-stub:{package.name}"
    if package.name == "xformers" and numbers(package.version, 3) >= (0, 0, 36):
        summary = f"{_label(package)} has no attention without a working package mslk."
        finding = Finding(name, "warning", summary)
        # PyPI's mslk is empty. The real one is in PyTorch's index, by CUDA version.
        lacks_mslk = numbers(machine.packages.get("mslk"), 3) <= (0, 0, 0)
        if lacks_mslk and machine.torch.cuda and not machine.windows:
            index = f"{torch_faults.INDEX}/cu{machine.torch.cuda.replace('.', '')}"
            command = machine.pip("install", "--upgrade", "--no-deps", "mslk", "--index-url", index)
            return replace(finding, fix="Install mslk with this command.", command=command)
        return _by_removal(machine, package, finding)
    summary = f"{_label(package)} has no attention in it, which misleads packs that look for it."
    return _by_removal(machine, package, Finding(name, "warning", summary))


def _by_update(machine: Machine, package: Package, finding: Finding) -> Finding:
    if package.name == KITCHEN:  # ComfyUI asks for one exact version
        fix = "Close ComfyUI, then install it again with this command."
        wanted = ("--force-reinstall", f"{package.distribution}=={package.version}")
    else:
        fix = "Close ComfyUI, then update it with this command. If it still fails, uninstall it."
        wanted = ("--upgrade", package.distribution)
    return replace(finding, fix=fix, command=machine.pip("install", "--no-deps", *wanted))


def _broken(machine: Machine, evidence: Evidence, package: Package) -> Finding | None:
    summary = f"{_label(package)} does not import, which can stop ComfyUI or packs that use it."
    is_ours = package.through or package.name in (*ENTRIES, KITCHEN, "sageattn3")
    severity: Severity = "error" if is_ours else "warning"
    finding = Finding(f"wheel-broken:{package.name}", severity, summary, detail=package.cause)
    others = [evidence.packages[name] for name in package.through if name in evidence.packages]
    triton_is_down = evidence.triton.failed == "import" or triton_faults.breaks_torch(evidence)
    # Where Triton stops the import early, only its tags could vouch for the compiled parts.
    is_vouched_for = not package.links_torch or bool(package.build)
    if any(other.state in ("broken", "stub") for other in others):
        return None  # that package's own finding is the cure
    if lacks_triton(package) and (release := versions.triton_worth_adding(machine)):
        fix = "It needs Triton. Close ComfyUI, then install Triton with this command."
        return replace(finding, fix=fix, command=versions.triton_install(machine, release))
    if "triton" in package.through and triton_is_down and is_vouched_for:
        return replace(finding, fix="It needs Triton, so fix Triton as the doctor says.")
    is_optional = package.name in ENTRIES or package.links_torch or lacks_triton(package)
    if (is_optional and package.name != KITCHEN) or not package.distribution:
        return _by_removal(machine, package, finding)
    if culprit := next((other for other in others if other.name in ENTRIES), None):
        summary = f"{_label(culprit)} stops {_label(package)} from importing."
        return _by_removal(machine, culprit, replace(finding, summary=summary))
    return _by_update(machine, package, finding)


def _after_a_change_of_torch(machine: Machine, package: Package) -> Finding | None:
    """A wheel that failed with the old torch may be right for the new one."""
    judged = list(build_tags.judge(machine, package.build))
    if any(each.tag == "torch" for each in judged) and not _misfits(machine, package):
        return None
    summary = f"{_label(package)} is not built for torch {machine.torch.version}, your new torch."
    finding = Finding(f"wheel-mismatch:{package.name}", "warning", summary)
    return _by_removal(machine, package, finding)


def _of_package(
    machine: Machine, evidence: Evidence, package: Package, torch_changes: bool
) -> Finding | None:
    name, misfits = package.name, _misfits(machine, package)
    reasons = " ".join(judgement.reason for judgement in misfits)
    if package.shadow and package.distribution:
        summary = f"{package.shadow} hides the installed {name}, so its parts are not found."
        return Finding(f"wheel-shadowed:{name}", "error", summary, "Move or rename that folder.")
    if torch_changes and name == KITCHEN:
        return None  # the new torch is the likely cure
    if torch_changes and package.links_torch:
        finding = _after_a_change_of_torch(machine, package)
        if finding or "triton" not in package.through:
            return finding
    if misfits and package.state in ("broken", "unknown"):
        summary = f"{_label(package)} is the wrong build for this machine. {reasons}"
        finding = Finding(f"wheel-broken:{name}", "error", summary, detail=package.cause)
        return _by_removal(machine, package, finding)
    if package.state == "broken":
        return _broken(machine, evidence, package)
    if package.state == "stub" and name != KITCHEN:  # kitchen has other uses than attention
        return _stub(machine, package)
    if package.state == "unknown" and not machine.torch.error:
        summary = f"{_label(package)} ran out of memory or time while loading, so it is unchecked."
        fix = "Close other programs, then check again."
        return Finding(f"unseen:{name}", "info", summary, fix, detail=package.cause)
    if misfits and machine.arch:
        summary = f"{_label(package)} imports, but is built for another set-up. {reasons}"
        finding = Finding(f"wheel-mismatch:{name}", "warning", summary)
        if any(judgement.tag == "GPU" for judgement in misfits):
            return _by_removal(machine, package, finding)
        return replace(finding, severity="info", fix="Nothing is needed as long as it works.")
    return None


def _about_to_break(machine: Machine, evidence: Evidence, torch_changes: bool) -> Iterator[Finding]:
    triton_comes = evidence.triton.failed == "import" or (torch_changes and not machine.windows)
    is_broken = evidence.packages["bitsandbytes"].state == "broken"
    if triton_comes and versions.has_old_bitsandbytes(machine) and not is_broken:
        summary = "Your bitsandbytes is so old that it will fail as soon as Triton works."
        fix = "Close ComfyUI, then update it with this command."
        command = machine.pip("install", "--no-deps", versions.BITSANDBYTES)
        yield Finding("wheel-mismatch:bitsandbytes", "warning", summary, fix, command)


def _offer_of_sage(machine: Machine, sage: Package, no_script: str | None) -> Iterator[Finding]:
    if not machine.torch.cuda or machine.arch < versions.TURING or machine.torch.error:
        return
    if sage.state == "absent":
        summary = "SageAttention is not installed. Where it can, auto uses another 8-bit kernel."
    elif sage.state == "working" and numbers(sage.version) < (2,):
        summary = "SageAttention 1 is installed. Version 2 is faster on long sequences."
    else:
        return
    finding = Finding("sage-2-absent", "info", summary, no_script or "")
    if sage.state == "working" and not machine.windows:
        yield replace(finding, fix="On Linux, version 2 has to be compiled.")
    elif no_script:
        yield finding
    elif machine.windows:
        yield _by_script(machine, finding)
    else:
        caveat = "Linux has a wheel of version 1 only. It is no faster, but some packs demand it."
        yield _by_script(machine, replace(finding, summary=f"{summary} {caveat}"))


def findings(
    machine: Machine, evidence: Evidence, torch_changes: bool, no_script: str | None
) -> Iterator[Finding]:
    """`no_script` is the reason why the install script cannot help, where it cannot."""
    for name, package in evidence.packages.items():
        if package.state == "absent" or name == inventory.COMPILER:
            continue
        finding = _of_package(machine, evidence, package, torch_changes)
        if finding and name == SAGE and finding.severity != "info" and not no_script:
            finding = _by_script(machine, finding)
        if finding:
            yield finding
    yield from _about_to_break(machine, evidence, torch_changes)
    yield from _offer_of_sage(machine, evidence.packages[SAGE], no_script)
