"""The pack's own exact kernel. Triton is imported only when it is first used."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

from ...messages.message import Text, say
from .. import installed
from ..call import Runner
from ..contract import HALF, Kernel, Support
from ..signature import Device, Signature


@cache
def triton_kernels() -> Any:
    """Imports the kernels, and Triton with them."""
    return importlib.import_module("..triton_kernels", __package__)


class Triton(Kernel):
    """The pack's flash-style kernel, which takes any mask and heads of up to 512."""

    name = "triton"
    about = say("about.triton")
    packages = ("triton",)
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
    compiles = True
    precompiles = True
    run_on = "H100"

    def load(self) -> str:
        triton_kernels()
        return f"Triton {installed.version('triton')}"

    def device_refusals(self, device: Device) -> list[Text]:
        reasons, version = super().device_refusals(device), installed.version("triton")
        if device.arch >= 90 and version.startswith(("2.", "3.0.", "3.1.", "3.2.")):
            # For sm90 their compiler aborts the process on some masked calls.
            reasons.append(say("refusal.triton_old_for_arch", arch=device.arch, version=version))
        return reasons

    def prepare(self, signature: Signature) -> Runner:
        attend: Runner = triton_kernels().attend
        return attend

    def tile_jobs(self, device: Device) -> dict[str, Runner]:
        return {"exact": triton_kernels().attend}
