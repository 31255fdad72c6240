"""Checks the CUDA toolkits, and whether an extension such as SageAttention would compile."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ....messages.message import Text, say
from ...system import process
from ...system.findings import Finding, lines
from ..probes import toolkits
from ..probes.machine import Machine
from ..probes.releases import dotted
from ..probes.toolkits import Toolkit


def _toolkit_for_builds(machine: Machine) -> Path | None:
    """The one that torch's extension builder takes."""
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if value := machine.variable(variable):
            return Path(value)
    first = toolkits.on_path(machine, "nvcc")[:1]
    return first[0].resolve().parent.parent if first else None


def _compiler_problem(machine: Machine, toolkit: Toolkit | None) -> Text | None:
    found = toolkits.on_path(machine, "cl" if machine.windows else "g++")
    if not found and machine.windows:
        return say("build.no_cl")
    if not found:
        return say("build.no_gxx")
    try:
        limits = (toolkit.folder / "include/crt/host_config.h").read_text() if toolkit else ""
    except (OSError, ValueError):
        return None
    if machine.windows:
        cap = re.search(r"_MSC_VER < \d+ \|\| _MSC_VER >= (\d+)", limits)
        seen = re.search(r"\b19\.(\d+)\.", process.run_tool(found[:1], toolkits.TIME_LIMIT).output)
        too_new = cap and seen and 1900 + int(seen[1]) >= int(cap[1])
    else:
        cap = re.search(r"__GNUC__ > (\d+)", limits)
        seen = re.match(
            r"(\d+)", process.run_tool([found[0], "-dumpversion"], toolkits.TIME_LIMIT).output
        )
        too_new = cap and seen and int(seen[1]) > int(cap[1])
    return say("build.compiler_too_new", compiler=found[0]) if too_new else None


def _nvcc_problems(
    machine: Machine, installed: list[Toolkit], used: Toolkit | None
) -> Iterator[Text]:
    wanted = machine.torch.cuda_series[:1]
    fitting = next((kit for kit in installed if kit.nvcc and kit.version[:1] == wanted), None)
    remedy = (
        say("build.choose_toolkit", folder=fitting.folder)
        if fitting
        else say("build.install_toolkit", cuda=machine.torch.cuda)
    )
    if used is None or used.nvcc is None:
        yield say("build.no_nvcc", remedy=remedy)
    elif used.version[:1] != wanted:
        yield (
            say(
                "build.other_cuda",
                used=dotted(used.version),
                folder=used.folder,
                cuda=machine.torch.cuda,
                remedy=remedy,
            )
        )
    elif first := toolkits.on_path(machine, "nvcc")[:1]:
        if (winner := first[0].resolve().parent.parent) != used.folder.resolve():
            yield say("build.other_nvcc", winner=winner, folder=used.folder, remedy=remedy)


def obstacles(machine: Machine, installed: list[Toolkit]) -> list[Text]:
    """What stands in the way of compiling an extension. Empty means ready."""
    if not machine.torch.cuda:
        return [say("build.no_cuda")]
    folder = _toolkit_for_builds(machine)
    used = toolkits.describe(machine, folder) if folder else None
    found = [*_nvcc_problems(machine, installed, used), _compiler_problem(machine, used)]
    # Without build isolation pip ignores the versions that the source asks for, and installs none.
    if not (setuptools := machine.release_of("setuptools")):
        found.append(say("build.no_setuptools"))
    elif setuptools < (70, 1) and "wheel" not in machine.packages:
        found.append(say("build.no_wheel"))
    return [text for text in found if text]


def toolkit_findings(machine: Machine, installed: list[Toolkit]) -> Iterator[Finding]:
    for variable in toolkits.VARIABLES:
        if (value := machine.variable(variable)) and not os.path.isdir(Path(value, "bin")):
            summary = say("build.bad_variable", variable=variable, value=value)
            fix = say("build.remove_variable")
            yield Finding(f"toolkit-variable:{variable}", "info", summary, fix)
    for kit in installed if machine.windows else ():
        # CUDA 13 moved its DLLs into bin\x64.
        if not [*kit.folder.glob("bin/cudart64_*.dll"), *kit.folder.glob("bin/x64/cudart64_*.dll")]:
            summary = say("build.no_cudart", folder=kit.folder)
            fix = say("build.add_runtime")
            yield Finding(f"toolkit-no-cudart:{kit.folder.name}", "info", summary, fix)


def readiness(machine: Machine, problems: list[Text]) -> Finding:
    summary = say("build.ready")
    if problems:
        summary = say("build.not_ready")
    return Finding(
        "build-readiness",
        "info",
        summary,
        say("build.how"),
        machine.pip("install", "--no-build-isolation", "--no-deps", "."),
        lines(*problems),
    )
