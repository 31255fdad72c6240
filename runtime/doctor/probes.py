"""Tries what is installed. Everything that the doctor then says is judged from this alone."""

from __future__ import annotations

import importlib.machinery
import json
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from ...kernels import installed
from ...messages.message import Text
from ..system.findings import Finding, lines, progress
from . import builds, ptxas, start_failures, torch_checks, tracebacks, triton_probe
from .inventory import parse_release
from .machine import Machine
from .start_failures import Startup
from .tracebacks import Trace
from .triton_probe import Progress

SAGE, KITCHEN = "sageattention", "comfy_kitchen"
TIME_LIMIT = 120.0
# The module that holds the real work, and the function in it.
ENTRIES = {
    "sageattention": ("sageattention.core", "sageattn"),
    "flash_attn": ("flash_attn.flash_attn_interface", "flash_attn_func"),
    "xformers": ("xformers.ops", "memory_efficient_attention"),
}
# These import next to nothing until a part of them is asked for.
LAZY = {
    "diffusers": "diffusers.models.attention_processor",
    "transformers": "transformers.modeling_utils",
}
State = Literal["absent", "broken", "stub", "working", "unknown"]
COMPILER = "torch._dynamo"  # ComfyUI imports it at its start, and it imports Triton
# By import name, with the distribution. They load Triton or a kernel without declaring it.
NEIGHBOURS = {
    "comfy_kitchen": "comfy-kitchen",
    "bitsandbytes": "bitsandbytes",
    "torchao": "torchao",
    "sageattn3": "sageattn3",
    "flash_attn_interface": "flash_attn_3",
    "spas_sage_attn": "spas_sage_attn",
    "block_sparse_attn": "block_sparse_attn",
    "natten": "natten",
    "nunchaku": "nunchaku",
    "sdnq": "sdnq",
    "hqq": "hqq",
    "deepspeed": "deepspeed",
}
# These load an attention package wherever they find one. They are slow, so only then are tried.
USERS = ("diffusers", "transformers", "kornia", "peft")
_NEEDS_A_SUSPECT = re.compile(
    r"(triton([-_]windows)?|flash[-_]attn|xformers|sageattention|bitsandbytes)(?![\w.-])(?!.*extra)",
    re.IGNORECASE,
)
# The modules that compute attention, with their compiled parts.
LIBRARIES = (
    *("triton", KITCHEN, *ENTRIES, "mslk", "sageattn3", "spas_sage_attn", "block_sparse_attn"),
    *("natten", "flash_attn_interface", "flash_attn_2_cuda", "flash_attn_3"),
)


@dataclass(frozen=True)
class Package:
    """An attention library, or a package that can fail with one, and how its import went."""

    name: str  # as it is imported
    state: State = "absent"
    version: str = ""
    distribution: str = ""  # as pip knows it
    build: str = ""  # the tags that say which torch and CUDA it is for
    links_torch: bool = False  # it has parts that were compiled against one torch
    shadow: str | None = None  # a folder that Python finds first
    trace: Trace | None = None  # of its failed import
    on_gpu: Text | None = None  # how one call of it failed; empty if it ran, None if untried

    @property
    def label(self) -> str:
        """Its name and version."""
        return f"{self.distribution or self.name} {self.version}".strip()

    @property
    def cause(self) -> Text:
        """The error of its failed import, if it had one."""
        return self.trace.error if self.trace else ""

    @property
    def fails_in_triton(self) -> bool:
        """Whether Triton, or the lack of it, stops its import."""
        return self.state == "broken" and bool(self.trace and self.trace.involves("triton"))


def _state_of(name: str) -> State:
    """Imports a package, and tells whether its attention is in it."""
    importlib.import_module("torch")  # compiled extensions find its DLLs only once it is loaded
    package = importlib.import_module(LAZY.get(name, name))
    if name == KITCHEN:
        return "working" if getattr(package, "int8_attention_is_available", bool)() else "stub"
    if name not in ENTRIES:
        return "working"
    module, function = ENTRIES[name]
    try:
        return "working" if hasattr(importlib.import_module(module), function) else "stub"
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        return "stub"


def _call_xformers() -> None:
    import torch

    attend = importlib.import_module("xformers.ops").memory_efficient_attention
    tokens = torch.ones(1, 256, 2, 128, dtype=torch.float16, device="cuda")
    attend(tokens, tokens, tokens).sum().item()


def probe(packages: Sequence[Package]) -> list[Package]:
    """Returns each package with its state. After one that fails, a new child goes on."""
    if not packages:
        return []
    progress.debug(f"Loading these packages: {', '.join(each.name for each in packages)}")
    done = tracebacks.attempt([partial(_state_of, each.name) for each in packages], TIME_LIMIT)
    found = [replace(each, state=state) for each, state in zip(packages, done.values, strict=False)]
    if done.trace:
        state: State = "unknown" if done.ran_out else "broken"
        found.append(replace(packages[len(found)], state=state, trace=done.trace))
    return found + probe(packages[len(found) :])


def try_xformers() -> Text | None:
    """Makes one call of xformers in a child process, which on the wrong GPU it ends.

    It returns how the call failed: empty where it ran, and None where memory or time ran out.
    """
    done = tracebacks.attempt([partial(_call_xformers)], TIME_LIMIT)
    return (
        None if done.ran_out else lines(done.printed[-300:], done.trace.error if done.trace else "")
    )


def _shadow(machine: Machine, name: str, proper: Path) -> str | None:
    """Returns a source folder that Python finds before the installed package."""
    if not (proper / "__init__.py").is_file():
        return None  # an editable install lives in its source folder
    beside_main = machine.comfyui / name if machine.comfyui else None
    if beside_main and (beside_main / "__init__.py").is_file():
        return str(beside_main)
    found = installed.location(name)
    return str(found) if found and found.resolve() != proper.resolve() else None


def _xformers_build(folder: Path, version: str) -> str:
    try:
        built = json.loads((folder / "cpp_lib.json").read_bytes())["version"]["torch"]
    except (OSError, ValueError, LookupError, TypeError):
        return ""
    torch, _, cuda = str(built).partition("+")
    stable_abi = parse_release(version) >= (0, 0, 35)
    return f"{cuda}torch{torch}{'andhigher' if stable_abi else ''}"


def describe(machine: Machine, name: str, distribution: str) -> Package:
    """Describes a package without importing it, so an installed one's state is unknown."""
    if (folder := installed.location(name)) is None:
        return Package(name, distribution=distribution)
    if not (found := machine.inventory.get(distribution)):
        return Package(name, "unknown", shadow=str(folder))  # pip does not know it
    build = found.version.partition("+")[2]
    if name == "xformers":
        build = _xformers_build(folder, found.version) or build
    links_torch = found.is_compiled and builds.is_torch_extension(distribution, build)
    shadow = _shadow(machine, name, found.site / name)
    return Package(name, "unknown", found.version, distribution, build, links_torch, shadow)


def candidates(machine: Machine) -> dict[str, Package]:
    """Describes each package that does attention, or that Triton or one of those can break."""
    names = {name: name for name in ENTRIES} | NEIGHBOURS
    for each in machine.inventory.all:
        is_dependent = each.name != "torch" and any(map(_NEEDS_A_SUSPECT.match, each.declared))
        if is_dependent and f"{each.module}/__init__.py" in each.files:
            names.setdefault(each.module, each.name)
    # Unlike `installed.location`, it also finds the bare folder that an uninstall can leave.
    finds = importlib.machinery.PathFinder.find_spec
    if any(installed.location(x) or finds(x) for x in ("flash_attn", "xformers", "bitsandbytes")):
        names |= {name: name for name in USERS}
    packages = {name: describe(machine, name, known_as) for name, known_as in names.items()}
    if (machine.triton or finds("triton")) and not builds.triton_pairs(machine):
        packages[COMPILER] = Package(COMPILER, "unknown")
    return packages


KITCHENS_CUDA = (13, 0)


@dataclass(frozen=True)
class Evidence:
    """What came of importing the packages, compiling with Triton and starting ComfyUI."""

    packages: Mapping[str, Package]
    triton: Progress = field(default_factory=Progress)
    needs: Mapping[str, list[Finding]] = field(default_factory=dict)  # by Triton's stage
    slots: list[ptxas.Slot] = field(default_factory=list)
    startup: Startup = field(default_factory=Startup)
    cache: list[Finding] = field(default_factory=list)  # what is wrong with Triton's

    @property
    def unmet_needs(self) -> list[Finding]:
        """All that Triton lacks for the stages that it has not passed."""
        stages = (stage for stage in self.needs if stage not in self.triton.passed)
        return [need for stage in stages for need in self.needs[stage]]

    @property
    def triton_breaks_torch(self) -> bool:
        """Whether torch's compiler, which ComfyUI imports, fails because of Triton."""
        return COMPILER in self.packages and self.packages[COMPILER].fails_in_triton

    def has_kitchen(self, machine: Machine) -> bool:
        """Tells whether comfy-kitchen's 8-bit attention runs on this machine."""
        loads = (machine.driver_cuda or KITCHENS_CUDA) >= KITCHENS_CUDA
        return loads and self.packages[KITCHEN].state == "working"


def gather(machine: Machine, chosen: list[ptxas.Slot] | None = None) -> Evidence:
    """Runs every probe, side by side. `chosen` is the ptxas in force, if the router has set one."""
    slots = ptxas.choose(machine) if chosen is None else chosen
    packages = candidates(machine)
    # With a torch that does not import, they would only echo it.
    present = [p for p in packages.values() if p.state != "absent" and not machine.torch.error]
    variables, on_gpu = ptxas.variables(slots), torch_checks.uses_the_gpu(machine)
    with ThreadPoolExecutor() as pool:
        startup = pool.submit(
            start_failures.gather, machine.comfyui, on_gpu, not machine.torch.error
        )
        staged = pool.submit(triton_probe.run_stages, machine, variables, on_gpu) if slots else None
        packages |= {package.name: package for package in probe(present)}
        if on_gpu and packages["xformers"].state == "working":
            packages["xformers"] = replace(packages["xformers"], on_gpu=try_xformers())
    triton = staged.result() if staged else Progress()
    needs, cache = triton_probe.by_stage(machine), triton_probe.cache_findings(machine)
    return Evidence(packages, triton, needs, slots, startup.result(), list(cache) if slots else [])
