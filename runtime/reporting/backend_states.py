"""Each backend's state on this machine, and the choices as the page lists them."""

from __future__ import annotations

from typing import Any

import torch

from ...kernels.contract import Kernel
from ...kernels.signature import Device
from ..routing.router import Router

ABOUT_MODES = {
    "auto": "Quick where that is safe, and no slower than stock ComfyUI",
    "fastest": "Whatever measures quickest on your GPU",
    "sdpa": "PyTorch's own exact attention",
    "comfy": "Whatever ComfyUI itself would run",
}


def _state(router: Router, kernel: Kernel, device: Device) -> dict[str, Any]:
    named = {"name": kernel.name, "about": kernel.about}
    if variants := [router.kernels[name] for name in kernel.variants if name in router.kernels]:
        rows = [_state(router, each, device) for each in variants]  # only they are ever tested
        return next((row for row in rows if row["usable"]), rows[0]) | named
    build, usable = router.safety.builds.of(kernel), False
    if build.problem:
        state, detail = "broken" if build.is_installed else "absent", build.problem
    elif kernel not in router.allowed_kernels():
        state, detail = "absent", f"the setting {kernel.switch} is off"
    elif not device.is_nvidia:
        state, detail = "unverified", "installed, but there is no NVIDIA GPU"
    elif reasons := router.safety.builds.device_refusals(kernel, device):
        state, detail = "absent", "; ".join(reasons)
    elif verdict := router.safety.verdicts.known(kernel, device):
        state, detail = verdict.state, f"{build.version}; {verdict.detail}"
        usable = state == "working"
    else:
        state, detail = "unverified", f"{build.version}; it is self-tested before its first use"
        usable = True
    return {**named, "state": state, "detail": detail, "usable": usable}


def states(router: Router) -> list[dict[str, Any]]:
    native = {"name": "sdpa", "about": ABOUT_MODES["sdpa"], "state": "working"}
    device = router.hardware.main_device()
    kernels = (_state(router, kernel, device) for kernel in list(router.kernels.values()))
    return [{**native, "detail": f"torch {torch.__version__}", "usable": True}, *kernels]


def choices(backends: list[dict[str, Any]]) -> list[dict[str, str]]:
    """`lacking` says why this machine cannot run one."""
    found = {name: {"about": about, "lacking": ""} for name, about in ABOUT_MODES.items()}
    for row in backends:
        found[row["name"]] = {
            "about": row["about"],
            "lacking": "" if row["usable"] else row["detail"],
        }
    return [{"name": name, **each} for name, each in found.items()]
