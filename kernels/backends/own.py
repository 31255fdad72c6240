"""The backends of the pack's own kernels, which are written in Triton and shipped compiled."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from packaging.version import Version
from torch import Tensor

from ...messages.message import Text, say
from .. import installed, triton_kernels
from ..call import Call, Runner, Sparsity
from ..contract import EIGHT_BIT_TOLERANCE, HALF, Kernel, Quality, Support, Traits
from ..signature import Device, Signature
from ..triton_kernels import cubins, int8, sparse

OLDEST_TRITON = Version("3.3.0.dev0")
OLDEST_CUDA, OLDEST_DRIVER = 12, 528  # that loads what CUDA 12's assembler made
WIDEST_SHIPPED_HEAD = 128


def is_shipped(signature: Signature) -> bool:
    """Says whether the archives hold every kernel that such a call needs."""
    return signature.dtype in HALF and signature.head_dim <= WIDEST_SHIPPED_HEAD


def can_compile() -> bool:
    """Says whether a Triton is installed that could compile the others. It is not imported."""
    version = installed.version("triton")
    is_known = version != installed.UNKNOWN and installed.location("triton") is not None
    return is_known and Version(version) >= OLDEST_TRITON


class OwnKernel(Kernel):
    """A backend whose kernels come with the pack."""

    packages = ("torch",)
    is_own = True
    run_on = "H100"

    def load(self) -> str:
        return "Attention Router"

    def device_refusals(self, device: Device) -> list[Text]:
        if reasons := super().device_refusals(device):
            return reasons
        if (device.driver_cuda or OLDEST_CUDA) < OLDEST_CUDA:
            return [say("refusal.driver_old", driver=OLDEST_DRIVER)]
        problem = cubins.shipped(device.arch).problem
        return [problem] if problem and not can_compile() else []

    def refusals(self, signature: Signature, traits: Traits | None = None) -> list[Text]:
        if (reasons := super().refusals(signature, traits)) or is_shipped(signature):
            return reasons
        if not can_compile():
            return [say("refusal.not_shipped", most=WIDEST_SHIPPED_HEAD)]
        return [] if traits is None or traits.compiles else [say("refusal.triton_failed")]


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


EVERY_BLOCK = Sparsity(keep=1.0, values=Int8PvFp16.values)


def _sparsely(call: Call) -> Tensor:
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
        return _sparsely
