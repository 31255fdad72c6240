"""Names the cause, and the fix, where Triton is missing, unsuited or fails."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ....messages.message import Text, say
from ...system.findings import Finding, lines, sentences
from ...system.paths import PACK
from ..probes import inventory
from ..probes.evidence import Evidence
from ..probes.machine import Machine
from ..probes.releases import dotted
from ..triton import cache, prerequisites, ptxas, versions
from ..triton.prerequisites import Needs
from ..wheels import sage_releases
from . import worth_installing
from .torch_faults import VC_RUNTIME

CLOSE_AND_INSTALL = say("triton.install")


def _stops_triton(cause: Text) -> Text:
    return say("triton.stopped", cause=cause)


def _old_runtimes(machine: Machine, needs: Needs) -> Iterator[Finding]:
    for dll in needs.old_runtimes:
        state = say("triton.dll_missing", dll=dll.name)
        if dll.version:
            state = say("triton.dll_old", dll=dll.name, version=dll.version)
        fix: Text = say("triton.install_runtime", url=VC_RUNTIME)
        if dll.beside_python:
            newer = f"{prerequisites.system_folder(machine)}\\{dll.name}"
            then = say("triton.copy_dll", newer=newer, older=dll.beside_python)
            fix = sentences(fix, then)
        yield Finding(f"vc-runtime:{dll.name}", "error", _stops_triton(state), fix)


def _headers(machine: Machine, needs: Needs) -> Iterator[Finding]:
    if not needs.missing_headers:
        return
    version, home = dotted(machine.python[:2]), needs.python_home
    if not machine.windows:
        fix = say("triton.install_headers", version=version)
    elif url := sage_releases.headers_for(machine):
        fix = say("triton.download_headers", url=url, home=home)
    else:
        fix = say("triton.copy_headers", version=version, home=home)
    lacks = say("triton.no_headers", files=needs.missing_headers)
    yield Finding("python-headers", "error", _stops_triton(lacks), fix)


def _bad_cc(machine: Machine, detail: Text) -> Finding:
    state = say("triton.bad_cc", value=machine.environ["CC"])
    fix = say("triton.remove_cc")
    return Finding("bad-cc", "error", _stops_triton(state), fix, detail=detail)


def _compiler(machine: Machine, needs: Needs) -> Iterator[Finding]:
    if needs.cc_fails:
        yield _bad_cc(machine, needs.cc_fails)
    if not needs.has_compiler and (needs.cc_fails or "CC" not in machine.environ):
        state = say("triton.no_compiler")
        yield Finding("no-compiler", "error", _stops_triton(state), say("triton.install_gcc"))


def _unspellable(needs: Needs) -> Iterator[Finding]:
    places = {
        "Python": (needs.unspellable_python, say("triton.move_comfyui")),
        "The temporary folder": (
            needs.unspellable_temp,
            say("triton.move_temp"),
        ),
    }
    for what, (folder, fix) in places.items():
        if folder:
            state = say("triton.unspellable", folder=folder)
            yield Finding(f"awkward-path:{what}", "error", _stops_triton(state), fix)


def _for_the_c_helper(machine: Machine, needs: Needs) -> list[Finding]:
    return [*_compiler(machine, needs), *_unspellable(needs), *_headers(machine, needs)]


def unmet_needs(machine: Machine, evidence: Evidence) -> list[Finding]:
    """All at once, though Triton stops at the first. A stage that passed has what it needs."""
    needs, passed = evidence.needs, evidence.triton.passed
    found = [] if "import" in passed else list(_old_runtimes(machine, needs))
    if "C helper" not in passed:
        found += _for_the_c_helper(machine, needs)
    return found


def _awkward_paths(machine: Machine) -> Iterator[Finding]:
    places = {
        "Python": (machine.executable, say("triton.else_move_comfyui")),
        "The temporary folder": (
            machine.variable("TEMP"),
            say("triton.else_move_temp"),
        ),
        "Triton's cache": (
            cache.folder_of(machine),
            say("triton.else_move_cache"),
        ),
    }
    for what, (place, fix) in places.items():
        summary = say("triton.not_ascii", place=place)
        if place.isascii():
            summary = say("triton.space", place=place)
        if " " in place or not place.isascii():
            yield Finding(f"awkward-path:{what}", "warning", summary, fix)


def _is_explained(machine: Machine, evidence: Evidence) -> bool:
    needs, stage = evidence.needs, evidence.triton.failed
    if stage == "import":
        return bool(needs.old_runtimes)
    if stage == "C helper":
        return bool(_for_the_c_helper(machine, needs))
    return stage == "ptxas" and any(slot.path is None for slot in evidence.slots)


def breaks_torch(evidence: Evidence) -> bool:
    compiler = evidence.packages.get(inventory.COMPILER)
    return compiler is not None and compiler.state == "broken" and "triton" in compiler.through


def _reinstall(machine: Machine, release: tuple[int, ...]) -> Finding:
    if machine.windows and "triton" in machine.packages:
        summary = say("triton.wrong_package")
        remove = machine.pip("uninstall", "-y", "triton", "triton-windows")
        command = f"{remove}\n{versions.triton_install(machine, release)}"
        return Finding("triton-wrong-package", "error", summary, CLOSE_AND_INSTALL, command)
    command = versions.triton_install(machine, release, "--force-reinstall", "--no-deps")
    return Finding(
        "triton-fails", "error", _stops_triton(say("triton.fails")), CLOSE_AND_INSTALL, command
    )


def _unexplained(machine: Machine, evidence: Evidence) -> Iterator[Finding]:
    stage, own = evidence.triton.failed, machine.triton_series
    if stage == "C helper" and "CC" in machine.environ:
        yield _bad_cc(machine, "")
    elif stage == "C helper" and not machine.windows:
        state = say("triton.compiler_fails")
        fix = say("triton.install_build_tools")
        yield Finding("compiler-fails", "error", _stops_triton(state), fix)
    elif stage == "ptxas" and '"' in (place := f"{machine.executable} {PACK}"):
        state = say("triton.quote")
        fix = say("triton.move_from_quote")
        yield Finding("awkward-path:Python", "error", _stops_triton(state), fix, detail=place)
    else:
        # Turing's last Triton is kept, even beside a torch that pairs with a later one.
        keeps = machine.arch == versions.TURING and versions.serves_the_gpu(machine, own)
        if release := (own if keeps else versions.published_pair(machine) or own):
            yield _reinstall(machine, release)
        else:
            fix = say("triton.stray_folder")
            yield Finding("triton-fails", "error", _stops_triton(say("triton.fails")), fix)
        yield from _awkward_paths(machine) if machine.windows and stage != "import" else ()


def _pairing(machine: Machine, evidence: Evidence, torch_changes: bool) -> Finding | None:
    pair, own = versions.published_pair(machine), machine.triton_series
    if not pair and breaks_torch(evidence):
        summary = say("triton.breaks_torch", triton=machine.triton, torch=machine.torch.version)
        fix = sentences(versions.without_triton(machine), say("package.remove"))
        command = machine.pip("uninstall", "-y", "triton", "triton-windows")
        detail = evidence.packages[inventory.COMPILER].cause
        return Finding("triton-mismatch", "error", summary, fix, command, detail)
    if not pair or not own or own == pair:
        return None
    if torch_changes and not machine.windows:
        return None  # on Linux, torch brings its own
    command, torch = versions.triton_install(machine, pair), machine.torch.version
    if machine.windows and "triton" in machine.packages:
        command = _reinstall(machine, pair).command
    if breaks_torch(evidence):
        summary = say("triton.breaks_torch", triton=machine.triton, torch=torch)
        detail = evidence.packages[inventory.COMPILER].cause
        return Finding("triton-mismatch", "error", summary, CLOSE_AND_INSTALL, command, detail)
    if machine.arch >= 100 and own < (3, 3):
        summary = say("triton.unknown_gpu", triton=machine.triton)
        return Finding("triton-blackwell", "error", summary, CLOSE_AND_INSTALL, command)
    summary = say("triton.mismatch", triton=machine.triton, torch=torch, needed=dotted(pair))
    if torch_changes:
        return Finding("triton-mismatch", "warning", summary, CLOSE_AND_INSTALL, command)
    if not versions.triton_worth_adding(machine) or evidence.triton.failed:
        return None
    fix = say("triton.change_if_needed")
    return Finding("triton-mismatch", "info", summary, fix, command)


def _absent(machine: Machine, evidence: Evidence, has_script: bool) -> Iterator[Finding]:
    if not (release := versions.triton_worth_adding(machine)):
        is_new = machine.torch.series > (2, max(versions.TRITON_FOR_TORCH))
        if is_new and machine.torch.cuda and machine.arch > versions.TURING:
            fix = versions.without_triton(machine)
            yield Finding("triton-absent", "info", say("triton.absent"), fix)
        return
    summary = sentences(say("triton.absent"), worth_installing.of_triton(machine, evidence))
    needs = unmet_needs(machine, evidence)
    if has_script:
        fix, command = say("triton.added_by_script"), machine.script_command(triton_only=True)
        yield Finding("triton-absent", "info", summary, fix, command, offers_triton_script=True)
        return
    fix = say("triton.add")
    yield Finding("triton-absent", "info", summary, fix, versions.triton_install(machine, release))
    wanted = any(package.lacks_triton for package in evidence.packages.values())
    yield from (replace(need, severity="error" if wanted else "info") for need in needs)


def _failure(machine: Machine, evidence: Evidence, is_replaced: bool) -> list[Finding]:
    progress = evidence.triton
    found = unmet_needs(machine, evidence)
    if not _is_explained(machine, evidence) and not (is_replaced and progress.failed != "C helper"):
        known = {finding.id for finding in found}
        found = [f for f in _unexplained(machine, evidence) if f.id not in known] + found
    if found:
        found[0] = replace(found[0], detail=lines(found[0].detail, progress.message))
    # With no GPU to use it on, a broken Triton costs nothing.
    return found if machine.gpus else [replace(each, severity="warning") for each in found]


def is_in_use(machine: Machine) -> bool:
    """False where the GPU is too old for this Triton's attention kernels."""
    return not machine.gpus or versions.serves_the_gpu(machine, machine.triton_series)


def findings(
    machine: Machine, evidence: Evidence, torch_changes: bool, has_script: bool
) -> Iterator[Finding]:
    progress = evidence.triton
    if machine.other_vendor:
        return
    if not evidence.slots:
        if torch_changes and not machine.windows:  # the new torch brings Triton
            yield from (
                unmet_needs(machine, evidence) if versions.triton_worth_adding(machine) else ()
            )
        else:
            yield from _absent(machine, evidence, has_script)
        return
    if pairing := _pairing(machine, evidence, torch_changes):
        yield pairing
    will_be_used = is_in_use(machine) or (pairing and versions.triton_worth_adding(machine))
    if progress.ran_out:
        summary = say("triton.ran_out")
        fix = say("triton.free_memory")
        yield Finding("unseen:triton", "info", summary, fix, detail=progress.message)
    elif progress.failed == "import" or (progress.failed and will_be_used):
        is_replaced = pairing is not None or (torch_changes and not machine.windows)
        yield from _failure(machine, evidence, is_replaced and not versions.triton_pairs(machine))
    if is_in_use(machine):
        yield from ptxas.findings(machine, evidence.slots)
    elif machine.arch == versions.TURING and not will_be_used:
        summary = say("triton.turing", triton=machine.triton)
        fix = say("triton.turing_fix")
        yield Finding("triton-turing", "info", summary, fix)
