"""The lengths that a node has used so far, for kernels that pay dearly for each new one."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...kernels.signature import Signature
from ..calls.scope import Scope
from .ledger import Count

FREE_LENGTHS = 6
CALLS_PER_LENGTH = 200  # further ones are earned by use
MOST_REMEMBERED = 256


@dataclass
class Lengths:
    """Of one family of calls."""

    set_up: dict[tuple[int, int, int], Count] = field(default_factory=dict)
    _growing: dict[int, bool] = field(default_factory=dict)  # by kv_len, in order of first use

    def are_growing_at(self, kv_len: int) -> bool:
        """From the third in a rising run. Two prove nothing: a prompt and its negative differ."""
        if kv_len not in self._growing:
            if len(self._growing) >= MOST_REMEMBERED:
                del self._growing[next(iter(self._growing))]
            before = list(self._growing)[-2:]
            self._growing[kv_len] = len(before) == 2 and before[0] < before[1] < kv_len
        return self._growing[kv_len]

    def note_set_up(self, signature: Signature, count: Count) -> None:
        if len(self.set_up) < MOST_REMEMBERED:
            self.set_up[signature.sizes] = count

    def too_many(self, signature: Signature) -> bool:
        if signature.sizes in self.set_up:
            return False
        calls = sum(count.count for count in set(self.set_up.values()))
        return len(self.set_up) >= FREE_LENGTHS + calls // CALLS_PER_LENGTH


def lengths_in(scope: Scope, signature: Signature) -> Lengths:
    if signature.family not in scope.lengths and len(scope.lengths) >= MOST_REMEMBERED:
        scope.lengths.clear()
    lengths: Lengths = scope.lengths.setdefault(signature.family, Lengths())
    return lengths
