"""Names the cause and the fix where Triton is missing, unsuited or fails.

The router's own kernels do not need it. So it is a problem only where something installed does.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...messages.message import say
from ..system.findings import Finding, lines, sentences
from ..system.paths import PACK
from . import ptxas, releases, tracebacks
from .evidence import Evidence
from .imports import COMPILER
from .inventory import dotted
from .machine import Machine
from .triton_needs import bad_cc, cache_folder, stopped

CLOSE_AND_INSTALL = say("triton.install")


def _install(machine: Machine, release: tuple[int, ...], *options: str) -> str:
    """Returns the command that installs Triton, and updates what it is known to break."""
    others = [releases.BITSANDBYTES] if releases.has_old_bitsandbytes(machine) else []
    wanted = releases.triton_requirement(machine, release)
    if machine.windows and "triton" in machine.packages:  # Windows needs triton-windows alone
        return f"{_uninstall(machine)}\n{machine.pip('install', wanted, *others)}"
    return machine.pip("install", *options, wanted, *others)


def _uninstall(machine: Machine) -> str:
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
    keeps = machine.arch == releases.TURING and releases.serves_the_gpu(machine, own)
    if not (release := own if keeps else releases.published_pair(machine) or own):
        return stopped("triton-fails", say("triton.fails"), say("triton.stray_folder"))
    places = machine.executable, machine.variable("TEMP"), cache_folder(machine)
    awkward = [each for each in places if " " in each or not each.isascii()]
    may_be_paths = awkward and machine.windows and stage != "import"
    otherwise = say("triton.else_move", places=awkward) if may_be_paths else ""
    finding = stopped("triton-fails", say("triton.fails"), sentences(CLOSE_AND_INSTALL, otherwise))
    return replace(finding, command=_install(machine, release, "--force-reinstall", "--no-deps"))


def _pairing(machine: Machine, evidence: Evidence, torch_changes: bool) -> Finding | None:
    pair, own = releases.published_pair(machine), machine.triton_series
    if pair and (own in ((), pair) or (torch_changes and not machine.windows)):
        return None  # on Linux, a new torch brings its own
    torch = machine.torch.version
    fix = sentences(releases.without_triton(machine), say("start.remove", package="Triton"))
    fix, command = (
        (CLOSE_AND_INSTALL, _install(machine, pair)) if pair else (fix, _uninstall(machine))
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
    if not releases.triton_worth_adding(machine) or evidence.triton.failed:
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


def of_installed(machine: Machine, evidence: Evidence, torch_changes: bool) -> Iterator[Finding]:
    """Reports what is wrong with the installed Triton, as if something needed it."""
    progress = evidence.triton
    if pairing := _pairing(machine, evidence, torch_changes):
        yield pairing
    is_usable = not machine.gpus or releases.serves_the_gpu(machine, machine.triton_series)
    will_be_usable = is_usable or (pairing and releases.triton_worth_adding(machine))
    if progress.ran_out:
        yield Finding.of("triton.ran_out", "info", "unseen", "triton", detail=progress.message)
    elif progress.failed == "import" or (progress.failed and will_be_usable):
        is_replaced = pairing is not None or (torch_changes and not machine.windows)
        yield from _failure(machine, evidence, is_replaced and not releases.triton_pairs(machine))
    if is_usable:
        yield from (*ptxas.findings(machine, evidence.slots), *evidence.cache)
    elif machine.arch == releases.TURING and not will_be_usable:
        yield Finding.of("triton.turing", "info", "triton-turing", triton=machine.triton)


def if_unneeded(finding: Finding) -> Finding:
    """Makes a note of a problem with a Triton that nothing installed needs."""
    if finding.severity == "info":
        return finding
    summary = sentences(finding.summary, say("triton.unneeded"))
    return replace(finding, severity="info", summary=summary)


def of_missing(
    machine: Machine, evidence: Evidence, torch_changes: bool, has_script: bool
) -> list[Finding]:
    """Says how to install the Triton that something needs, if one serves this machine."""
    if not (release := releases.triton_worth_adding(machine)):
        return []
    absent = Finding("triton-absent", "warning", say("triton.absent"))
    if has_script:
        command = machine.script_command(triton_only=True)
        return [replace(absent, fix=say("package.by_script"), command=command)]
    if torch_changes and not machine.windows:  # the new torch brings it
        return [replace(absent, fix=say("triton.comes_with_torch")), *evidence.unmet_needs]
    command = _install(machine, release)
    return [replace(absent, fix=CLOSE_AND_INSTALL, command=command), *evidence.unmet_needs]


def about_to_break(machine: Machine, evidence: Evidence, torch_changes: bool) -> Iterator[Finding]:
    """Reports a bitsandbytes that will fail as soon as the other advice makes Triton work."""
    triton_comes = evidence.triton.failed == "import" or (torch_changes and not machine.windows)
    is_broken = evidence.packages["bitsandbytes"].state == "broken"
    if triton_comes and releases.has_old_bitsandbytes(machine) and not is_broken:
        summary, fix = say("package.old_bitsandbytes"), say("package.update")
        command = machine.pip("install", "--no-deps", releases.BITSANDBYTES)
        yield Finding("wheel-mismatch", "warning", summary, fix, command, subject="bitsandbytes")
