"""Decides what the install script does on this machine, or why there is none."""

from __future__ import annotations

from dataclasses import dataclass
from urllib.parse import unquote

from ....messages.message import Text, said_by, say
from ...system.findings import sentences
from .. import builds, ptxas, torch_checks
from ..inventory import dotted, parse_release
from ..machine import Machine
from ..probes import SAGE, Evidence, Package

HEADER_FOLDERS = ("include", "libs")  # beside python.exe


class NoScript(Exception):
    """No script can help here. It is raised with the reason, for the user."""


@dataclass(frozen=True)
class Install:
    """One package that the script installs."""

    requirement: str  # for pip: a name with versions, or a link
    folders: tuple[str, ...]  # what it replaces in site-packages, each with its record
    description: Text


@dataclass(frozen=True)
class InstallPlan:
    """All that the script downloads and replaces."""

    installs: tuple[Install, ...]
    headers: str | None = None  # a link to the folders include and libs

    @property
    def folders(self) -> list[str]:
        """The patterns of the folders that it replaces."""
        packages = [x + end for each in self.installs for x in each.folders for end in ("", "-*")]
        return packages + list(HEADER_FOLDERS if self.headers else ())


def describe(machine: Machine, plan: InstallPlan) -> list[Text]:
    """Lists all that the user reads before saying yes, with the downloads that have no SHA-256."""
    steps = {install.requirement: install.description for install in plan.installs}
    if plan.headers:
        steps[plan.headers] = say("install.headers")
    if names := [each for each in steps if not builds.pinned(machine, each)]:
        return [*steps.values(), say("install.unverified", downloads=names)]
    return [*steps.values(), say("install.verified")]


def _check_the_machine(machine: Machine) -> None:
    if not machine.arch:
        raise NoScript(say("install.no_gpu"))
    if machine.arch < builds.TURING:
        raise NoScript(say("install.old_gpu"))
    for finding in torch_checks.findings(machine):
        if finding.severity != "info":
            raise NoScript(say("install.fix_first", problem=finding.summary))
    if not machine.torch.cuda:
        raise NoScript(say("install.no_cuda"))


def _sage_can_stay(machine: Machine, sage: Package, triton_changes: bool) -> bool:
    if sage.state == "unknown":
        raise NoScript(say("install.sage_unchecked"))
    if sage.shadow:
        raise NoScript(say("install.sage_hidden", folder=sage.shadow))
    if parse_release(sage.version) < ((2,) if machine.windows else (1,)):
        return False
    misfits = {each.tag for each in builds.judge(machine, sage.build) if each.fits is False}
    if sage.state == "working":
        return "GPU" not in misfits
    # Triton is imported first, so its fault can hide one in the compiled parts.
    is_vouched_for = not misfits and (bool(sage.build) or not sage.links_torch)
    return triton_changes and sage.fails_in_triton and is_vouched_for


def _sage(machine: Machine) -> Install:
    if not machine.windows:
        return Install(builds.LINUX_REQUIREMENT, (SAGE,), say("install.sage_1"))
    if not (url := builds.windows_wheel(machine)):
        torch, python = machine.torch.version, dotted(machine.python[:2])
        raise NoScript(say("install.no_wheel", torch=torch, python=python, arch=machine.arch))
    version = unquote(url).rpartition("/")[2].split("-")[1]
    return Install(url, (SAGE,), say("install.sage", version=version))


def _lacks_headers(evidence: Evidence) -> bool:
    return any(need.kind == "python-headers" for need in evidence.unmet_needs)


def _triton_can_stay(machine: Machine, evidence: Evidence) -> bool:
    own, progress = machine.triton_series, evidence.triton
    if progress.ran_out:
        raise NoScript(say("install.triton_unchecked"))
    suits = builds.serves_the_gpu(machine, own) and (machine.arch < 100 or own >= (3, 3))
    works = progress.failed is None or (progress.failed == "C helper" and _lacks_headers(evidence))
    is_sound = works and not evidence.triton_breaks_torch
    return bool(evidence.slots) and suits and is_sound


def _triton(machine: Machine, hopeful: bool) -> list[Install]:
    release = builds.paired_triton(machine) if hopeful else builds.published_pair(machine)
    if not release:
        raise NoScript(builds.without_triton(machine))
    if not builds.serves_the_gpu(machine, release):
        raise NoScript(say("install.turing", torch=machine.torch.version))
    caveat = "" if builds.published_pair(machine) else builds.without_triton(machine)
    told = sentences(say("install.triton", release=dotted(release)), caveat)
    replaced = ("triton", "triton_windows", "pytorch_triton")
    found = [Install(builds.triton_requirement(machine, release), replaced, told)]
    if release <= (3, 4) and "setuptools" not in machine.packages:
        folders = ("setuptools", "_distutils_hack")
        found.append(Install("setuptools", folders, say("install.setuptools")))
    if builds.has_old_bitsandbytes(machine):
        found.append(Install(builds.BITSANDBYTES, ("bitsandbytes",), say("install.bitsandbytes")))
    return found


def _headers(machine: Machine, evidence: Evidence) -> str | None:
    """Returns the link to Python's headers if they are missing. A script meets no other need."""
    url = builds.headers_for(machine) if machine.portable and _lacks_headers(evidence) else None
    needs = [need for need in evidence.unmet_needs if not (url and need.kind == "python-headers")]
    problems = [f for f in ptxas.findings(machine, evidence.slots) if f.severity != "info"]
    for need in (*needs, *problems):
        raise NoScript(say("install.fix_first", problem=sentences(need.summary, need.fix)))
    return url


def make(
    machine: Machine, evidence: Evidence, triton_only: bool = False, hopeful: bool = True
) -> InstallPlan:
    """Plans the install, and raises NoScript where nothing fits or nothing needs doing.

    If `hopeful`, it tries for a Triton that may have been published since this pack was.
    """
    _check_the_machine(machine)
    sage = evidence.packages[SAGE]
    triton = [] if _triton_can_stay(machine, evidence) else _triton(machine, hopeful)
    keeps_sage = triton_only or _sage_can_stay(machine, sage, bool(triton))
    installs = triton if keeps_sage else [*triton, _sage(machine)]
    if (headers := _headers(machine, evidence)) or installs:
        return InstallPlan(tuple(installs), headers)
    if triton_only:
        raise NoScript(say("install.triton_already", version=machine.triton))
    raise NoScript(say("install.already", version=sage.version))


def refusal(machine: Machine, evidence: Evidence, triton_only: bool = False) -> Text | None:
    """Says why the doctor does not offer the script, if it does not."""
    try:
        make(machine, evidence, triton_only, hopeful=False)
    except NoScript as reason:
        return said_by(reason)
    return None
