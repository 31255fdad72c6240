"""Checks the CUDA toolkits, and whether an extension such as SageAttention would compile."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..system import process
from ..system.findings import Finding
from . import toolkits
from .machine import Machine, dotted, numbers
from .toolkits import Toolkit

# SageAttention 2.2's own build requirements: name, least, first that is too new.
BUILD_TOOLS = (
    ("setuptools", (62,), (75,)),
    ("wheel", (0, 38), (0, 44)),
    ("packaging", (21,), (24,)),
)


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
        f"set CUDA_HOME and CUDA_PATH to {fitting.folder} and put its bin folder first on PATH"
        if fitting
        else f"install CUDA Toolkit {machine.torch.cuda}"
    )
    if used is None or used.nvcc is None:
        yield f"No nvcc would be found: {remedy}."
    elif used.version[:1] != wanted:
        yield (
            f"The build would use CUDA {dotted(used.version)} from {used.folder}, but torch is "
            f"built with {machine.torch.cuda}: {remedy}."
        )
    elif first := toolkits.on_path(machine, "nvcc")[:1]:
        if (winner := first[0].resolve().parent.parent) != used.folder.resolve():
            yield f"The nvcc of {winner} wins on PATH over that of {used.folder}: {remedy}."


def obstacles(machine: Machine, installed: list[Toolkit]) -> list[str]:
    """What stands in the way of compiling an extension. Empty means ready."""
    if not machine.torch.cuda:
        return ["torch is not a CUDA build."]
    source = toolkit_for_builds(machine)
    used = toolkits.describe(machine, source[0]) if source else None
    found = [*_nvcc_problems(machine, installed, used), _compiler_problem(machine, used)]
    for name, least, too_new in BUILD_TOOLS:
        if not least <= numbers(machine.packages.get(name)) < too_new:
            has = machine.packages.get(name, "none")
            bounds = f"{name}>={dotted(least)},<{dotted(too_new)}"
            found.append(f"SageAttention's build asks for {bounds}, and this Python has {has}.")
    return [text for text in found if text]


def toolkit_findings(machine: Machine, installed: list[Toolkit]) -> Iterator[Finding]:
    for variable in toolkits.VARIABLES:
        if (value := machine.variable(variable)) and not os.path.isdir(Path(value, "bin")):
            summary = (
                f"{variable} is {value}, which is not a CUDA toolkit. Builds look there first."
            )
            fix = f"Set it to {installed[0].folder}, or remove it." if installed else "Remove it."
            yield Finding(f"toolkit-variable:{variable}", "warning", summary, fix)
    for kit in installed if machine.windows else ():
        # CUDA 13 moved its DLLs into bin\x64.
        if not [*kit.folder.glob("bin/cudart64_*.dll"), *kit.folder.glob("bin/x64/cudart64_*.dll")]:
            summary = (
                f"The toolkit in {kit.folder} has no cudart64_*.dll, so extensions built with it "
                'can fail with "DLL load failed".'
            )
            fix = "Run that toolkit's installer again with Runtime selected, or uninstall it."
            yield Finding(f"toolkit-no-cudart:{kit.folder.name}", "warning", summary, fix)


def readiness(machine: Machine, problems: list[str]) -> Finding:
    state = "is not ready" if problems else "is ready"
    return Finding(
        "build-readiness",
        "info",
        f"This machine {state} to compile SageAttention 2. A prebuilt wheel needs none of that.",
        "Try a prebuilt wheel first. To compile, run this in SageAttention's source folder; "
        "with pip's build isolation on, the build cannot see your torch.",
        machine.pip("install", "--no-build-isolation", "--no-deps", "."),
        "\n".join(problems),
    )
