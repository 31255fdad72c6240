"""Does in the background, from start-up, what the first prompt would otherwise wait for."""

from __future__ import annotations

from ....kernels.contract import Kernel
from .. import ranking
from ..router import Router
from ..sparse import costs
from .tiles import TileTuner

CALLED_BY_PACKS = (
    "sage",
    "flash",
    "xformers",
    "sage3",
    "sage_fp8",
    "sage_fp16_cuda",
    "sage_fp16_triton",
)


def kernels_in_order_of_need(router: Router) -> list[Kernel]:
    """Returns the kernels that the settings may ask for, the likeliest first."""
    settings = router.settings
    names, lossy_allowed = (
        [router.host.launch_backend, settings.backend],
        settings.precision != "exact",
    )
    device = router.hardware.main_device()
    if settings.backend in ("auto", "fastest", "sparse") and lossy_allowed and device.is_nvidia:
        names += ["sage", *ranking.IN_PLACE_OF_SAGE]
    if settings.backend == "sparse" and lossy_allowed:
        names += [name for each in costs.KERNELS for name in (each.backend, each.twin)]
    if settings.never_slower and (settings.backend != "sdpa" or router.host.launch_backend):
        names += ["cudnn", *ranking.OWN_EXACT_KERNELS]
    if settings.backend == "fastest":
        names += [k.name for k in ranking.entrants(router.kernels.values(), not lossy_allowed)]
    allowed = {kernel.name: kernel for kernel in router.allowed_kernels()}
    names = [each for name in names if name in allowed for each in allowed[name].variants or [name]]
    return [allowed[name] for name in dict.fromkeys(names) if name in allowed]


def get_ready(router: Router, delay: float = 0.0) -> None:
    """Self-tests and picks tiles, all in children whose GPU memory goes with them."""
    router.has_had_prompt.wait(delay)
    verdicts, device = router.self_tests, router.hardware.main_device()
    verdicts.may_precompile = router.ledger.current.prompt_id is None
    child = verdicts.start(kernels_in_order_of_need(router), device)
    TileTuner(router, device).use_stored()
    if child is not None:
        child.join()
    if router.ledger.current.prompt_id is None:  # a prompt needs the GPU's memory more
        called = [k for k in router.allowed_kernels() if k.name in CALLED_BY_PACKS]
        if child := verdicts.start(called, device):
            child.join()
        TileTuner(router, device).time_the_rest()
