"""What happens as ComfyUI loads the pack."""

from __future__ import annotations

import threading

from ....kernels.registry import KERNELS
from ...calls import scope
from ...calls.describe import describe_device, main_device
from ...guards import verdicts as backends
from ...routing import policy
from ...system.findings import log
from ...system.names import VERSION
from .. import lifecycle

SELF_TEST_DELAY = 5.0  # seconds; the server's start comes first


def _summary(request: policy.Request) -> str:
    if lifecycle.is_switched_off():
        return "switched off by ATTENTION_ROUTER"
    device, sage = describe_device(main_device()), KERNELS["sage"]
    problem = backends.load_problem(sage) if device.is_nvidia else "there is no NVIDIA GPU"
    problem = problem or "; ".join(sage.device_refusals(device))
    state = f"no Sage, as {problem}" if problem else f"SageAttention {sage.load()} on {device.name}"
    chosen = f"backend {request.backend} ({request.decided_by})"
    return f"{chosen}; {state}; ptxas: {lifecycle.PTXAS.detail}"


def _self_test_ahead(request: policy.Request) -> None:
    """So that the first prompt seldom has to wait."""
    backends.start_self_tests(policy.wanted(request), describe_device(main_device()))


def start() -> None:
    lifecycle.install()
    request = policy.request_for(None, scope.DIRECT)
    log.info("Attention Router %s: %s", VERSION, _summary(request))
    if not lifecycle.is_switched_off():
        timer = threading.Timer(SELF_TEST_DELAY, _self_test_ahead, (request,))
        timer.daemon = True
        timer.start()
