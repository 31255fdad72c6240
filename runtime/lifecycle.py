"""Installs, re-checks and removes one router's hooks."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Any

from ..messages.message import Text, say
from .calls.caller import DIFFUSION
from .comfy.attention import ComfyOps, OptimizedAttention
from .comfy.execution import ComfyServices, NodeContext, NodeOutputs, PromptEvents, SamplingSteps
from .patches.cudnn import Cudnn
from .patches.flash_provider import FlashProvider
from .patches.libraries import Libraries
from .patches.patch import Hook
from .patches.ptxas_variables import PtxasVariables
from .patches.sdpa import CausalBias, TorchSdpa
from .routing import compiled
from .routing.autotune import warmup
from .routing.ranking import IN_PLACE_OF_SAGE
from .routing.request import Request, request_for
from .routing.router import Router
from .system.findings import Finding, brief, log
from .system.host import is_cancellation
from .system.settings import VERSION, is_switched_off
from .system.sync import Lock


class Hooks:
    def __init__(self, router: Router) -> None:
        self.router, self._lock = router, Lock()
        self._skipped: dict[Text, Text] = {}
        self.ptxas, self.nodes = PtxasVariables(router), NodeContext(router, self.recheck)
        self._all: tuple[Hook, ...] = (
            ComfyServices(router),
            self.ptxas,
            Cudnn(router),
            CausalBias(router),
            TorchSdpa(router),
            ComfyOps(router),
            OptimizedAttention(router),
            self.nodes,
            SamplingSteps(router, self.recheck),
            NodeOutputs(router, self.nodes),
            PromptEvents(router, self.nodes),
            Libraries(router),
            FlashProvider(router),
        )
        compiled.serve(router)

    @property
    def installed(self) -> bool:
        return any(hook.active for hook in self._all)

    def _note_misfit(self, hook: Hook, error: Exception) -> None:
        summary = say("hook.misfit", hook=hook.name)
        fix = say("hook.misfit_fix")
        finding = Finding(f"hook-skipped:{hook.name}", "warning", summary, fix, detail=brief(error))
        self.router.findings.note(finding)

    def recheck(self) -> None:
        with self._lock:
            for hook in self._all:
                try:
                    if hook.active:
                        hook.recheck()
                except Exception as error:
                    if is_cancellation(error):
                        raise
                    self._note_misfit(hook, error)

    def _install(self, hook: Hook) -> None:
        try:
            if hook.needs:
                __import__(hook.needs)
            hook.install()
            hook.set_active(True)
        except Exception as error:
            with contextlib.suppress(Exception):  # it may have got part of the way
                hook.undo()
            self._skipped[hook.name] = brief(error)
            self._note_misfit(hook, error)

    def install(self) -> None:
        if is_switched_off():
            summary = say("hook.switched_off")
            fix = say("hook.switched_off_fix")
            self.router.findings.note(Finding("switched-off", "info", summary, fix))
            return
        with self._lock:
            self.recheck()
            for hook in self._all:
                if not hook.active and (not hook.needs or "comfy.ops" in sys.modules):
                    self._install(hook)
            self.router.apply_settings()
            self.router.invalidate()

    def uninstall(self) -> None:
        with self._lock:
            for hook in reversed(self._all):
                if hook.active:
                    hook.set_active(False)
                    hook.undo()
            self._skipped.clear()
            self.router.findings.withdraw("hook-")
            self.router.invalidate()

    def _state_of(self, hook: Hook) -> dict[str, Any]:
        if hook.active:
            return {"name": hook.name, "state": "active", "detail": hook.detail}
        if hook.name in self._skipped:
            return {"name": hook.name, "state": "skipped", "detail": self._skipped[hook.name]}
        return {"name": hook.name, "state": "not installed", "detail": ""}

    def states(self) -> list[dict[str, Any]]:
        return [self._state_of(hook) for hook in self._all]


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
