"""The pack's own 8-bit kernel."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ...messages.message import say
from ..call import Runner
from ..contract import EIGHT_BIT_TOLERANCE, Quality, Support
from ..signature import Device, Signature
from ..triton_kernels import cubins, int8
from .own import OwnKernel


class Int8PvFp16(OwnKernel):
    name = "int8_pv_fp16"
    about = say("about.int8_pv_fp16")
    values = "fp16"  # the form in which the weights meet V
    support = Support(
        archs=cubins.ARCHS,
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

    def prepare(self, signature: Signature) -> Runner:
        return partial(int8.attend, values=self.values)

    def tile_jobs(self, device: Device) -> dict[str, Runner]:
        return {f"int8 {self.values}": partial(int8.attend, values=self.values)}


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
