"""Tries what is installed. Everything that the doctor then says is judged from this alone."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from ..system.findings import Finding
from . import dry_run, imports, ptxas, torch_checks, triton_needs, triton_probe
from .dry_run import Startup
from .imports import COMPILER, KITCHEN, Package
from .machine import Machine
from .triton_probe import Progress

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
    packages = imports.candidates(machine)
    # With a torch that does not import, they would only echo it.
    present = [p for p in packages.values() if p.state != "absent" and not machine.torch.error]
    variables, on_gpu = ptxas.variables(slots), torch_checks.uses_the_gpu(machine)
    with ThreadPoolExecutor() as pool:
        startup = pool.submit(dry_run.gather, machine.comfyui, on_gpu, not machine.torch.error)
        staged = pool.submit(triton_probe.run_stages, machine, variables, on_gpu) if slots else None
        packages |= {package.name: package for package in imports.probe(present)}
        if on_gpu and packages["xformers"].state == "working":
            packages["xformers"] = replace(packages["xformers"], on_gpu=imports.try_xformers())
    triton = staged.result() if staged else Progress()
    needs, cache = triton_needs.by_stage(machine), triton_needs.cache_findings(machine)
    return Evidence(packages, triton, needs, slots, startup.result(), list(cache) if slots else [])
