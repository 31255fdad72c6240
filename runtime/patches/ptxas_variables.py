"""Points Triton at the chosen ptxas. Only this process's environment changes."""

from __future__ import annotations

import os
import sys

from ...messages.message import say
from ..doctor import machine, ptxas
from .patch import Hook


def _forget_tritons_choice() -> None:
    """Clears the caches in which Triton up to 3.3 keeps the first ptxas that it finds."""
    compiler = sys.modules.get("triton.backends.nvidia.compiler")
    for name in ("_path_to_binary", "get_ptxas", "get_ptxas_version"):
        getattr(getattr(compiler, name, None), "cache_clear", str)()


class PtxasVariables(Hook):
    """Sets the variables that tell Triton which ptxas to run."""

    name = say("hook.ptxas")
    slots: list[ptxas.Slot] | None = None

    def install(self) -> None:
        self.slots = ptxas.choose(machine.at_a_glance())
        self.patches.add("", self._forget)
        for name, value in ptxas.variables(self.slots).items():
            self.patches.replace(os.environ, name, value)
        _forget_tritons_choice()
        found = [
            say("hook.ptxas_slot", version=slot.version, source=slot.source)
            if slot.path
            else say("hook.ptxas_none")
            for slot in self.slots
        ]
        self.detail = say("hook.ptxas_found", found=found) if found else say("hook.ptxas_unneeded")

    def _forget(self) -> None:
        self.slots = None
        _forget_tritons_choice()
