"""Decides what the install script does on this machine, or why there is none."""

from __future__ import annotations

from dataclasses import dataclass
from urllib.parse import unquote

from ....messages.message import Text, say
from ...system.findings import sentences
from ..advice import torch_faults, triton_faults
from ..probes import releases
from ..probes.evidence import Evidence
from ..probes.imports import Package
from ..probes.machine import Machine
from ..probes.releases import dotted
from ..triton import ptxas, versions
from ..wheels import build_tags, sage_releases

HEADER_FOLDERS = ("include", "libs")  # beside python.exe


class NoScript(Exception):
    """Raised with the reason, for the user."""


@dataclass(frozen=True)
class Install:
    requirement: str  # for pip: a name with versions, or a link
    folders: tuple[str, ...]  # what it replaces in site-packages
    description: Text


@dataclass(frozen=True)
class Plan:
    installs: tuple[Install, ...]
    headers: str | None = None  # a link to the folders include and libs

    @property
    def folders(self) -> list[str]:
        packages = [folder for install in self.installs for folder in install.folders]
        return packages + list(HEADER_FOLDERS if self.headers else ())

    @property
    def steps(self) -> list[Text]:
        headers: list[Text] = [say("install.headers")]
        return [install.description for install in self.installs] + (
            headers if self.headers else []
        )


def _check_the_machine(machine: Machine) -> None:
    if not machine.arch:
        raise NoScript(say("install.no_gpu"))
    if machine.arch < versions.TURING:
        raise NoScript(say("install.old_gpu"))
    for finding in torch_faults.findings(machine):
        if finding.severity != "info":
            raise NoScript(say("install.fix_first", problem=finding.summary))
    if not machine.torch.cuda:
        raise NoScript(say("install.no_cuda"))


def _sage_can_stay(machine: Machine, sage: Package) -> bool:
    if sage.state == "unknown":
        raise NoScript(say("install.sage_unchecked"))
    if sage.shadow:
        raise NoScript(say("install.sage_hidden", folder=sage.shadow))
    if releases.parse(sage.version) < ((2,) if machine.windows else (1,)):
        return False
    misfits = {each.tag for each in build_tags.judge(machine, sage.build) if each.fits is False}
    if sage.state == "working":
        return "GPU" not in misfits
    # Triton is imported first, so its fault can hide one in the compiled parts.
    return "triton" in sage.through and not misfits and (bool(sage.build) or not sage.links_torch)


def _sage(machine: Machine) -> Install:
    folders = ("sageattention", "sageattention-*")
    if not machine.windows:
        description = say("install.sage_1")
        return Install(sage_releases.LINUX_REQUIREMENT, folders, description)
    if not (url := sage_releases.windows_wheel(machine)):
        raise NoScript(
            say(
                "install.no_wheel",
                torch=machine.torch.version,
                python=dotted(machine.python[:2]),
                arch=machine.arch,
            )
        )
    version = unquote(url).rpartition("/")[2].split("-")[1]
    return Install(url, folders, say("install.sage", version=version))


def _triton_can_stay(machine: Machine, evidence: Evidence) -> bool:
    own, progress = machine.triton_series, evidence.triton
    if progress.ran_out:
        raise NoScript(say("install.triton_unchecked"))
    suits = versions.serves_the_gpu(machine, own) and (machine.arch < 100 or own >= (3, 3))
    works = progress.failed is None or (
        progress.failed == "C helper" and bool(evidence.needs.missing_headers)
    )
    is_sound = works and not triton_faults.breaks_torch(evidence)
    return bool(evidence.slots) and suits and is_sound


def _triton(machine: Machine) -> list[Install]:
    if not (release := versions.triton_worth_adding(machine)):
        if versions.paired_triton(machine) is None:
            raise NoScript(say("install.triton_unknown", torch=machine.torch.version))
        raise NoScript(say("install.turing", torch=machine.torch.version))
    found = [
        Install(
            versions.triton_requirement(machine, release),
            ("triton", "triton-*", "triton_windows-*", "pytorch_triton-*"),
            say("install.triton", release=dotted(release)),
        )
    ]
    if release <= (3, 4) and "setuptools" not in machine.packages:
        folders = ("setuptools", "setuptools-*", "_distutils_hack")
        found.append(Install("setuptools", folders, say("install.setuptools")))
    if versions.has_old_bitsandbytes(machine):
        description = say("install.bitsandbytes")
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
            raise NoScript(say("install.fix_first", problem=sentences(need.summary, need.fix)))
    return url


def make(machine: Machine, evidence: Evidence) -> Plan:
    """Raises NoScript where nothing fits, or where nothing needs doing."""
    _check_the_machine(machine)
    sage = evidence.packages["sageattention"]
    triton = [] if _triton_can_stay(machine, evidence) else _triton(machine)
    keeps_sage = _sage_can_stay(machine, sage) and (sage.state == "working" or bool(triton))
    plan = Plan((*triton, *([] if keeps_sage else [_sage(machine)])), _headers(machine, evidence))
    if not plan.steps:
        raise NoScript(say("install.already", version=sage.version))
    return plan
