"""Which build of each backend this process has loaded."""

from __future__ import annotations

import importlib
from dataclasses import dataclass, replace

from ...kernels import installed
from ...kernels.contract import Kernel
from ...kernels.signature import Device
from ...messages.message import Text, say
from ..system.findings import Finding, Findings, brief
from . import fingerprint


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
