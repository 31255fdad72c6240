"""Each backend's state on this machine, and the choices as the page lists them."""

from __future__ import annotations

from typing import Any

import torch

from ...kernels import installed
from ...kernels.contract import Kernel
from ...kernels.signature import Device
from ...messages.message import Message, Text, say
from ..guards.fingerprint import Build
from ..routing.router import Router

ABOUT_MODES = {
    "auto": say("about.auto"),
    "fastest": say("about.fastest"),
    "sdpa": say("about.sdpa"),
    "comfy": say("about.comfy"),
}


def _of_build(build: Build, detail: Text) -> Message:
    version = say("about.no_version") if build.version == installed.UNKNOWN else build.version
    return say("about.build", version=version, detail=detail)


def _state(router: Router, kernel: Kernel, device: Device) -> dict[str, Any]:
    named = {"name": kernel.name, "about": kernel.about}
    if variants := [router.kernels[name] for name in kernel.variants if name in router.kernels]:
        rows = [_state(router, each, device) for each in variants]  # only they are ever tested
        return next((row for row in rows if row["usable"]), rows[0]) | named
    build, usable = router.builds.of(kernel), False
    if build.problem:
        state, detail = "broken" if build.is_installed else "absent", build.problem
    elif kernel not in router.allowed_kernels():
        state, detail = "absent", say("refusal.switched_off", setting=kernel.switch)
    elif not device.is_gpu:
        state, detail = "unverified", say("about.no_gpu")
    elif reasons := router.builds.device_refusals(kernel, device):
        state, detail = "absent", say("route.clauses", reasons=reasons)
    elif verdict := router.self_tests.known(kernel, device):
        state, detail = verdict.state, _of_build(build, verdict.detail)
        usable = state == "working"
    else:
        state, detail = "unverified", _of_build(build, say("about.tested_later"))
        usable = True
    return {**named, "state": state, "detail": detail, "usable": usable}


def states(router: Router) -> list[dict[str, Any]]:
    native = {"name": "sdpa", "about": ABOUT_MODES["sdpa"], "state": "working"}
    device = router.hardware.main_device()
    kernels = (_state(router, kernel, device) for kernel in list(router.kernels.values()))
    return [{**native, "detail": f"torch {torch.__version__}", "usable": True}, *kernels]


def choices(backends: list[dict[str, Any]]) -> list[dict[str, Text]]:
    """`lacking` says why this machine cannot run one."""
    found: dict[str, dict[str, Text]] = {
        name: {"about": about, "lacking": ""} for name, about in ABOUT_MODES.items()
    }
    for row in backends:
        found[row["name"]] = {
            "about": row["about"],
            "lacking": "" if row["usable"] else row["detail"],
        }
    return [{"name": name, **each} for name, each in found.items()]
