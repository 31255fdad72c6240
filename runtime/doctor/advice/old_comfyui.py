"""Says where ComfyUI is too old for the pack."""

from __future__ import annotations

from collections.abc import Iterator

from ....messages.message import say
from ...system.findings import Finding
from ..probes import releases
from ..probes.machine import Machine
from ..probes.releases import dotted

OLDEST = (0, 3, 64)


def findings(machine: Machine) -> Iterator[Finding]:
    comfyui = machine.comfyui_version()
    if () < releases.parse(comfyui) < OLDEST:
        summary = say("comfyui.old", comfyui=comfyui, oldest=dotted(OLDEST))
        yield Finding("comfyui-old", "warning", summary, say("comfyui.update"))
