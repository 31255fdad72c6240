"""Fingerprints of everything that a stored result depends on."""

from __future__ import annotations

import hashlib
import importlib
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ...kernels import installed
from ...kernels.contract import Kernel
from ...kernels.signature import Device
from ...messages.message import Text, say
from ..system import driver
from ..system.findings import Finding, Findings, brief
from ..system.paths import PACK
from . import fingerprint

CODE_SUFFIXES = (".py", ".so", ".pyd", ".dll")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _code_in(place: Path, pattern: str) -> list[Path]:
    paths = sorted(place.glob(pattern)) if place.is_dir() else [place]
    return [path for path in paths if path.suffix in CODE_SUFFIXES and path.is_file()]


def files(place: Path | None, pattern: str = "**/*") -> str:
    """Builds that differ often share a version number, so their files are what counts."""
    if place is None:
        return "absent"
    found = _code_in(place, pattern)
    return digest(*((path.name, (info := path.stat()).st_size, info.st_mtime_ns) for path in found))


def own_code(*places: str) -> str:
    """By content, so that an update which leaves these files alone keeps the stored results."""
    found = [path for place in places for path in _code_in(PACK / place, "**/*")]
    return digest(*(path.read_bytes().replace(b"\r\n", b"\n") for path in found))


def machine(device: Device) -> str:
    """Stored timings are found by this, so its parts and their order cannot change."""
    return digest(
        device.name,
        device.arch,
        driver.version(),
        sys.version_info[:2],
        str(torch.__version__),
        torch.version.git_version,
        installed.version("triton"),
        files(installed.location("triton"), "_C/*"),
    )


def library(kernel: Kernel) -> str:
    """Of the files that do the kernel's work. torch and Triton count as part of the machine."""
    if "triton" in kernel.packages:
        return own_code("kernels/triton_kernels")
    names = [name for name in kernel.packages if name != "torch"]
    return digest(*(files(installed.location(name)) for name in names))


@dataclass(frozen=True)
class Build:
    is_installed: bool
    problem: Text = ""  # why it cannot be used, if it cannot
    version: str = ""
    files: str = ""  # their fingerprint when it was loaded


def _load(kernel: Kernel) -> Build:
    package = kernel.packages[0]
    if not any(map(installed.location, kernel.packages)):
        return Build(False, say("refusal.absent", package=package))
    try:
        return Build(True, files=fingerprint.library(kernel), version=kernel.load())
    except Exception as error:
        return Build(True, say("refusal.does_not_load", package=package, error=brief(error)))


class Builds:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._loaded: dict[Kernel, Build] = {}
        self._machines: dict[Device, str] = {}

    def of(self, kernel: Kernel) -> Build:
        """The first call imports the library."""
        if kernel not in self._loaded:
            self._loaded[kernel] = _load(kernel)
        return self._loaded[kernel]

    def device_refusals(self, kernel: Kernel, device: Device) -> list[Text]:
        """Why this build cannot run on the device at all. A library's own probe may raise."""
        if device.kind not in kernel.support.vendors:
            return Kernel.device_refusals(kernel, device)
        if problem := self.of(kernel).problem:
            return [problem]
        try:
            return kernel.device_refusals(device)
        except Exception as error:
            return [say("refusal.probe_raised", error=brief(error))]

    def machine(self, device: Device) -> str:
        if device not in self._machines:
            self._machines[device] = fingerprint.machine(device)
        return self._machines[device]

    def fingerprint(self, kernel: Kernel, device: Device) -> str:
        build = self.of(kernel)
        return fingerprint.digest(self.machine(device), kernel.name, build.version, build.files)

    def is_outdated(self, kernel: Kernel) -> bool:
        """A child process would test the new files, while this one would go on with the old."""
        build, package = self.of(kernel), kernel.packages[0]
        if not build.files or build.files == fingerprint.library(kernel):
            return False
        problem = say("refusal.replaced", package=package)
        self._loaded[kernel] = replace(build, problem=problem)
        summary = say("guard.replaced_finding", package=package)
        fix = say("guard.replaced_fix")
        self._findings.note(Finding(f"restart-to-load:{package}", "warning", summary, fix))
        return True

    def forget_failures(self) -> None:
        """So that a package that was installed or mended since is tried again."""
        importlib.invalidate_caches()
        self._loaded = {kernel: build for kernel, build in self._loaded.items() if build.files}
