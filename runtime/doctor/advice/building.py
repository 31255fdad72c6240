"""Checks the CUDA toolkits, and whether an extension such as SageAttention would compile."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ...system import process
from ...system.findings import Finding
from ..probes import toolkits
from ..probes.machine import Machine, dotted, numbers
from ..probes.toolkits import Toolkit


def toolkit_for_builds(machine: Machine) -> tuple[Path, str] | None:
    """The toolkit that torch's extension builder takes, and why."""
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if value := machine.variable(variable):
            return Path(value), variable
    first = toolkits.on_path(machine, "nvcc")[:1]
    return (first[0].resolve().parent.parent, "PATH") if first else None


def _compiler_problem(machine: Machine, toolkit: Toolkit | None) -> str | None:
    found = toolkits.on_path(machine, "cl" if machine.windows else "g++")
    if not found and machine.windows:
        return (
            "cl.exe is not on PATH: install the Visual Studio 2022 Build Tools with C++, and build "
            'in their "x64 Native Tools Command Prompt".'
        )
    if not found:
        return "g++ is not on PATH: install it."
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
    return (
        f"{found[0]} is too new for this toolkit's nvcc: use an older compiler."
        if too_new
        else None
    )


def _nvcc_problems(
    machine: Machine, installed: list[Toolkit], used: Toolkit | None
) -> Iterator[str]:
    wanted = numbers(machine.torch.cuda)[:1]
    fitting = next((kit for kit in installed if kit.nvcc and kit.version[:1] == wanted), None)
    remedy = (
        f"Set CUDA_HOME and CUDA_PATH to {fitting.folder}, and put its bin folder first on PATH."
        if fitting
        else f"Install CUDA Toolkit {machine.torch.cuda}."
    )
    if used is None or used.nvcc is None:
        yield f"No nvcc would be found. {remedy}"
    elif used.version[:1] != wanted:
        yield (
            f"The build would use CUDA {dotted(used.version)} from {used.folder}, but torch is "
            f"built with {machine.torch.cuda}. {remedy}"
        )
    elif first := toolkits.on_path(machine, "nvcc")[:1]:
        if (winner := first[0].resolve().parent.parent) != used.folder.resolve():
            yield f"The nvcc of {winner} wins on PATH over that of {used.folder}. {remedy}"


def obstacles(machine: Machine, installed: list[Toolkit]) -> list[str]:
    """What stands in the way of compiling an extension. Empty means ready."""
    if not machine.torch.cuda:
        return ["torch is not a CUDA build."]
    source = toolkit_for_builds(machine)
    used = toolkits.describe(machine, source[0]) if source else None
    found = [*_nvcc_problems(machine, installed, used), _compiler_problem(machine, used)]
    # Without build isolation pip ignores the versions that the source asks for, and installs none.
    if not (setuptools := numbers(machine.packages.get("setuptools"))):
        found.append("The package setuptools is not installed.")
    elif setuptools < (70, 1) and "wheel" not in machine.packages:
        found.append("The package wheel is not installed, and this setuptools needs it.")
    return [text for text in found if text]


def toolkit_findings(machine: Machine, installed: list[Toolkit]) -> Iterator[Finding]:
    for variable in toolkits.VARIABLES:
        if (value := machine.variable(variable)) and not os.path.isdir(Path(value, "bin")):
            summary = (
                f"{variable} is {value}, which is not a CUDA toolkit. Builds look there first."
            )
            fix = "This matters only if you compile packages. If you do, remove the variable."
            yield Finding(f"toolkit-variable:{variable}", "info", summary, fix)
    for kit in installed if machine.windows else ():
        # CUDA 13 moved its DLLs into bin\x64.
        if not [*kit.folder.glob("bin/cudart64_*.dll"), *kit.folder.glob("bin/x64/cudart64_*.dll")]:
            summary = (
                f"The toolkit in {kit.folder} has no cudart64_*.dll, so extensions built with it "
                'can fail with "DLL load failed".'
            )
            fix = "If you compile packages, run that toolkit's installer again with Runtime."
            yield Finding(f"toolkit-no-cudart:{kit.folder.name}", "info", summary, fix)


def readiness(machine: Machine, problems: list[str]) -> Finding:
    summary = "This machine is ready to compile SageAttention 2."
    if problems:
        summary = "This machine is not ready to compile SageAttention 2."
    return Finding(
        "build-readiness",
        "info",
        summary,
        "You can do without it. To compile it, fix whatever is listed below, get the source from "
        "https://github.com/thu-ml/SageAttention, and run this command in its folder.",
        machine.pip("install", "--no-build-isolation", "--no-deps", "."),
        "\n".join(problems),
    )
