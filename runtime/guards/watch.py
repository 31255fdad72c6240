"""How one candidate has fared on one class of shape, in one layer or outside any."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...kernels.contract import Kernel
from ...kernels.signature import Signature
from ...messages.message import Text, say
from ..calls.layers import Layer
from ..calls.scope import Scope
from .demotions import Demotion
from .outcomes import Failure, Fault, demoted

# An exact kernel's faults are in its code and not in a layer's data, so it is checked seldom.
EXACT_CALLS_CHECKED, EXACT_STRIDE = (1, 4, 16), 509
# Each call takes one strike away. So a first call's failure demotes, and so do two in a row, but
# not one in three: that may be one of several layers that cannot be told apart.
FIRST_STRIKES, STRIKES_PER_FAILURE, MOST_STRIKES = 3, 3, 5


class Subject(NamedTuple):
    """What a guard watches."""

    name: Text
    owner: Literal["router", "model", "caller"] = "router"
    kernel: Kernel | None = None  # None for a function that is not ours


@dataclass(eq=False)
class Watch:
    subject: Subject
    signature: Signature
    layer: Layer | None = None
    node: tuple[str | None, Text] = None, ""  # id and label, of its latest call
    calls: int = 0
    strikes: int = FIRST_STRIKES
    demotion: Demotion | None = None  # of a lossy kernel, by this layer's data

    def note_call(self, scope: Scope) -> None:
        self.node = scope.node_id, scope.label
        self.calls += 1
        self.strikes = max(0, self.strikes - 1)

    @property
    def is_exact_check_due(self) -> bool:
        return self.calls in EXACT_CALLS_CHECKED or not self.calls % EXACT_STRIDE

    def refusal(self) -> Failure:
        """Of a demoted layer. All layers give one reason, so they share a row of the report."""
        assert self.demotion is not None
        reason = say("failure.by_data") if self.layer else self.demotion.reason
        return Failure(Fault.REFUSED, demoted(reason))

    def keeps_failing(self, new_failures: int) -> bool:
        self.strikes += new_failures * STRIKES_PER_FAILURE
        return self.strikes >= MOST_STRIKES
