"""The lengths that a node has used so far, for kernels that pay dearly for each new one."""

from __future__ import annotations

from ...kernels.bounded import Bounded
from ...kernels.contract import Kernel, Traits
from ...kernels.signature import Signature
from ...messages.message import Text, say
from ..calls.scope import Scope
from .ledger.rows import Count

FREE_LENGTHS = 6
CALLS_PER_LENGTH = 200  # further ones are earned by use
MOST_REMEMBERED = 256


class Lengths:
    """Of one family of calls."""

    def __init__(self) -> None:
        self.set_up: Bounded[tuple[int, int, int], Count] = Bounded(MOST_REMEMBERED)
        self._growing: Bounded[int, bool] = Bounded(MOST_REMEMBERED)  # by kv_len, as first used

    def are_growing_at(self, kv_len: int) -> bool:
        """From the third in a rising run. Two prove nothing: a prompt and its negative differ."""
        if kv_len not in self._growing:
            before = list(self._growing)[-2:]
            self._growing[kv_len] = len(before) == 2 and before[0] < before[1] < kv_len
        return self._growing[kv_len]

    def note_set_up(self, signature: Signature, count: Count) -> None:
        self.set_up[signature.sizes] = count

    def too_many(self, signature: Signature) -> bool:
        if signature.sizes in self.set_up:
            return False
        calls = sum(count.count for count in set(self.set_up.values()))
        return len(self.set_up) >= FREE_LENGTHS + calls // CALLS_PER_LENGTH


def lengths_in(scope: Scope, signature: Signature) -> Lengths:
    if signature.family not in scope.lengths:
        scope.lengths[signature.family] = Lengths()
    lengths: Lengths = scope.lengths[signature.family]
    return lengths


def refusals_in_node(
    kernel: Kernel, traits: Traits, signature: Signature, scope: Scope
) -> list[Text]:
    """Returns the reasons against a self-tested kernel, with the lengths that it has used up."""
    if reasons := kernel.refusals(signature, traits):
        return reasons
    if kernel.slow_on_new_lengths and lengths_in(scope, signature).too_many(signature):
        return [say("refusal.changing_lengths")]
    return []
