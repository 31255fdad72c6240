"""All that the guards know about the backends, for as long as the router lives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ...kernels.bounded import Bounded
from ...kernels.contract import Kernel
from ...kernels.signature import Signature
from ...messages.message import Message, Text, say
from ..calls.errors import RestartNeeded, is_sticky
from ..calls.layers import Layer, Layers
from ..calls.scope import Scope
from ..system.findings import Finding
from ..system.home import Home
from ..system.host import Host
from .builds import Builds
from .crashes import Crashes
from .demotions import Demotion, Demotions, pairing
from .inspection import NOT_FINITE
from .offsets import OffsetAudit
from .outcomes import Failure, Fault, too_wrong
from .tallies import Tallies
from .verdicts import Verdicts
from .watch import Subject, Watch

MOST_WATCHES = 1024
_TIMED = Subject("")


@dataclass
class Ran:
    """A kernel that has run in a node, should CUDA crash later in it."""

    kernel: Kernel
    signature: Signature
    is_suspect: bool  # of an earlier crash, so each of its calls is waited for


class Safety:
    def __init__(
        self,
        home: Home,
        host: Host,
        changed: Callable[[], None],
        repaired: Callable[[Watch, Text, int], None],
    ) -> None:
        """`changed` is called whenever a route may no longer hold, and `repaired` with the reason
        and the number of calls whenever results were replaced."""
        self.home, self.host, self._changed, self._repaired = home, host, changed, repaired
        self.builds = Builds(home.findings)
        self.verdicts = Verdicts(home, host, self.builds, changed)
        self.demotions = Demotions(changed)
        self.crashes = Crashes(home, self.builds, changed)
        self.layers = Layers()
        self.tallies = Tallies(self._note_tally)
        self.offsets = OffsetAudit()
        self.non_finite_inputs = 0  # how often attention was given a NaN or an infinity
        self._pairings_run: Bounded[object, None] = Bounded(MOST_WATCHES)
        self._watches: Bounded[object, Watch] = Bounded(MOST_WATCHES)  # outside any layer

    def watch(
        self, key: object, subject: Subject, signature: Signature, layer: Layer | None
    ) -> Watch:
        watches = self._watches if layer is None else layer.watches
        if (watch := watches.get(key)) is None:
            watch = watches[key] = Watch(subject, signature, layer)
        return watch

    def timing_watch(self, signature: Signature) -> Watch:
        return self.watch(signature.device, _TIMED, signature, None)

    def watch_outside_layers(self, kernel: Kernel, signature: Signature) -> Watch | None:
        return self._watches.get(pairing(kernel, signature))

    def has_run(self, kernel: Kernel, signature: Signature) -> bool:
        return pairing(kernel, signature) in self._pairings_run

    def note_run(self, kernel: Kernel, signature: Signature) -> Ran:
        self._pairings_run[pairing(kernel, signature)] = None
        is_suspect = not signature.capturing and self.crashes.is_suspect(kernel, signature)
        return Ran(kernel, signature, is_suspect)

    def acquit(self, ran: Ran) -> None:
        self.crashes.acquit(ran.kernel, ran.signature)
        ran.is_suspect = False

    def demotion_of(self, kernel: Kernel, signature: Signature) -> Demotion | None:
        return self.demotions.find(kernel, signature) or self.crashes.find(kernel, signature)

    def note_failures(self, watch: Watch, failure: Failure, calls: int = 1) -> None:
        """Of calls that have been recomputed, whether on the GPU or by the next candidate."""
        kernel, signature, (fault, reason) = watch.subject.kernel, watch.signature, failure
        self._repaired(watch, reason, calls)
        if kernel is None or watch.demotion:
            return
        if fault is Fault.RAISED or not kernel.lossy:
            self.demotions.bar(kernel, signature, reason, by_data=fault is not Fault.RAISED)
        elif fault is Fault.NOT_FINITE or watch.keeps_failing(calls):
            layer = None if watch.layer is None else watch.layer.name
            watch.demotion = self.demotions.add_layer(kernel, signature, reason, layer)

    def _note_tally(
        self, watch: Watch, wrong: int, spoilt: int, upstream: int, error: float
    ) -> None:
        if watch.subject is _TIMED:
            return
        if wrong and (kernel := watch.subject.kernel):
            self.note_failures(watch, too_wrong(error, kernel.tolerance), wrong)
        if spoilt:
            self.note_failures(watch, NOT_FINITE, spoilt)
        if upstream:
            self.blame_upstream(watch.signature)

    def blame_upstream(self, signature: Signature) -> None:
        self.non_finite_inputs += 1
        summary = say("guard.non_finite_inputs", call=signature.as_message())
        fix = say("guard.non_finite_inputs_fix")
        self.home.findings.note(Finding("non-finite-inputs", "warning", summary, fix))

    def note_crash_in(self, scope: Scope, error: BaseException) -> Message:
        """Of an error that surfaced after any number of launches. Returns what to tell the user."""
        ran = list(scope.ran.values())
        earlier = [(each.kernel, each.signature) for each in ran if not each.is_suspect]
        self._acquit_all(scope)  # each of their calls was seen to end well
        return self.crashes.suspect(earlier, error)

    def _acquit_all(self, scope: Scope) -> None:
        for ran in list(scope.ran.values()):
            if ran.is_suspect:
                self.acquit(ran)

    def after_node(self, scope: Scope, error: BaseException | None) -> None:
        """GPU errors surface late, often in the next layer and outside any guard."""
        if not (scope.ran or self.tallies.is_in_use) or isinstance(error, RestartNeeded):
            return
        if error is None or not is_sticky(error):
            try:
                self.tallies.collect()
            except RuntimeError as late:
                error = late
        if error is None:
            self._acquit_all(scope)
        elif is_sticky(error):
            self.note_crash_in(scope, error)

    def listed_demotions(self) -> list[Demotion]:
        return [*self.demotions.listed(), *self.crashes.listed()]

    def clear_demotions(self) -> None:
        self.tallies.collect(wait=False)
        self.demotions.clear()
        self.crashes.store.clear()
        self._watches.clear()
        for layer in self.layers:
            layer.watches.clear()
        self._changed()
