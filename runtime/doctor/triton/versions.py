"""Which Triton goes with this torch and this GPU."""

from __future__ import annotations

from ....messages.message import Message, say
from ..probes.machine import Machine
from ..probes.releases import dotted

# The Triton minor that each torch 2.x minor is built against.
TRITON_FOR_TORCH = {4: 0, 5: 1, 6: 2, 7: 3, 8: 4, 9: 5, 10: 6, 11: 6, 12: 7, 13: 7, 14: 8}
NEWEST_FOR_WINDOWS = (3, 8)  # of triton-windows, which follows Triton by weeks or months
TURING = 75
LAST_TRITON_FOR_TURING = (3, 2)
# Older releases import triton.ops wherever they find a Triton, and newer Tritons lack it.
OLDEST_BITSANDBYTES = (0, 45, 1)
BITSANDBYTES = f"bitsandbytes>={dotted(OLDEST_BITSANDBYTES)}"


def paired_triton(machine: Machine) -> tuple[int, ...] | None:
    torch = machine.torch.series
    minor = TRITON_FOR_TORCH.get(torch[1]) if len(torch) == 2 and torch[0] == 2 else None
    if minor is None:
        return machine.torch.triton or None
    return 3, max(minor, 1) if machine.windows else minor  # triton-windows starts at 3.1


def triton_pairs(machine: Machine) -> bool:
    return machine.triton_series == paired_triton(machine)


def serves_the_gpu(machine: Machine, triton: tuple[int, ...]) -> bool:
    """Whether attention kernels compile for the GPU with that Triton."""
    return machine.arch > TURING or (machine.arch == TURING and triton <= LAST_TRITON_FOR_TURING)


def published_pair(machine: Machine) -> tuple[int, ...] | None:
    """The Triton that goes with this torch, if it is known to exist for this system."""
    pair = paired_triton(machine)
    return None if pair and machine.windows and pair > NEWEST_FOR_WINDOWS else pair


def without_triton(machine: Machine) -> Message:
    """Why no Triton is advised for a torch newer than the table, and what works all the same."""
    torch, pair = machine.torch.version, paired_triton(machine)
    why = say("install.triton_unknown", torch=torch)
    if pair:
        why = say("install.triton_awaited", torch=torch, release=dotted(pair))
    return say("install.kitchen_serves", why=why)


def triton_worth_adding(machine: Machine) -> tuple[int, ...] | None:
    pair = published_pair(machine)
    return pair if pair and machine.torch.cuda and serves_the_gpu(machine, pair) else None


def triton_requirement(machine: Machine, release: tuple[int, ...]) -> str:
    major, minor = release
    name = "triton-windows" if machine.windows else "triton"
    return f"{name}>={major}.{minor},<{major}.{minor + 1}"


def has_old_bitsandbytes(machine: Machine) -> bool:
    return () < machine.release_of("bitsandbytes") < OLDEST_BITSANDBYTES


def triton_install(machine: Machine, release: tuple[int, ...], *options: str) -> str:
    """With an update of whatever that Triton is known to break."""
    others = [BITSANDBYTES] if has_old_bitsandbytes(machine) else []
    return machine.pip("install", *options, triton_requirement(machine, release), *others)
