"""Each node's peak VRAM, from torch's own counter."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from ...routing.router import Router
from ..base import replaced

RESET = "_cuda_resetPeakMemoryStats"


class PeakVram(ExitStack):
    """Packs such as WanVideoWrapper reset the counter inside a node, so each reset reads it."""

    def __init__(self, router: Router) -> None:
        super().__init__()
        self._router = router

    def watch_resets(self) -> None:
        """Until close()."""
        original: Any = getattr(torch._C, RESET, None)

        def reset(*args: Any) -> Any:
            self.read()
            return original(*args)

        if original is not None:
            self.enter_context(replaced(torch._C, RESET, reset))

    def read(self) -> None:
        router = self._router
        if node_id := router.scope.node_id:
            router.ledger.current.note_peak_vram(node_id, router.hardware.peak_vram())
