"""The pack's own 8-bit kernel, which needs Triton and no compiled wheel."""

from __future__ import annotations

import importlib
from dataclasses import replace
from functools import cache, partial
from typing import Any

from packaging.version import Version

from ...messages.message import Text, say
from .. import installed
from ..call import Runner
from ..contract import EIGHT_BIT_TOLERANCE, Kernel, Quality, Support
from ..signature import Device, Signature

OLDEST_TRITON = (3, 3)


@cache
def _kernels() -> Any:
    return importlib.import_module("..triton_kernels.int8", __package__)


class Int8PvFp16(Kernel):
    name = "int8_pv_fp16"
    about = say("about.int8_pv_fp16")
    values = "fp16"  # the form in which the weights meet V
    packages = ("triton",)
    support = Support(
        archs=(80, 86, 89, 90, 120),
        masks=True,
        dense_masks=False,
        causal=True,
        causal_unequal=True,
        causal_from_end=True,
        varlen_up_to=128,
        gqa=True,
        custom_scale=True,
    )
    quality: Quality = "quantised"
    bits = 8
    tolerance = EIGHT_BIT_TOLERANCE
    compiles = True
    precompiles = True
    run_on = "H100"

    def load(self) -> str:
        importlib.import_module("triton")
        return f"Triton {installed.version('triton')}"

    def device_refusals(self, device: Device) -> list[Text]:
        reasons, version = super().device_refusals(device), installed.version("triton")
        if Version(version).release < OLDEST_TRITON:
            reasons.append(say("refusal.triton_old", version=version))
        return reasons

    def prepare(self, signature: Signature) -> Runner:
        return partial(_kernels().attend, values=self.values)

    def tile_jobs(self, device: Device) -> dict[str, Runner]:
        return {f"int8 {self.values}": partial(_kernels().attend, values=self.values)}


class Int8PvInt8(Int8PvFp16):
    name = "int8_pv_int8"
    about = say("about.int8_pv_int8")
    values = "int8"


class Int8PvFp8(Int8PvFp16):
    name = "int8_pv_fp8"
    about = say("about.int8_pv_fp8")
    values = "fp8"
    support = replace(Int8PvFp16.support, archs=(89, 90, 120))


class Int8(Int8PvFp16):
    name = "int8"
    about = say("about.int8")
    variants = (Int8PvFp16.name, Int8PvInt8.name, Int8PvFp8.name)
