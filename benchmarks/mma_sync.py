"""Makes Triton compile for a Hopper card with the instructions and tiles of a GeForce card."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from common import DEVICE, pack

SHARED_BYTES = 99 * 1024  # the most that one program gets on RTX 30 to 50
SM86 = 86
_compiled: list[Any] = []


def switch_on() -> None:
    """Has Triton compile every kernel from now on. On a real GeForce card it changes nothing."""
    kernels = pack.module("kernels.triton_kernels")
    if (chip := kernels.chip_of(DEVICE)).arch != 90:
        return
    cache = Path(os.environ.get("TRITON_CACHE_DIR") or Path.home() / ".triton" / "cache")
    os.environ.update(DISABLE_MMA_V3="1", TRITON_CACHE_DIR=f"{cache}-mma-sync")
    kernels.chip_of = kernels.tiles.chip_of = lambda _: chip._replace(arch=SM86)
    kernels.cubins.shipped = lambda _: kernels.cubins.Archive({})
    triton = pack.module("kernels.triton_kernels.compiler").triton
    compile_it = triton.compile

    def noted(*given: Any) -> Any:
        _compiled.append(kernel := compile_it(*given))
        return kernel

    triton.compile = noted


def confirm() -> None:
    """Raises unless all that was compiled is what such a card could run."""
    for kernel in _compiled:
        if "wgmma" in kernel.asm["ptx"] or kernel.metadata.shared > SHARED_BYTES:
            raise SystemExit(f"{kernel.name} needs Hopper's instructions or its shared memory.")
