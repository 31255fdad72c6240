"""Tries what is installed. Everything that the doctor then says is judged from this alone."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from ..advice import torch_faults
from ..start import survey
from ..start.survey import Start
from ..triton import prerequisites, ptxas, stages
from ..triton.prerequisites import Needs
from ..triton.stages import Progress
from . import imports, inventory, xformers_call
from .imports import Package
from .machine import Machine


@dataclass(frozen=True)
class Evidence:
    packages: Mapping[str, Package]
    triton: Progress = field(default_factory=Progress)
    needs: Needs = field(default_factory=Needs)
    slots: list[ptxas.Slot] = field(default_factory=list)
    start: Start = field(default_factory=Start)


def gather(machine: Machine, chosen: list[ptxas.Slot] | None = None) -> Evidence:
    """`chosen` is the ptxas in force, where the router has set one."""
    slots = ptxas.choose(machine) if chosen is None else chosen
    packages = inventory.take(machine)
    # With a torch that does not import, they would only echo it.
    present = [p for p in packages.values() if p.state != "absent" and not machine.torch.error]
    variables, launch = ptxas.variables(slots), torch_faults.uses_the_gpu(machine)
    with ThreadPoolExecutor() as pool:
        start = pool.submit(survey.take, machine.comfyui, launch, not machine.torch.error)
        staged = pool.submit(stages.run, machine, variables, launch) if slots else None
        packages |= {package.name: package for package in imports.probe(present)}
        if launch and packages["xformers"].state == "working":
            packages["xformers"] = replace(packages["xformers"], on_gpu=xformers_call.run())
    progress = staged.result() if staged else Progress()
    return Evidence(packages, progress, prerequisites.look(machine), slots, start.result())
