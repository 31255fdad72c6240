"""All that the router remembers."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

import torch

from ...kernels.bounded import Bounded
from ...kernels.call import Call, Runner
from ...kernels.contract import Kernel
from ...kernels.registry import all_kernels
from ...kernels.segments import OffsetCheck
from ...kernels.signature import Signature
from ..calls.caller import Caller
from ..calls.describe import describe_foreign, execution_mode_of, has_plain_tensors, under
from ..calls.hardware import Hardware
from ..calls.scope import INSIDE_NODE, Scope
from ..guards.fingerprint import Builds
from ..guards.health import Health
from ..guards.self_test_cache import SelfTestCache, Verdict
from ..system.host import Host
from ..system.settings import Settings, SettingsFile
from ..system.storage import Home, Store
from .autotune.timings import Timings
from .ledger.ledger import LastRun, Ledger
from .ledger.rows import Count

MOST_PLANS = 1024


class State:
    """The settings, what has been learnt of each backend, and the plans made from those."""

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
        self.ledger = Ledger(self.invalidate, lambda: self.settings)
        self.has_had_prompt = threading.Event()
        self.builds = Builds(self.findings)
        self.self_tests = SelfTestCache(self.home, self.host, self.builds, self.invalidate)
        self.health = Health(
            self.home, self.host, self.builds, self.invalidate, self.ledger.note_repair
        )
        self.offsets = OffsetCheck()
        self.timings = Timings(self.home, self.builds, self.kernels)
        self.offers = Store(self.home, "offers.json")  # those that the user has answered
        self.last_run = LastRun(self.home, self.ledger)
        self.outside_nodes = Scope()
        self.running = self.outside_nodes  # for threads, which do not inherit their node's context
        self.invalidate()

    def invalidate(self) -> None:
        """Drops every plan. Whatever may change a route calls this, and nothing else."""
        self.plans: Bounded[object, Any] = Bounded(MOST_PLANS)
        self.shortcuts: Bounded[object, tuple[Count, Runner | None]] = Bounded(MOST_PLANS)

    @property
    def scope(self) -> Scope:
        """The run of the node that is running, or of the whole program."""
        return INSIDE_NODE.get() or self.running

    def signature_of(self, call: Call, caller: Caller) -> Signature:
        """Describes a call, with the mode that torch is running in."""
        if not has_plain_tensors(call):
            return describe_foreign(call)
        return under(self.hardware.signature_of(call), execution_mode_of(call, caller))

    def apply_settings(self) -> None:
        """Reads the settings again."""
        if (fresh := self.settings_file.read()) != self.settings:
            self.settings = fresh
            self.invalidate()

    def allowed_kernels(self) -> list[Kernel]:
        """Returns the kernels that no setting switches off."""
        kernels = self.kernels.values()
        return [k for k in kernels if k.switch is None or getattr(self.settings, k.switch)]

    def failed_self_test(self, backend: str, device: torch.device) -> Verdict | None:
        """Returns a backend's verdict if it is broken. It may wait for the test."""
        kernel = self.kernels.get(backend)
        return self.self_tests.failure(kernel, self.hardware.device(device)) if kernel else None

    def begin_prompt(self, prompt_id: str) -> None:
        """Starts a new run in the ledger, under the present settings."""
        self.self_tests.may_precompile = False  # its process takes GPU memory
        self.findings.withdraw("non-finite-inputs", "out-of-memory")
        self.apply_settings()
        self.ledger.begin(prompt_id)
        self.has_had_prompt.set()
