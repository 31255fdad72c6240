"""The base of the pack's own kernels, which are written in Triton and shipped compiled."""

from __future__ import annotations

from packaging.version import Version

from ...messages.message import Text, say
from .. import installed
from ..contract import HALF, Kernel, Traits
from ..signature import Device, Signature
from ..triton_kernels import cubins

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
