"""All that the router remembers, but for its plans, which are made from this."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ...kernels.contract import Kernel
from ...kernels.registry import all_kernels
from ..calls.hardware import Hardware
from ..calls.scope import INSIDE_NODE, Scope
from ..guards.safety import Safety
from ..guards.verdicts import Verdict
from ..system.home import Home, Store
from ..system.host import Host
from ..system.settings import Settings, SettingsFile
from .ledger.last_run import LastRun
from .ledger.ledger import Ledger
from .tuning.timings import Timings


class State:
    def __init__(
        self,
        home: Home | None = None,
        hardware: Hardware | None = None,
        kernels: Iterable[Kernel] | None = None,
    ) -> None:
        self.home, self.hardware, self.host = home or Home(), hardware or Hardware(), Host()
        self.findings = self.home.findings
        self.kernels = {k.name: k for k in (all_kernels() if kernels is None else kernels)}
        self.settings_file = SettingsFile(self.home)
        self.settings: Settings = self.settings_file.read()
        self.ledger = Ledger(self.invalidate)
        self.safety = Safety(self.home, self.host, self.invalidate, self.ledger.note_repair)
        self.timings = Timings(self.home, self.safety.builds, self.kernels)
        self.offers = Store(self.home, "offers.json")  # those that the user has answered
        self.last_run = LastRun(self.home, self.ledger)
        self.outside_nodes = Scope()
        self.running = self.outside_nodes  # for threads, which do not inherit their node's context
        self.invalidate()

    def invalidate(self) -> None:
        """Drop every plan. Whatever may change a route calls this, and nothing else."""
        raise NotImplementedError

    def apply_settings(self) -> None:
        if (fresh := self.settings_file.read()) != self.settings:
            self.settings = fresh
            self.invalidate()

    def allowed_kernels(self) -> list[Kernel]:
        kernels = self.kernels.values()
        return [k for k in kernels if k.switch is None or getattr(self.settings, k.switch)]

    def failed_self_test(self, backend: str, device: torch.device) -> Verdict | None:
        """For a pack's call that only the library itself can run. It may wait for the test."""
        kernel = self.kernels.get(backend)
        return (
            self.safety.verdicts.failure(kernel, self.hardware.device(device)) if kernel else None
        )

    def begin_prompt(self, prompt_id: str) -> None:
        self.safety.verdicts.may_precompile = False  # its process takes GPU memory
        self.findings.withdraw("non-finite-inputs")
        self.findings.withdraw("out-of-memory:")
        self.apply_settings()
        self.ledger.begin(prompt_id)

    @property
    def scope(self) -> Scope:
        return INSIDE_NODE.get() or self.running
