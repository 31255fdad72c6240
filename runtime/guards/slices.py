"""The last resort of a call that ran out of memory: torch again, in smaller and smaller slices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ...kernels.backends import sdpa
from ...kernels.call import Call
from ...kernels.layout import Layout
from ...kernels.signature import Signature
from ..calls.errors import Starved, is_out_of_memory, mark_starved
from ..system.host import Host

# With more slices than the last, the wait would be worse than the error.
COUNTS = (8, 64, 512, 4096, 32768)


@dataclass
class Slices:
    signature: Signature
    layout: Layout | None
    host: Host
    have_served: Callable[[], None]  # tells the user
    _tries: int = 0  # that have failed. The next call starts where the last one ended

    def may_follow(self, error: BaseException) -> bool:
        """A spoilt recording would only end the prompt later, with a stranger error."""
        is_free = not (self.signature.capturing or self.host.is_recording())
        return is_out_of_memory(error) and is_free and bool(self.signature.scores)

    def __call__(self, call: Call) -> Tensor:
        while True:
            self.host.raise_if_cancelled()
            try:
                return sdpa.prepare_in_slices(self.signature, self.layout, COUNTS[self._tries])(
                    call
                )
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self._tries == len(COUNTS) - 1:
                    self._tries = 0
                    mark_starved(error, Starved(self.signature, was_sliced=True))
                    raise
            self._tries += 1  # outside the handler, whose traceback holds the failed try's memory
