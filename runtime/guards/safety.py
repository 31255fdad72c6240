"""All that the guards know about the backends, for as long as the router lives."""

from __future__ import annotations

from collections.abc import Callable

from ...kernels.contract import Kernel
from ...kernels.signature import Signature
from ..calls.errors import RestartNeeded, is_sticky
from ..calls.layers import Layer, Layers
from ..calls.scope import Scope
from ..system.findings import Finding
from ..system.home import Home
from ..system.host import Host
from .builds import Builds
from .crashes import Crashes
from .demotions import Demotion, Demotions, pairing
from .fault_flags import FaultFlags
from .offsets import OffsetAudit
from .verdicts import Verdicts
from .watch import Watch

MOST_WATCHES = 1024
NON_FINITE = "it made a NaN or an infinity from finite inputs"


class Safety:
    def __init__(self, home: Home, host: Host, changed: Callable[[], None]) -> None:
        """`changed` is called whenever a route may no longer hold."""
        self.home, self.host, self._changed = home, host, changed
        self.builds = Builds(home.findings)
        self.verdicts = Verdicts(home, host, self.builds, changed)
        self.demotions = Demotions(changed)
        self.crashes = Crashes(home, self.builds, changed)
        self.layers = Layers()
        self.fault_flags = FaultFlags()
        self.offsets = OffsetAudit()
        self.non_finite_inputs = 0  # how often attention was given a NaN or an infinity
        self.pairings_run: dict[object, None] = {}
        self._watches: dict[object, Watch] = {}  # outside any layer

    def watch(self, key: object, layer: Layer | None) -> Watch:
        watches = self._watches if layer is None else layer.watches
        if (watch := watches.get(key)) is None:
            if len(watches) >= MOST_WATCHES:
                watches.clear()
            watch = watches[key] = Watch(layer)
        return watch

    def has_run(self, kernel: Kernel, signature: Signature) -> bool:
        return pairing(kernel, signature) in self.pairings_run

    def note_run(self, kernel: Kernel, signature: Signature) -> None:
        if len(self.pairings_run) >= MOST_WATCHES:
            self.pairings_run.clear()
        self.pairings_run[pairing(kernel, signature)] = None

    def demotion_of(self, kernel: Kernel, signature: Signature) -> Demotion | None:
        return self.demotions.find(kernel, signature) or self.crashes.find(kernel, signature)

    def demote_by_data(self, kernel: Kernel, signature: Signature, watch: Watch, why: str) -> None:
        layer = None if watch.layer is None else watch.layer.name
        demotion = self.demotions.add(kernel, signature, why, by_data=True, layer=layer)
        watch.demotion = None if layer is None else demotion

    def on_repair(self, kernel: Kernel, signature: Signature, watch: Watch, upstream: bool) -> None:
        if upstream:
            self.blame_upstream(signature)
        else:
            self.demote_by_data(kernel, signature, watch, NON_FINITE)

    def blame_upstream(self, signature: Signature) -> None:
        self.non_finite_inputs += 1
        summary = (
            f"Attention received inputs that already give NaN or infinity ({signature}). The fault "
            "is upstream of attention, so no backend was demoted. Expect a black or noisy result."
        )
        fix = "Check the model file and LoRAs, and try bf16 or fp32 in place of fp16 or fp8."
        self.home.findings.note(Finding("non-finite-inputs", "warning", summary, fix))

    def note_crash_in(self, scope: Scope, error: BaseException) -> str:
        """Of an error that surfaced after any number of launches. Returns what to tell the user."""
        guards = list(scope.guards.values())
        for guard in guards:
            if guard.is_suspect:  # each of its calls was seen to end well
                self.crashes.acquit(guard.kernel, guard.signature)
        earlier = [(guard.kernel, guard.signature) for guard in guards if not guard.is_suspect]
        return self.crashes.suspect(earlier, error)

    def after_node(self, scope: Scope, error: BaseException | None) -> None:
        """GPU errors surface late, often in the next layer and outside any guard."""
        if not (scope.guards or scope.has_fault_flags) or isinstance(error, RestartNeeded):
            return
        if error is None or not is_sticky(error):
            try:
                self.fault_flags.collect()
            except RuntimeError as late:
                error = late
        if error is None:
            for guard in list(scope.guards.values()):
                if guard.is_suspect:
                    self.crashes.acquit(guard.kernel, guard.signature)
        elif is_sticky(error):
            self.note_crash_in(scope, error)

    def listed_demotions(self) -> list[Demotion]:
        return [*self.demotions.listed(), *self.crashes.listed()]

    def clear_demotions(self) -> None:
        self.fault_flags.collect(wait=False)
        self.demotions.clear()
        self.crashes.store.clear()
        self._watches.clear()
        for layer in self.layers:
            layer.watches.clear()
        self.home.findings.withdraw("non-finite-inputs")
        self._changed()
