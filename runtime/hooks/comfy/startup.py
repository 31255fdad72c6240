"""What happens as ComfyUI loads the pack."""

from __future__ import annotations

import threading

from ...calls.caller import DIFFUSION
from ...routing.autotune import warmup
from ...routing.ranking import IN_PLACE_OF_SAGE
from ...routing.request import Request, request_for
from ...routing.router import Router
from ...system.findings import log
from ...system.names import VERSION
from ...system.settings import is_switched_off
from ..lifecycle import Hooks

AHEAD_DELAY = 2.0  # seconds; the server's start comes first


def _eight_bit_kernel(router: Router) -> str:
    device, builds = router.hardware.main_device(), router.builds
    causes: list[str] = []
    if not device.is_nvidia:
        return "ComfyUI's own choice runs, as there is no NVIDIA GPU"
    for kernel in filter(None, map(router.kernels.get, ("sage", *IN_PLACE_OF_SAGE))):
        if not (reasons := builds.device_refusals(kernel, device)):
            return "; ".join(
                [*causes, f"{kernel.name} {builds.of(kernel).version} on {device.name}"]
            )
        causes.append(f"no {kernel.name}, as {' and '.join(map(str, reasons))}")
    return "; ".join(causes)


def _summary(hooks: Hooks, request: Request) -> str:
    if is_switched_off():
        return "switched off by ATTENTION_ROUTER"
    chosen = f"backend {request.backend} ({request.decided_by})"
    return f"{chosen}; {_eight_bit_kernel(hooks.router)}; ptxas: {hooks.ptxas.detail}"


def start(hooks: Hooks) -> None:
    router = hooks.router
    hooks.install()
    request = request_for(None, DIFFUSION, router.host, router.settings)
    log.info("Attention Router %s: %s", VERSION, _summary(hooks, request))
    if not is_switched_off():
        timer = threading.Timer(AHEAD_DELAY, warmup.get_ready, (router,))
        timer.daemon = True
        timer.start()
