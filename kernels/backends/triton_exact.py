"""The pack's own exact kernel."""

from __future__ import annotations

from ...messages.message import say
from .. import triton_kernels
from ..call import Runner
from ..contract import HALF, Support
from ..signature import Device, Signature
from .own import OwnKernel


class Triton(OwnKernel):
    """The pack's flash-style kernel, which takes any mask and heads of up to 512."""

    name = "triton"
    about = say("about.triton")
    support = Support(
        dtypes=(*HALF, "float32"),
        head_dims=range(1, 513),
        masks=True,
        causal=True,
        causal_unequal=True,
        causal_from_end=True,
        varlen_up_to=256,
        gqa=True,
        custom_scale=True,
    )

    def prepare(self, signature: Signature) -> Runner:
        return triton_kernels.attend

    def tile_jobs(self, device: Device) -> dict[str, Runner]:
        return {"exact": triton_kernels.attend}
