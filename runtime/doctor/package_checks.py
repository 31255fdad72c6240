"""Says what to do with an attention library, or a package that needs one, that does not work."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from ...messages.message import Message, Text, say
from ..system.findings import Finding, Severity, sentences
from . import build_tags, releases, torch_checks, wheels
from .evidence import Evidence
from .imports import COMPILER, ENTRIES, KITCHEN, SAGE, Package
from .inventory import parse_release
from .launch_flags import PACKAGE_OF_FLAG
from .machine import Machine

FIRST_WITH_FP8 = 89
REMOVE = say("package.remove")


def _by_script(machine: Machine, finding: Finding) -> Finding:
    fix = say("package.by_script")
    return replace(finding, fix=fix, command=machine.script_command(), offers_script=True)


def removal(machine: Machine, package: Package) -> str:
    """Returns the command that uninstalls a package."""
    return machine.pip("uninstall", "-y", package.distribution)


def _by_removal(machine: Machine, package: Package, finding: Finding) -> Finding:
    if not package.distribution:
        return replace(finding, fix=say("package.move", folder=package.shadow))
    steps: list[Text] = [REMOVE]
    steps += [
        say("package.remove_flag", flag=flag)
        for flag, name in PACKAGE_OF_FLAG.items()
        if name == package.name
    ]
    if package.name in ENTRIES and (package.name != SAGE or machine.arch > releases.TURING):
        steps.append(wheels.what_to_look_for(machine, package.name))
    return replace(finding, fix=sentences(*steps), command=removal(machine, package))


def _misfits(machine: Machine, package: Package) -> list[build_tags.Judgement]:
    tags = build_tags.judge(machine, package.build) if package.links_torch else ()
    return [judgement for judgement in tags if judgement.fits is False]


def _label(package: Package) -> str:
    return f"{package.distribution or package.name} {package.version}".strip()


def _stub(machine: Machine, package: Package) -> Finding:
    summary = say("package.stub", package=_label(package))
    finding = Finding("wheel-stub", "warning", summary, subject=package.name)
    if package.name == "xformers" and parse_release(package.version) >= (0, 0, 36):
        finding = replace(finding, summary=say("package.lacks_mslk", package=_label(package)))
        # PyPI's mslk is empty. The real one is in PyTorch's index, by CUDA version.
        lacks_mslk = not any(machine.release_of("mslk"))
        if lacks_mslk and machine.torch.cuda and not machine.windows:
            index = f"{torch_checks.INDEX}/cu{machine.torch.cuda.replace('.', '')}"
            command = machine.pip("install", "--upgrade", "--no-deps", "mslk", "--index-url", index)
            return replace(finding, fix=say("package.install_mslk"), command=command)
    return _by_removal(machine, package, finding)


def _xformers_on_this_gpu(machine: Machine, package: Package) -> Finding | None:
    """Reports an xformers that failed its call, or is known to end the process on an RTX 50."""
    is_known = machine.arch >= 100 and (0, 0, 30) <= parse_release(package.version) < (0, 0, 33)
    if not (package.on_gpu or (package.on_gpu is None and is_known)):
        return None
    gpu = max(machine.gpus, key=lambda each: each.arch).name
    summary = say("package.xformers_fails", package=_label(package), gpu=gpu)
    fix, detail = sentences(REMOVE, say("wheel.xformers")), package.on_gpu or ""
    command = removal(machine, package)
    return Finding("wheel-mismatch", "error", summary, fix, command, detail, "xformers")


def _by_update(machine: Machine, package: Package, finding: Finding) -> Finding:
    if package.name == KITCHEN:  # ComfyUI asks for one exact version
        fix = say("package.reinstall")
        wanted = ("--force-reinstall", f"{package.distribution}=={package.version}")
    else:
        fix = say("package.update_or_remove")
        wanted = ("--upgrade", package.distribution)
    return replace(finding, fix=fix, command=machine.pip("install", "--no-deps", *wanted))


def _broken(machine: Machine, evidence: Evidence, package: Package) -> Finding | None:
    summary = say("package.broken", package=_label(package))
    is_ours = package.through or package.name in (*ENTRIES, KITCHEN, "sageattn3")
    severity: Severity = "error" if is_ours else "warning"
    finding = Finding("wheel-broken", severity, summary, detail=package.cause, subject=package.name)
    others = [evidence.packages[name] for name in package.through if name in evidence.packages]
    triton_is_down = evidence.triton.failed == "import" or evidence.triton_breaks_torch
    # Where Triton stops the import early, only its tags could vouch for the compiled parts.
    is_vouched_for = not package.links_torch or bool(package.build)
    if any(other.state in ("broken", "stub") for other in others):
        return None  # that package's own finding is the cure
    if package.lacks_triton and (release := releases.triton_worth_adding(machine)):
        fix = say("package.install_triton")
        return replace(finding, fix=fix, command=releases.triton_install(machine, release))
    if "triton" in package.through and triton_is_down and is_vouched_for:
        return replace(finding, fix=say("package.fix_triton"))
    is_optional = package.name in ENTRIES or package.links_torch or package.lacks_triton
    if (is_optional and package.name != KITCHEN) or not package.distribution:
        return _by_removal(machine, package, finding)
    if culprit := next((other for other in others if other.name in ENTRIES), None):
        summary = say("package.stops_another", culprit=_label(culprit), package=_label(package))
        return _by_removal(machine, culprit, replace(finding, summary=summary))
    return _by_update(machine, package, finding)


def _after_a_change_of_torch(machine: Machine, package: Package) -> Finding | None:
    """Judges a wheel against the new torch, for which it may be right though it fails now."""
    judged = list(build_tags.judge(machine, package.build))
    if any(each.tag == "torch" for each in judged) and not _misfits(machine, package):
        return None
    summary = say("package.not_for_new_torch", package=_label(package), torch=machine.torch.version)
    finding = Finding("wheel-mismatch", "warning", summary, subject=package.name)
    return _by_removal(machine, package, finding)


def _of_package(
    machine: Machine, evidence: Evidence, package: Package, torch_changes: bool, is_explained: bool
) -> Finding | None:
    name, misfits = package.name, _misfits(machine, package)
    reasons = sentences(*(judgement.reason for judgement in misfits))
    if package.shadow and package.distribution and not is_explained:
        summary = say("package.hidden", folder=package.shadow, package=name)
        return Finding("wheel-shadowed", "error", summary, say("package.hidden.fix"), subject=name)
    if torch_changes and name == KITCHEN:
        return None  # the new torch is the likely cure
    if torch_changes and package.links_torch:
        finding = _after_a_change_of_torch(machine, package)
        if finding or "triton" not in package.through:
            return finding
    if misfits and package.state in ("broken", "unknown"):
        summary = say("package.wrong_build", package=_label(package), reasons=reasons)
        finding = Finding("wheel-broken", "error", summary, detail=package.cause, subject=name)
        return _by_removal(machine, package, finding)
    if package.state == "broken":
        return None if is_explained else _broken(machine, evidence, package)
    if package.state == "stub" and name != KITCHEN:  # kitchen has other uses than attention
        return _stub(machine, package)
    if package.state == "unknown" and not machine.torch.error:
        summary = say("package.ran_out", package=_label(package))
        fix = say("package.free_memory")
        return Finding("unseen", "info", summary, fix, detail=package.cause, subject=name)
    if name == "xformers" and (finding := _xformers_on_this_gpu(machine, package)):
        return finding
    if misfits and machine.arch:
        summary = say("package.other_build", package=_label(package), reasons=reasons)
        finding = Finding("wheel-mismatch", "warning", summary, subject=name)
        if any(judgement.tag == "GPU" for judgement in misfits):
            return _by_removal(machine, package, finding)
        return replace(finding, severity="info", fix=say("package.leave"))
    return None


def about_to_break(machine: Machine, evidence: Evidence, torch_changes: bool) -> Iterator[Finding]:
    """Reports a bitsandbytes that will fail as soon as the other advice makes Triton work."""
    triton_comes = evidence.triton.failed == "import" or (torch_changes and not machine.windows)
    is_broken = evidence.packages["bitsandbytes"].state == "broken"
    if triton_comes and releases.has_old_bitsandbytes(machine) and not is_broken:
        summary = say("package.old_bitsandbytes")
        fix = say("package.update")
        command = machine.pip("install", "--no-deps", releases.BITSANDBYTES)
        yield Finding("wheel-mismatch", "warning", summary, fix, command, subject="bitsandbytes")


def _has_8_bit(machine: Machine, evidence: Evidence) -> bool:
    has_triton = machine.triton and not evidence.triton.failed and machine.arch > releases.TURING
    return bool(has_triton or evidence.has_kitchen(machine))


def _gain_of_sage(machine: Machine, evidence: Evidence) -> Message:
    """Says what Sage 2 would add. Before FP8, it uses the other kernels' instructions."""
    if not _has_8_bit(machine, evidence):
        return say("worth.sage_first")
    return say("worth.sage_fp8") if machine.arch >= FIRST_WITH_FP8 else say("worth.sage_same")


def offer_of_sage(
    machine: Machine, evidence: Evidence, no_script: Text | None
) -> Iterator[Finding]:
    """Offers SageAttention 2 where the GPU suits it and it is not installed."""
    sage = evidence.packages[SAGE]
    if not machine.torch.cuda or machine.arch < releases.TURING or machine.torch.error:
        return
    if sage.state == "absent":
        summary: Text = say("package.no_sage")
    elif sage.state == "working" and parse_release(sage.version) < (2,):
        summary = say("package.sage_1")
    else:
        return
    summary = sentences(summary, _gain_of_sage(machine, evidence))
    finding = Finding("sage-2-absent", "info", summary, no_script or "")
    if sage.state == "working" and not machine.windows:
        yield replace(finding, fix=say("package.compile_sage_2"))
    elif no_script:
        yield finding
    elif machine.windows:
        yield _by_script(machine, finding)
    else:
        caveat = say("package.only_sage_1")
        yield _by_script(machine, replace(finding, summary=sentences(summary, caveat)))


def problems(
    machine: Machine,
    evidence: Evidence,
    torch_changes: bool,
    no_script: Text | None,
    explained: Collection[str],
) -> dict[str, Finding]:
    """Returns the finding on each installed package that has one, by its import name.

    `no_script` is why the install script cannot help, if it cannot. The failed imports of those in
    `explained` were traced to something else, or have nothing to do with attention.
    """
    found = {}
    for name, package in evidence.packages.items():
        if package.state == "absent" or name == COMPILER:
            continue
        if finding := _of_package(machine, evidence, package, torch_changes, name in explained):
            is_for_script = name == SAGE and finding.severity != "info" and not no_script
            found[name] = _by_script(machine, finding) if is_for_script else finding
    return found
