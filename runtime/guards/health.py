"""How each backend has fared on each class of shape, and which have been set aside."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ...kernels.bounded import Bounded
from ...kernels.contract import Kernel
from ...kernels.signature import Signature
from ...messages.message import Message, Text, say
from ..calls.call_site import Layer, Layers
from ..calls.caller import Function
from ..calls.errors import RestartNeeded, is_sticky
from ..calls.scope import Scope
from ..system.findings import Finding, log
from ..system.host import Host
from ..system.storage import Home
from .crashes import DIED, Crashes
from .fingerprint import Builds
from .outcomes import NOT_FINITE, Demotion, Failure, Fault, demoted, too_wrong
from .repair_counters import RepairCounters

MOST_RECORDS = 1024
# An exact kernel's faults are in its code and not in a layer's data, so it is checked seldom.
EXACT_CALLS_CHECKED, EXACT_STRIDE = (1, 4, 16), 509
# Each call takes one strike away. So a first call's failure demotes, and so do two in a row, but
# not one in three: that may be one of several layers that cannot be told apart.
FIRST_STRIKES, STRIKES_PER_FAILURE, MOST_STRIKES = 3, 3, 5
AUTOTUNING = Function("torch", source="autotuning")  # errors on its samples count against nobody


@dataclass(eq=False)
class Record:
    """The health of one kernel or function on one class of shape, in one layer or outside any.

    The record outside any layer also speaks for the whole class.
    """

    subject: Kernel | Function
    signature: Signature
    layer: Layer | None = None
    scope: Scope | None = None  # of its latest call
    calls: int = 0
    strikes: int = FIRST_STRIKES
    demotion: Demotion | None = None  # this data defeats it, and would defeat another lossy kernel
    # Of the whole class:
    has_run: bool = False
    is_suspect: bool = False  # of an earlier crash, so each of its calls is waited for
    ban: Demotion | None = None  # it cannot run the class at all, so the policy routes around it
    in_layers: Demotion | None = None  # lists its layers that are demoted

    @property
    def is_exact_check_due(self) -> bool:
        """Whether this call of an exact kernel is one of the few that are checked."""
        return self.calls in EXACT_CALLS_CHECKED or not self.calls % EXACT_STRIDE

    def refusal(self) -> Failure:
        """Turns down a call once it is demoted. All layers give one reason, and so share a row."""
        assert self.demotion is not None
        reason = say("failure.by_data") if self.layer else self.demotion.reason
        return Failure(Fault.REFUSED, demoted(reason))


def _log(demotion: Demotion) -> None:
    where = " in ".join(map(str, (demotion.call, *demotion.layers)))
    log.warning(
        "Attention Router: %s no longer runs %s: %s", demotion.backend, where, demotion.reason
    )


class Health:
    """Keeps every Record. Demotions last until they are cleared, and crashes outlast a restart."""

    def __init__(
        self,
        home: Home,
        host: Host,
        builds: Builds,
        changed: Callable[[], None],
        repaired: Callable[[Record, Text, int], None],
    ) -> None:
        """`changed` is called whenever a route may no longer hold, and `repaired` with the reason
        and the number of calls whenever results were replaced."""
        self.home, self.host, self._changed, self._repaired = home, host, changed, repaired
        self.crashes = Crashes(home, builds, changed)
        self.layers = Layers()
        self.counters: RepairCounters = RepairCounters(self._note_repairs)
        self.bans = 0  # so far
        self.non_finite_inputs = 0  # how often attention was given a NaN or an infinity
        self._records: Bounded[object, Record] = Bounded(MOST_RECORDS)

    def record(
        self, subject: Kernel | Function, signature: Signature, layer: Layer | None = None
    ) -> Record:
        """Returns the record for this class of shape, and starts one if there is none."""
        records = self._records if layer is None else layer.records
        key = subject.name, signature.shape_class
        if (record := records.get(key)) is None:
            record = records[key] = Record(subject, signature, layer)
        return record

    def ban_of(self, kernel: Kernel, signature: Signature) -> Demotion | None:
        """Returns why a kernel may not run this class of shape, if it may not."""
        return self.record(kernel, signature).ban or self.crashes.find(kernel, signature)

    def ban(
        self, kernel: Kernel, signature: Signature, reason: Text, by_data: bool = False
    ) -> None:
        """Keeps a kernel from a class of shape. The first reason stands."""
        record = self.record(kernel, signature)
        if record.ban is None:
            record.ban = Demotion(kernel.name, signature.as_message(), reason, by_data)
            record.in_layers = None
            self.bans += 1
            _log(record.ban)
        self._changed()

    def demote(self, record: Record, reason: Text) -> None:
        """Sends one layer's calls to the exact candidate of their plan."""
        whole = self.record(record.subject, record.signature)
        call, layers = record.signature.as_message(), (record.layer.name,) if record.layer else ()
        record.demotion = Demotion(str(record.subject.name), call, reason, True, layers)
        if known := whole.in_layers:
            whole.in_layers = known._replace(layers=tuple(dict.fromkeys(known.layers + layers)))
        elif whole.ban is None:
            whole.in_layers = record.demotion
            _log(record.demotion)
            self._changed()  # the exact candidate is now worth timing

    def note_failures(self, record: Record, failure: Failure, calls: int = 1) -> None:
        """Notes calls that have been recomputed, whether on the GPU or by the next candidate."""
        kernel, (fault, reason) = record.subject, failure
        self._repaired(record, reason, calls)
        if not isinstance(kernel, Kernel) or record.demotion:
            return
        if fault is Fault.RAISED or not kernel.lossy:
            return self.ban(kernel, record.signature, reason, by_data=fault is not Fault.RAISED)
        record.strikes += calls * STRIKES_PER_FAILURE
        if fault is Fault.NOT_FINITE or record.strikes >= MOST_STRIKES:
            self.demote(record, reason)

    def _note_repairs(
        self, record: Record, wrong: int, non_finite: int, upstream: int, error: float
    ) -> None:
        if record.subject is AUTOTUNING:
            return
        if wrong and isinstance(record.subject, Kernel):
            self.note_failures(record, too_wrong(error, record.subject.tolerance), wrong)
        if non_finite:
            self.note_failures(record, NOT_FINITE, non_finite)
        if upstream:
            self.blame_upstream(record.signature)

    def blame_upstream(self, signature: Signature) -> None:
        """Notes that a call was given NaN or infinity, which is no kernel's fault."""
        self.non_finite_inputs += 1
        call = signature.as_message()
        finding = Finding.of("guard.non_finite_inputs", "warning", "non-finite-inputs", call=call)
        self.home.findings.note(finding)

    def clear_suspect(self, record: Record) -> None:
        """Stops waiting for each call of a kernel that has been seen to run without a crash."""
        if record.is_suspect and isinstance(record.subject, Kernel):
            self.crashes.clear_suspect(record.subject, record.signature)
            record.is_suspect = False

    def note_crash_in(self, scope: Scope, error: BaseException) -> Message:
        """Notes a crash that surfaced after any number of launches, and returns what to say."""
        ran = list(scope.ran.values())
        earlier = [(each.subject, each.signature) for each in ran if not each.is_suspect]
        for each in ran:  # each call of a suspect was seen to end well
            self.clear_suspect(each)
        return self.crashes.suspect(earlier, error)

    def after_node(self, scope: Scope, error: BaseException | None) -> None:
        """Collects what the GPU has to say. Its errors surface late, often outside any guard."""
        if not (scope.ran or self.counters.is_in_use) or isinstance(error, RestartNeeded):
            return
        if error is None or not is_sticky(error):
            try:
                self.counters.collect()
            except RuntimeError as late:
                error = late
        if error is None:
            for each in list(scope.ran.values()):
                self.clear_suspect(each)
        elif is_sticky(error):
            self.note_crash_in(scope, error)

    def demotions(self) -> list[Demotion]:
        """Returns all that has been set aside."""
        found = (each.ban or each.in_layers for each in list(self._records.values()))
        return [*filter(None, found), *self.crashes.listed()]

    def clear_demotions(self) -> None:
        """Gives every kernel another chance."""
        self.counters.collect(wait=False)
        self.crashes.store.clear()
        self.home.findings.withdraw(DIED)
        for key, old in list(self._records.items()):
            self._records[key] = Record(old.subject, old.signature, has_run=old.has_run)
        for layer in self.layers:
            layer.records.clear()
        self._changed()
