"""What happens as ComfyUI loads the pack."""

from __future__ import annotations

import threading

from ...calls.scope import Origin
from ...routing.request import Request, request_for
from ...routing.router import Router
from ...system.findings import log
from ...system.names import VERSION
from ..lifecycle import Hooks, is_switched_off

SELF_TEST_DELAY = 5.0  # seconds; the server's start comes first


def _summary(hooks: Hooks, request: Request) -> str:
    if is_switched_off():
        return "switched off by ATTENTION_ROUTER"
    router = hooks.router
    device, sage = router.hardware.main_device(), router.kernels["sage"]
    problem = "; ".join(router.safety.builds.device_refusals(sage, device))
    problem = problem if device.is_nvidia else "there is no NVIDIA GPU"
    state = f"no Sage, as {problem}" if problem else f"SageAttention {sage.load()} on {device.name}"
    return f"backend {request.backend} ({request.decided_by}); {state}; ptxas: {hooks.ptxas.detail}"


def _self_test_ahead(router: Router, request: Request) -> None:
    """So that the first prompt seldom has to wait."""
    name = "sage" if request.backend == "auto" else request.backend
    kernels = [k for k in router.kernels.values() if name in (k.name, "fastest")]
    router.safety.verdicts.start(kernels, router.hardware.main_device())


def start(hooks: Hooks) -> None:
    router = hooks.router
    hooks.install()
    request = request_for(None, Origin(hosted=True), router.host, router.settings)
    log.info("Attention Router %s: %s", VERSION, _summary(hooks, request))
    if not is_switched_off():
        timer = threading.Timer(SELF_TEST_DELAY, _self_test_ahead, (router, request))
        timer.daemon = True
        timer.start()
