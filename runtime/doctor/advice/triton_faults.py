"""Names the cause, and the fix, where Triton is missing, unsuited or fails."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...system.findings import Finding
from ...system.paths import PACK
from ..probes import inventory
from ..probes.evidence import Evidence
from ..probes.imports import lacks_triton
from ..probes.machine import Machine, dotted, numbers
from ..triton import cache, prerequisites, ptxas, versions
from ..triton.prerequisites import Needs
from ..wheels import sage_releases
from .torch_faults import VC_RUNTIME

COST = "Triton and SageAttention cannot run until this is fixed."
CLOSE_AND_INSTALL = "Close ComfyUI, then install the Triton that fits with this command."


def _old_runtimes(machine: Machine, needs: Needs) -> Iterator[Finding]:
    for dll in needs.old_runtimes:
        state = f"{dll.name} is missing."
        if dll.version:
            state = f"{dll.name} is version {dll.version}, and Triton needs 14.42 or later."
        fix = f"Install the Visual C++ runtime from {VC_RUNTIME}."
        if dll.beside_python:
            newer = f"{prerequisites.system_folder(machine)}\\{dll.name}"
            then = f"Then copy {newer} over {dll.beside_python}, which hides it."
            fix = f"{fix} {then}"
        yield Finding(f"vc-runtime:{dll.name}", "error", f"{state} {COST}", fix)


def _headers(machine: Machine, needs: Needs) -> Iterator[Finding]:
    if not needs.missing_headers:
        return
    version, home = dotted(machine.python[:2]), needs.python_home
    if not machine.windows:
        fix = f"Install Python's development files, such as the package python{version}-dev."
    elif url := sage_releases.headers_for(machine):
        fix = f"Download {url} and copy its folders include and libs into {home}."
    else:
        fix = f"Copy the folders include and libs, not Lib, from a full Python {version} to {home}."
    lacks = f"This Python lacks files that Triton needs: {', '.join(needs.missing_headers)}."
    yield Finding("python-headers", "error", f"{lacks} {COST}", fix)


def _bad_cc(machine: Machine, detail: str) -> Finding:
    state = f'The variable CC is "{machine.environ["CC"]}", which is not a working C compiler.'
    fix = "Remove CC from your environment variables, and from the file that starts ComfyUI."
    return Finding("bad-cc", "error", f"{state} {COST}", fix, detail=detail)


def _compiler(machine: Machine, needs: Needs) -> Iterator[Finding]:
    if needs.cc_fails:
        yield _bad_cc(machine, needs.cc_fails)
    if not needs.has_compiler and (needs.cc_fails or "CC" not in machine.environ):
        state = "No C compiler is on PATH."
        yield Finding("no-compiler", "error", f"{state} {COST}", "Install gcc.")


def _unspellable(needs: Needs) -> Iterator[Finding]:
    places = {
        "Python": (needs.unspellable_python, r"Move ComfyUI to a folder such as C:\ComfyUI."),
        "The temporary folder": (
            needs.unspellable_temp,
            r"Create C:\Temp and set the environment variables TEMP and TMP to it.",
        ),
    }
    for what, (folder, fix) in places.items():
        if folder:
            state = f"Triton's compiler cannot read the letters in {folder} on this Windows."
            yield Finding(f"awkward-path:{what}", "error", f"{state} {COST}", fix)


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
        "Python": (machine.executable, r"If it still fails, move ComfyUI to C:\ComfyUI."),
        "The temporary folder": (
            machine.variable("TEMP"),
            r"If it still fails, create C:\Temp and set the variables TEMP and TMP to it.",
        ),
        "Triton's cache": (
            cache.folder_of(machine),
            r"If it still fails, set the variable TRITON_CACHE_DIR to C:\triton.",
        ),
    }
    for what, (place, fix) in places.items():
        summary = f"Triton's tools can fail on the letters outside ASCII in {place}."
        if place.isascii():
            summary = f"Triton's tools can fail on the space in {place}."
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
        summary = "The package triton is installed, and fails. Windows needs triton-windows alone."
        remove = machine.pip("uninstall", "-y", "triton", "triton-windows")
        command = f"{remove}\n{versions.triton_install(machine, release)}"
        return Finding("triton-wrong-package", "error", summary, CLOSE_AND_INSTALL, command)
    command = versions.triton_install(machine, release, "--force-reinstall", "--no-deps")
    return Finding(
        "triton-fails", "error", f"Triton fails its test. {COST}", CLOSE_AND_INSTALL, command
    )


def _unexplained(machine: Machine, evidence: Evidence) -> Iterator[Finding]:
    stage, own = evidence.triton.failed, numbers(machine.triton)
    if stage == "C helper" and "CC" in machine.environ:
        yield _bad_cc(machine, "")
    elif stage == "C helper" and not machine.windows:
        state = "The C compiler cannot build a Python extension."
        fix = "Install gcc with its C library's headers, such as the package build-essential."
        yield Finding("compiler-fails", "error", f"{state} {COST}", fix)
    elif stage == "ptxas" and '"' in (place := f"{machine.executable} {PACK}"):
        state = "Triton cannot compile from a folder with a quotation mark in its name."
        fix = "Move ComfyUI to a folder without one."
        yield Finding("awkward-path:Python", "error", f"{state} {COST}", fix, detail=place)
    else:
        # Turing's last Triton is kept, even beside a torch that pairs with a later one.
        keeps = machine.arch == versions.TURING and versions.serves_the_gpu(machine, own)
        if release := (own if keeps else versions.paired_triton(machine) or own):
            yield _reinstall(machine, release)
        else:
            fix = "A folder named triton was not installed by pip. Move or rename it."
            yield Finding("triton-fails", "error", f"Triton fails its test. {COST}", fix)
        yield from _awkward_paths(machine) if machine.windows and stage != "import" else ()


def _pairing(machine: Machine, evidence: Evidence, torch_changes: bool) -> Finding | None:
    pair, own = versions.paired_triton(machine), numbers(machine.triton)
    if not pair or not own or own == pair:
        return None
    if torch_changes and not machine.windows:
        return None  # on Linux, torch brings its own
    command, torch = versions.triton_install(machine, pair), machine.torch.version
    if machine.windows and "triton" in machine.packages:
        command = _reinstall(machine, pair).command
    if breaks_torch(evidence):
        summary = f"Triton {machine.triton} breaks torch {torch}, so ComfyUI may not start."
        detail = evidence.packages[inventory.COMPILER].cause
        return Finding("triton-mismatch", "error", summary, CLOSE_AND_INSTALL, command, detail)
    if machine.arch >= 100 and own < (3, 3):
        summary = f"Triton {machine.triton} does not know this GPU, so SageAttention cannot run."
        return Finding("triton-blackwell", "error", summary, CLOSE_AND_INSTALL, command)
    summary = f"Triton {machine.triton} is not made for torch {torch}, which needs {dotted(pair)}."
    if torch_changes:
        return Finding("triton-mismatch", "warning", summary, CLOSE_AND_INSTALL, command)
    if not versions.triton_worth_adding(machine) or evidence.triton.failed:
        return None
    fix = "It passed its test. Only if torch.compile fails, change it with this command."
    return Finding("triton-mismatch", "info", summary, fix, command)


def _absent(machine: Machine, evidence: Evidence, has_script: bool) -> Iterator[Finding]:
    if not (release := versions.triton_worth_adding(machine)):
        return
    summary = "Triton is not installed. SageAttention and the router's own kernels need it."
    needs = unmet_needs(machine, evidence)
    if has_script:
        fix = "The install script for SageAttention adds it, with the files that it needs."
        yield Finding("triton-absent", "info", summary, fix)
        return
    fix = "ComfyUI works without it. To add it, close ComfyUI and run this command."
    yield Finding("triton-absent", "info", summary, fix, versions.triton_install(machine, release))
    wanted = any(map(lacks_triton, evidence.packages.values()))
    yield from (replace(need, severity="error" if wanted else "info") for need in needs)


def _failure(machine: Machine, evidence: Evidence, is_replaced: bool) -> list[Finding]:
    progress = evidence.triton
    found = unmet_needs(machine, evidence)
    if not _is_explained(machine, evidence) and not (is_replaced and progress.failed != "C helper"):
        known = {finding.id for finding in found}
        found = [f for f in _unexplained(machine, evidence) if f.id not in known] + found
    if found:
        found[0] = replace(found[0], detail=f"{found[0].detail}\n{progress.message}".strip())
    # With no GPU to use it on, a broken Triton costs nothing.
    return found if machine.gpus else [replace(each, severity="warning") for each in found]


def is_in_use(machine: Machine) -> bool:
    """False where the GPU is too old for this Triton's attention kernels."""
    return not machine.gpus or versions.serves_the_gpu(machine, numbers(machine.triton))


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
        summary = "Triton ran out of memory or time during its test, so it is unchecked."
        fix = "Close other programs or unload your models, then check again."
        yield Finding("unseen:triton", "info", summary, fix, detail=progress.message)
    elif progress.failed == "import" or (progress.failed and will_be_used):
        is_replaced = pairing is not None or (torch_changes and not machine.windows)
        yield from _failure(machine, evidence, is_replaced and not versions.triton_pairs(machine))
    if is_in_use(machine):
        yield from ptxas.findings(machine, evidence.slots)
    elif machine.arch == versions.TURING and not will_be_used:
        summary = f"Triton {machine.triton} cannot run SageAttention on an RTX 20 or GTX 16 card."
        fix = "Nothing is needed. Where it can, auto uses comfy-kitchen's 8-bit kernel instead."
        yield Finding("triton-turing", "info", summary, fix)
