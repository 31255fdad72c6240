"""Which build of each backend is loaded, and the fingerprints that stored results are found by."""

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
from ...kernels.triton_kernels import cubins
from ...messages.message import Text, say
from ..system import driver
from ..system.findings import Finding, Findings, brief
from ..system.paths import PACK

CODE_SUFFIXES = (".py", ".so", ".pyd", ".dll")


def digest(*parts: object) -> str:
    """Hashes the `repr` of its parts, whose form therefore must not change."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _code_in(place: Path, pattern: str) -> list[Path]:
    paths = sorted(place.glob(pattern)) if place.is_dir() else [place]
    return [path for path in paths if path.suffix in CODE_SUFFIXES and path.is_file()]


def files(place: Path | None, pattern: str = "**/*") -> str:
    """Fingerprints a package by its files, since builds that differ often share a version."""
    if place is None:
        return "absent"
    found = _code_in(place, pattern)
    return digest(*((path.name, (info := path.stat()).st_size, info.st_mtime_ns) for path in found))


def own_code(*places: str) -> str:
    """Fingerprints our files by content, so an update that leaves them alone keeps the results."""
    found = [path for place in places for path in _code_in(PACK / place, "**/*")]
    return digest(*(path.read_bytes().replace(b"\r\n", b"\n") for path in found))


def machine(device: Device) -> str:
    """Fingerprints the GPU, its driver, torch and Triton. Stored timings depend on this order."""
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
    """Fingerprints the files that do a kernel's work. torch and Triton count as the machine."""
    if kernel.is_own:
        return own_code("kernels/triton_kernels")
    names = [name for name in kernel.packages if name != "torch"]
    return digest(*(files(installed.location(name)) for name in names))


@dataclass(frozen=True)
class Build:
    """The state of a backend's library in this process."""

    is_installed: bool
    problem: Text = ""  # why it cannot be used, if it cannot
    version: str = ""
    files: str = ""  # their fingerprint when it was loaded


def _load(kernel: Kernel) -> Build:
    package = kernel.packages[0]
    if not any(map(installed.location, kernel.packages)):
        return Build(False, say("refusal.absent", package=package))
    try:
        return Build(True, files=library(kernel), version=kernel.load())
    except Exception as error:
        return Build(True, say("refusal.does_not_load", package=package, error=brief(error)))


class Builds:
    """Loads each backend's library once, and remembers how that went."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._loaded: dict[Kernel, Build] = {}
        self._machines: dict[Device, str] = {}

    def of(self, kernel: Kernel) -> Build:
        """Returns a kernel's build. The first call imports its library."""
        if kernel not in self._loaded:
            self._loaded[kernel] = _load(kernel)
        return self._loaded[kernel]

    def device_refusals(self, kernel: Kernel, device: Device) -> list[Text]:
        """Returns why this build cannot run on the device at all."""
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
            self._machines[device] = machine(device)
        return self._machines[device]

    def fingerprint(self, kernel: Kernel, device: Device) -> str:
        """Fingerprints a kernel's build on this machine."""
        build = self.of(kernel)
        is_compiled_here = kernel.is_own and cubins.shipped(device.arch).problem
        version = "compiled here" if is_compiled_here else build.version
        return digest(self.machine(device), kernel.name, version, build.files)

    def is_outdated(self, kernel: Kernel) -> bool:
        """Says whether its files have changed since it was loaded, and then sets it aside.

        A child process would test the new files, while this one would go on with the old.
        """
        build, package = self.of(kernel), kernel.packages[0]
        if not build.files or build.files == library(kernel):
            return False
        problem = say("refusal.replaced", package=package)
        self._loaded[kernel] = replace(build, problem=problem)
        found = Finding.of("guard.replaced", "warning", "restart-to-load", package, package=package)
        self._findings.note(found)
        return True

    def forget_failures(self) -> None:
        """Lets a package that was installed or repaired since be tried again."""
        importlib.invalidate_caches()
        self._loaded = {kernel: build for kernel, build in self._loaded.items() if build.files}
