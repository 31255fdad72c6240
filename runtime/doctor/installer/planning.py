"""Decides what the install script does on this machine, or why there is none."""

from __future__ import annotations

from dataclasses import dataclass
from urllib.parse import unquote

from ..advice import torch_faults, triton_faults
from ..probes.evidence import Evidence
from ..probes.imports import Package
from ..probes.machine import Machine, dotted, numbers
from ..triton import ptxas, versions
from ..wheels import build_tags, sage_releases

HEADER_FOLDERS = ("include", "libs")  # beside python.exe


class NoScript(Exception):
    """Its text is the reason, for the user."""


@dataclass(frozen=True)
class Install:
    requirement: str  # for pip: a name with versions, or a link
    folders: tuple[str, ...]  # what it replaces in site-packages
    description: str


@dataclass(frozen=True)
class Plan:
    installs: tuple[Install, ...]
    headers: str | None = None  # a link to the folders include and libs

    @property
    def folders(self) -> list[str]:
        packages = [folder for install in self.installs for folder in install.folders]
        return packages + list(HEADER_FOLDERS if self.headers else ())

    @property
    def steps(self) -> list[str]:
        headers = ["Add the Python headers that Triton needs, from the maker of triton-windows."]
        return [install.description for install in self.installs] + (
            headers if self.headers else []
        )


def _check_the_machine(machine: Machine) -> None:
    if not machine.arch:
        raise NoScript("SageAttention needs an NVIDIA GPU, and this ComfyUI uses none.")
    if machine.arch < versions.TURING:
        raise NoScript("SageAttention needs an RTX 20 or GTX 16 card, or a newer one.")
    for finding in torch_faults.findings(machine):
        if finding.severity != "info":
            raise NoScript(f"The doctor found a problem to fix first. {finding.summary}")
    if not machine.torch.cuda:
        raise NoScript("SageAttention needs a CUDA build of torch.")


def _sage_can_stay(machine: Machine, sage: Package) -> bool:
    if sage.state == "unknown":
        raise NoScript("The installed SageAttention could not be checked. Run the doctor again.")
    if sage.shadow:
        raise NoScript(f"The folder {sage.shadow} would hide SageAttention. Move it first.")
    if numbers(sage.version) < ((2,) if machine.windows else (1,)):
        return False
    misfits = {each.tag for each in build_tags.judge(machine, sage.build) if each.fits is False}
    if sage.state == "working":
        return "GPU" not in misfits
    # Triton is imported first, so its fault can hide one in the compiled parts.
    return "triton" in sage.through and not misfits and (bool(sage.build) or not sage.links_torch)


def _sage(machine: Machine) -> Install:
    folders = ("sageattention", "sageattention-*")
    if not machine.windows:
        description = "Install SageAttention 1.0.6, the newest wheel that its makers publish."
        return Install(sage_releases.LINUX_REQUIREMENT, folders, description)
    if not (url := sage_releases.windows_wheel(machine)):
        raise NoScript(
            f"No known wheel of SageAttention fits torch {machine.torch.version} and Python "
            f"{dotted(machine.python[:2])} on this GPU (sm{machine.arch})."
        )
    version = unquote(url).rpartition("/")[2].split("-")[1]
    return Install(url, folders, f"Install SageAttention {version} from its maker's releases.")


def _triton_can_stay(machine: Machine, evidence: Evidence) -> bool:
    own, progress = numbers(machine.triton), evidence.triton
    if progress.ran_out:
        raise NoScript("The installed Triton could not be checked. Run the doctor again.")
    suits = versions.serves_the_gpu(machine, own) and (machine.arch < 100 or own >= (3, 3))
    works = progress.failed is None or (
        progress.failed == "C helper" and bool(evidence.needs.missing_headers)
    )
    is_sound = works and not triton_faults.breaks_torch(evidence)
    return bool(evidence.slots) and suits and is_sound


def _triton(machine: Machine) -> list[Install]:
    if not (release := versions.triton_worth_adding(machine)):
        if versions.paired_triton(machine) is None:
            raise NoScript(f"It is not known which Triton torch {machine.torch.version} needs.")
        raise NoScript(
            f"On an RTX 20 or GTX 16 card, SageAttention needs a Triton that is not made for "
            f"torch {machine.torch.version}. Where it can, auto uses comfy-kitchen's 8-bit kernel."
        )
    found = [
        Install(
            versions.triton_requirement(machine, release),
            ("triton", "triton-*", "triton_windows-*", "pytorch_triton-*"),
            f"Install Triton {dotted(release)}, which goes with your torch.",
        )
    ]
    if release <= (3, 4) and "setuptools" not in machine.packages:
        folders = ("setuptools", "setuptools-*", "_distutils_hack")
        found.append(Install("setuptools", folders, "Install setuptools, which this Triton needs."))
    if versions.has_old_bitsandbytes(machine):
        description = "Update bitsandbytes, because Triton would break the one that you have."
        found.append(
            Install(versions.BITSANDBYTES, ("bitsandbytes", "bitsandbytes-*"), description)
        )
    return found


def _headers(machine: Machine, evidence: Evidence) -> str | None:
    """Any other need of Triton's is beyond a script."""
    url = None
    problems = [f for f in ptxas.findings(machine, evidence.slots) if f.severity != "info"]
    for need in (*triton_faults.unmet_needs(machine, evidence), *problems):
        if need.id == "python-headers" and machine.portable and sage_releases.headers_for(machine):
            url = sage_releases.headers_for(machine)
        else:
            raise NoScript(f"The doctor found a problem to fix first. {need.summary} {need.fix}")
    return url


def make(machine: Machine, evidence: Evidence) -> Plan:
    """Raises NoScript where nothing fits, or where nothing needs doing."""
    _check_the_machine(machine)
    sage = evidence.packages["sageattention"]
    triton = [] if _triton_can_stay(machine, evidence) else _triton(machine)
    keeps_sage = _sage_can_stay(machine, sage) and (sage.state == "working" or bool(triton))
    plan = Plan((*triton, *([] if keeps_sage else [_sage(machine)])), _headers(machine, evidence))
    if not plan.steps:
        raise NoScript(f"SageAttention {sage.version} is installed already.")
    return plan
