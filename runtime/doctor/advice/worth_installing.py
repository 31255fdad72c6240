"""What SageAttention or Triton would add on this machine. No advice to install goes without it."""

from __future__ import annotations

from ....messages.message import Message, Text, say
from ...system.findings import sentences
from ..probes.evidence import Evidence
from ..probes.machine import Machine
from ..triton.versions import TURING

OFFERS = ("sage-2-absent", "triton-absent")  # the ids of those findings
FIRST_WITH_FP8 = 89
KITCHENS_CUDA = (13, 0)


def _has_kitchen(machine: Machine, evidence: Evidence) -> bool:
    loads = (machine.driver_cuda or KITCHENS_CUDA) >= KITCHENS_CUDA
    return loads and evidence.packages["comfy_kitchen"].state == "working"


def _has_8_bit(machine: Machine, evidence: Evidence) -> bool:
    has_triton = machine.triton and not evidence.triton.failed and machine.arch > TURING
    return bool(has_triton or _has_kitchen(machine, evidence))


def of_sage(machine: Machine, evidence: Evidence) -> Message:
    """Of version 2. Before FP8, it uses the same instructions as the other 8-bit kernels."""
    if not _has_8_bit(machine, evidence):
        return say("worth.sage_first")
    return say("worth.sage_fp8") if machine.arch >= FIRST_WITH_FP8 else say("worth.sage_same")


def of_triton(machine: Machine, evidence: Evidence) -> Text:
    if machine.arch <= TURING:
        return say("worth.triton_for_sage")
    has_kitchen = _has_kitchen(machine, evidence)
    return sentences(
        say("worth.triton_choice") if has_kitchen else say("worth.triton_first"),
        "" if machine.torch.has_flash else say("worth.triton_exact"),
    )
