"""The 8-bit kernel over a share of the blocks of keys. The router chooses that share."""

from __future__ import annotations

import importlib
from functools import cache, partial
from typing import Any

from torch import Tensor

from ...messages.message import say
from ..call import Call, Runner, Sparsity
from ..contract import Support
from ..signature import Device, Signature
from .int8 import Int8PvFp8, Int8PvFp16, Int8PvInt8

EVERY_BLOCK = Sparsity(keep=1.0, values=Int8PvFp16.values)


@cache
def _kernels() -> Any:
    return importlib.import_module("..triton_kernels.sparse", __package__)


def _attend(call: Call) -> Tensor:
    """With no share given, as in the self-test, it must be as right as a dense kernel."""
    keep, values, _ = (call.context and call.context.sparsity) or EVERY_BLOCK
    out: Tensor = _kernels().attend(call, values, keep)
    return out


class Sparse(Int8PvFp16):
    name = "sparse"
    about = say("about.sparse")
    support = Support(archs=Int8PvFp16.support.archs, gqa=True, custom_scale=True)
    quality = "sparse"

    def tile_jobs(self, device: Device) -> dict[str, Runner]:
        """With every block, or the launches before the kernel would hide its time."""
        variants = (
            x for x in (Int8PvFp16(), Int8PvInt8(), Int8PvFp8()) if not x.device_refusals(device)
        )
        return {
            f"sparse {x.values}": partial(_kernels().attend, values=x.values, keep=1.0)
            for x in variants
        }

    def prepare(self, signature: Signature) -> Runner:
        return _attend
