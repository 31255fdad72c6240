"""Judges Triton, the attention libraries and the flags that ask for them, and offers Sage 2.

A failed import that no build's tags explain is for `import_rules` to judge. The router's own
kernels do not need Triton, so it is a problem only where something installed does.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from ...messages.message import Message, Text, say
from ..system.findings import Finding, Severity, lines, sentences
from ..system.paths import PACK
from . import builds, ptxas, torch_checks, tracebacks, wheels
from .inventory import dotted, parse_release
from .machine import PACKAGE_OF_FLAG, Launch, Launcher, Machine
from .probes import COMPILER, ENTRIES, KITCHEN, SAGE, Evidence, Package
from .triton_probe import bad_cc, cache_folder, stopped

FIRST_WITH_FP8 = 89
GENERATIONS_WITH_OUR_KERNELS = (8, 9, 12)
BY_SCRIPT = say("package.by_script")


def removal(machine: Machine, name: str, distribution: str, has_script: bool) -> tuple[Text, str]:
    """Returns the fix and the command for a build that does not fit. The script replaces Sage."""
    if name == SAGE and has_script:
        return BY_SCRIPT, machine.script_command()
    instead: Text = say("start.needs_build")
    if name in ENTRIES and (name != SAGE or machine.arch > builds.TURING):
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
        tags = list(builds.judge(machine, package.build)) if package.links_torch else []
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
    is_suited = machine.torch.cuda and machine.arch >= builds.TURING and not machine.torch.error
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


CLOSE_AND_INSTALL = say("triton.install")


def _install_triton(machine: Machine, release: tuple[int, ...], *options: str) -> str:
    """Returns the command that installs Triton, and updates what it is known to break."""
    others = [builds.BITSANDBYTES] if builds.has_old_bitsandbytes(machine) else []
    wanted = builds.triton_requirement(machine, release)
    if machine.windows and "triton" in machine.packages:  # Windows needs triton-windows alone
        return f"{_uninstall_triton(machine)}\n{machine.pip('install', wanted, *others)}"
    return machine.pip("install", *options, wanted, *others)


def _uninstall_triton(machine: Machine) -> str:
    return machine.pip("uninstall", "-y", "triton", "triton-windows")


def _unexplained(machine: Machine, stage: str | None) -> Finding:
    own = machine.triton_series
    if stage == "C helper" and "CC" in machine.environ:
        return bad_cc(machine)
    if stage == "C helper" and not machine.windows:
        fix = say("triton.install_build_tools")
        return stopped("compiler-fails", say("triton.compiler_fails"), fix)
    if stage == "ptxas" and '"' in f"{machine.executable} {PACK}":
        return stopped("awkward-path", say("triton.quote"), say("triton.move_from_quote"), "Python")
    # Turing's last Triton is kept, even beside a torch that pairs with a later one.
    keeps = machine.arch == builds.TURING and builds.serves_the_gpu(machine, own)
    if not (release := own if keeps else builds.published_pair(machine) or own):
        return stopped("triton-fails", say("triton.fails"), say("triton.stray_folder"))
    places = machine.executable, machine.variable("TEMP"), cache_folder(machine)
    awkward = [each for each in places if " " in each or not each.isascii()]
    may_be_paths = awkward and machine.windows and stage != "import"
    otherwise = say("triton.else_move", places=awkward) if may_be_paths else ""
    finding = stopped("triton-fails", say("triton.fails"), sentences(CLOSE_AND_INSTALL, otherwise))
    return replace(
        finding, command=_install_triton(machine, release, "--force-reinstall", "--no-deps")
    )


def _pairing(machine: Machine, evidence: Evidence, torch_changes: bool) -> Finding | None:
    pair, own = builds.published_pair(machine), machine.triton_series
    if pair and (own in ((), pair) or (torch_changes and not machine.windows)):
        return None  # on Linux, a new torch brings its own
    torch = machine.torch.version
    fix = sentences(builds.without_triton(machine), say("start.remove", package="Triton"))
    fix, command = (
        (CLOSE_AND_INSTALL, _install_triton(machine, pair))
        if pair
        else (fix, _uninstall_triton(machine))
    )
    if evidence.triton_breaks_torch:
        summary = say("triton.breaks_torch", triton=machine.triton, torch=torch)
        detail = evidence.packages[COMPILER].cause
        return Finding("triton-mismatch", "error", summary, fix, command, detail)
    if not pair:
        return None
    if machine.arch >= 100 and own < (3, 3):
        summary = say("triton.unknown_gpu", triton=machine.triton)
        return Finding("triton-blackwell", "error", summary, fix, command)
    summary = say("triton.mismatch", triton=machine.triton, torch=torch, needed=dotted(pair))
    if torch_changes:
        return Finding("triton-mismatch", "warning", summary, fix, command)
    if not builds.triton_worth_adding(machine) or evidence.triton.failed:
        return None
    return Finding("triton-mismatch", "info", summary, say("triton.change_if_needed"), command)


def _failure(machine: Machine, evidence: Evidence, is_replaced: bool) -> list[Finding]:
    progress, found = evidence.triton, evidence.unmet_needs
    lacks_ptxas = progress.failed == "ptxas" and any(slot.path is None for slot in evidence.slots)
    is_cured = is_replaced and progress.failed != "C helper"
    if tracebacks.is_blocked(progress.message):
        found = [stopped("blocked", say("start.blocked"), say("start.unblock"), "triton"), *found]
    elif not (evidence.needs.get(str(progress.failed)) or lacks_ptxas or is_cured):
        found = [_unexplained(machine, progress.failed), *found]
    if found:
        found[0] = replace(found[0], detail=lines(found[0].detail, progress.message))
    # With no GPU to use it on, a broken Triton costs little.
    return found if machine.gpus else [replace(each, severity="warning") for each in found]


def installed_triton(
    machine: Machine, evidence: Evidence, torch_changes: bool
) -> Iterator[Finding]:
    """Reports what is wrong with the installed Triton, as if something needed it."""
    progress = evidence.triton
    if pairing := _pairing(machine, evidence, torch_changes):
        yield pairing
    is_usable = not machine.gpus or builds.serves_the_gpu(machine, machine.triton_series)
    will_be_usable = is_usable or (pairing and builds.triton_worth_adding(machine))
    if progress.ran_out:
        yield Finding.of("triton.ran_out", "info", "unseen", "triton", detail=progress.message)
    elif progress.failed == "import" or (progress.failed and will_be_usable):
        is_replaced = pairing is not None or (torch_changes and not machine.windows)
        yield from _failure(machine, evidence, is_replaced and not builds.triton_pairs(machine))
    if is_usable:
        yield from (*ptxas.findings(machine, evidence.slots), *evidence.cache)
    elif machine.arch == builds.TURING and not will_be_usable:
        yield Finding.of("triton.turing", "info", "triton-turing", triton=machine.triton)


def if_unneeded(finding: Finding) -> Finding:
    """Makes a note of a problem with a Triton that nothing installed needs."""
    if finding.severity == "info":
        return finding
    summary = sentences(finding.summary, say("triton.unneeded"))
    return replace(finding, severity="info", summary=summary)


def missing_triton(
    machine: Machine, evidence: Evidence, torch_changes: bool, has_script: bool
) -> list[Finding]:
    """Says how to install the Triton that something needs, if one serves this machine."""
    if not (release := builds.triton_worth_adding(machine)):
        return []
    absent = Finding("triton-absent", "warning", say("triton.absent"))
    if has_script:
        command = machine.script_command(triton_only=True)
        return [replace(absent, fix=say("package.by_script"), command=command)]
    if torch_changes and not machine.windows:  # the new torch brings it
        return [replace(absent, fix=say("triton.comes_with_torch")), *evidence.unmet_needs]
    command = _install_triton(machine, release)
    return [replace(absent, fix=CLOSE_AND_INSTALL, command=command), *evidence.unmet_needs]


def about_to_break(machine: Machine, evidence: Evidence, torch_changes: bool) -> Iterator[Finding]:
    """Reports a bitsandbytes that will fail as soon as the other advice makes Triton work."""
    triton_comes = evidence.triton.failed == "import" or (torch_changes and not machine.windows)
    is_broken = evidence.packages["bitsandbytes"].state == "broken"
    if triton_comes and builds.has_old_bitsandbytes(machine) and not is_broken:
        summary, fix = say("package.old_bitsandbytes"), say("package.update")
        command = machine.pip("install", "--no-deps", builds.BITSANDBYTES)
        yield Finding("wheel-mismatch", "warning", summary, fix, command, subject="bitsandbytes")


def _flag_removal(flag: str, launcher: Launcher) -> Text:
    if launcher.desktop:
        return say("launch.remove_in_desktop", path=launcher.path, entry=flag[2:])
    return say("launch.remove_in_file", path=launcher.path, flag=flag)


def blocking_flags(
    launch: Launch, working: Collection[str], to_be_removed: Collection[str]
) -> Iterator[Finding]:
    """Reports each flag whose package does not work, or will be removed by other advice."""
    staying = set(working).difference(to_be_removed)
    risky = {flag: package for flag, package in PACKAGE_OF_FLAG.items() if package not in staying}
    for flag, package in risky.items():
        steps = [_flag_removal(flag, each) for each in launch.launchers if flag in each.flags]
        in_use = flag in (launch.running_with or ())
        if not (steps or in_use):
            continue
        fix = sentences(*steps or [say("launch.remove", flag=flag)], say("launch.needless"))
        summary = say("launch.blocks", flag=flag, package=package)
        if package in working:
            summary = say("launch.will_block", flag=flag, package=package)
        # A ComfyUI that is running without the flag was started some other way.
        severity: Severity = "error" if in_use or launch.running_with is None else "warning"
        yield Finding("flag-blocks-start", severity, summary, fix, subject=flag)
    if risky and launch.is_installed and launch.running_with is None and not launch.launchers:
        yield Finding.of("launch.unseen", "info", "unseen", "launch-flags", flags=list(risky))
