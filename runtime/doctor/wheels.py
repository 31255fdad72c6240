"""Explains the state of sageattention, flash_attn and xformers."""

from __future__ import annotations

import importlib.metadata
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from ...kernels import installed
from ..system.findings import Finding
from . import versions, wheel_names
from .machine import Machine, numbers


def _mismatches(machine: Machine, package: str) -> list[str]:
    version = machine.packages.get(package, "")
    if package == "xformers" and (folder := installed.location(package)):
        try:
            built = json.loads((folder / "cpp_lib.json").read_bytes())["version"]["torch"]
            torch, _, cuda = str(built).partition("+")
            stable_abi = numbers(version, 3) >= (0, 0, 35)
            version = f"+{cuda}torch{torch}{'andhigher' if stable_abi else ''}"
        except (OSError, ValueError, LookupError, TypeError):
            return []
    return [tag.reason for tag in wheel_names.build_tags(machine, version) if not tag.fits]


def _unusable(machine: Machine, package: str, state: str, cause: str) -> Finding:
    name = f"{package} {machine.packages.get(package, '')}".strip()
    fix = f"Remove it with this command. {wheel_names.what_to_look_for(machine, package)}"
    command = machine.pip("uninstall", "-y", package)
    if state == "stub":
        summary = (
            f"{name} is a stub with no attention in it, which misleads packs that look for it."
        )
        return Finding(f"wheel-stub:{package}", "warning", summary, fix, command, cause)
    summary = f"{name} does not import, so it goes unused and can break packs that import it."
    if mismatches := _mismatches(machine, package):
        summary += f" It is the wrong build: {'; and '.join(mismatches)}."
    elif "'triton'" in cause:
        fix, command = "It needs Triton, which this installs.", versions.triton_install(machine)
    return Finding(f"wheel-broken:{package}", "error", summary, fix, command, cause)


def _shadow(machine: Machine, package: str) -> Path | None:
    """A source folder that Python finds before the installed package."""
    try:
        proper = Path(str(importlib.metadata.distribution(package).locate_file(package)))
    except importlib.metadata.PackageNotFoundError:
        return None
    if not (proper / "__init__.py").is_file():
        return None  # an editable install lives in its source folder
    beside_main = machine.comfyui / package if machine.comfyui else None
    if beside_main and (beside_main / "__init__.py").is_file():
        return beside_main
    found = installed.location(package)
    return found if found and found.resolve() != proper.resolve() else None


def wants_sage_2(machine: Machine) -> bool:
    suited = machine.torch.cuda and any(gpu.arch >= 75 for gpu in machine.gpus)
    return bool(suited) and numbers(machine.packages.get("sageattention")) < (2,)


def findings(machine: Machine, states: Mapping[str, tuple[str, str]]) -> Iterator[Finding]:
    for package, (state, cause) in states.items():
        if shadow := _shadow(machine, package):
            summary = (
                f"{shadow} hides the installed {package}, so its compiled parts are not found."
            )
            yield Finding(
                f"wheel-shadowed:{package}", "error", summary, "Move or rename that folder."
            )
        elif state in ("broken", "stub"):
            yield _unusable(machine, package, state, cause)
        elif state == "working" and (mismatches := _mismatches(machine, package)):
            summary = (
                f"{package} imports, but may crash or lack kernels: {'; and '.join(mismatches)}."
            )
            fix = wheel_names.what_to_look_for(machine, package)
            yield Finding(f"wheel-mismatch:{package}", "warning", summary, fix)
    sage = states.get("sageattention", ("",))[0]
    if wants_sage_2(machine) and sage in ("absent", "working"):
        summary = (
            "SageAttention is not installed. Where it can, auto uses comfy-kitchen's 8-bit kernel."
            if sage == "absent"
            else "SageAttention 1 is installed. Version 2 is faster on long sequences."
        )
        fix = (
            f"{wheel_names.what_to_look_for(machine, 'sageattention')} Or use the fastest backend."
        )
        yield Finding("sage-2-absent", "info", summary, fix)
