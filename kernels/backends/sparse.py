"""The 8-bit kernel over a share of the blocks of keys. The router chooses that share."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from ...messages.message import say
from ..call import Call, Runner, Sparsity
from ..contract import Support
from ..signature import Device, Signature
from ..triton_kernels import sparse
from .int8 import Int8PvFp8, Int8PvFp16, Int8PvInt8

EVERY_BLOCK = Sparsity(keep=1.0, values=Int8PvFp16.values)


def _attend(call: Call) -> Tensor:
    """Runs the kernel. With no share given, as in the self-test, it computes every block."""
    return sparse.attend(call, call.context.sparsity or EVERY_BLOCK)


class Sparse(Int8PvFp16):
    """The pack's own sparse kernel."""

    name = "sparse"
    about = say("about.sparse")
    # A row of the output must have room for its rounded query.
    support = Support(
        archs=Int8PvFp16.support.archs, head_dims=range(32, 129), gqa=True, custom_scale=True
    )
    quality = "sparse"

    def tile_jobs(self, device: Device) -> dict[str, Runner]:
        """Times it on every block, or the launches before the kernel would hide its time."""
        variants = (
            x for x in (Int8PvFp16(), Int8PvInt8(), Int8PvFp8()) if not x.device_refusals(device)
        )
        return {
            f"sparse {x.values}": partial(sparse.attend, sparsity=Sparsity(1.0, x.values))
            for x in variants
        }

    def prepare(self, signature: Signature) -> Runner:
        return _attend
