"""Installs, re-checks and removes one router's hooks, and starts the pack in ComfyUI."""

from __future__ import annotations

import threading
from collections import defaultdict
from typing import Any

from ..kernels import torch_compat
from ..messages.message import Text, said_by, say
from .calls.caller import DIFFUSION
from .comfy import host
from .comfy.attention import ComfyOps, OptimizedAttention
from .comfy.execution import Execution, Services
from .patches.flash_provider import FlashProvider
from .patches.libraries import Libraries
from .patches.patch import Hook, note_misfit
from .patches.ptxas_variables import PtxasVariables
from .patches.sdpa import CausalBias, Cudnn, TorchSdpa
from .routing import compiled
from .routing.autotune import warmup
from .routing.ranking import IN_PLACE_OF_SAGE
from .routing.request import request_for
from .routing.router import Router
from .system.findings import Finding, brief, lines, log
from .system.settings import VERSION, is_switched_off
from .system.sync import Lock

OF_HOOKS = ("hook-skipped", "hook-wrapped", "hook-taken-back", "hook-flash-provided")


class Hooks:
    """All the hooks of one router. One that does not fit its host is left off, with a finding."""

    def __init__(self, router: Router) -> None:
        self.router, self._lock = router, Lock()
        self._skipped: dict[Text, Text] = {}
        self.ptxas, self.nodes = PtxasVariables(router), Execution(router, self.recheck)
        self._sdpa, self._of_comfyui = (
            TorchSdpa(router),
            (ComfyOps(router), OptimizedAttention(router)),
        )
        self._all: tuple[Hook, ...] = (
            Services(router),
            self.ptxas,
            Cudnn(router),
            CausalBias(router),
            self._sdpa,
            *self._of_comfyui,
            self.nodes,
            *self.nodes.companions,
            Libraries(router),
            FlashProvider(router),
        )
        compiled.serve(router)

    @property
    def installed(self) -> bool:
        """Whether any hook is active."""
        return any(hook.active for hook in self._all)

    def patched(self) -> dict[Text, list[str]]:
        """Lists what each hook has patched."""
        return {hook.name: hook.patches.listed() for hook in self._all}

    def recheck(self) -> None:
        """Has each hook look for what other packs have changed."""
        with self._lock:
            for hook in self._all:
                if hook.active:
                    hook.patches.safely(hook.recheck)

    def _lost_features(self) -> dict[Text, Exception]:
        """Checks both tables of names, and reports each feature that one of them costs."""
        causes: defaultdict[Text, list[Text]] = defaultdict(list)
        for path, needed_by in torch_compat.lost_features().items():
            causes[needed_by].append(say("hook.name_changed", name=path))
        for name, error in host.misfits() if host.is_loaded() else ():
            causes[name.feature].append(said_by(error))
        lost: dict[Text, Exception] = {x: host.Misfit(lines(*each)) for x, each in causes.items()}
        for feature, cause in lost.items():
            note_misfit(self.router.findings, feature, cause)
        return lost

    def _remove(self, hook: Hook) -> None:
        hook.active = False
        hook.patches.undo()

    def _skip(self, hook: Hook, error: Exception) -> None:
        self._remove(hook)  # it may have got part of the way
        self._skipped[hook.name] = brief(error)
        hook.note_misfit(error)

    def _install(self, hook: Hook, lost: dict[Text, Exception]) -> None:
        if cause := next(filter(None, map(lost.get, hook.needs)), None):
            self._skipped[hook.name] = brief(cause)
            return
        try:
            hook.install()
            hook.active = True
            hook.try_out()
        except Exception as error:
            lost[hook.name] = error
            self._skip(hook, error)

    def install(self) -> None:
        """Installs each hook that is not yet active, and re-checks the others."""
        if is_switched_off():
            self.router.findings.note(Finding.of("hook.switched_off", "info", "switched-off"))
            return
        with self._lock:
            self.recheck()
            lost = self._lost_features()
            for hook in self._all:
                if not hook.active and (host.is_loaded() or not hook.is_comfyuis):
                    self._install(hook, lost)
            # With neither, torch's hook would not hear which of ComfyUI's calls must stay exact.
            if self._sdpa.active and all(each.name in lost for each in self._of_comfyui):
                self._skip(self._sdpa, lost[host.OPS])
            self.router.apply_settings()
            self.router.invalidate()

    def uninstall(self) -> None:
        """Undoes every patch that is still ours."""
        with self._lock:
            for hook in reversed(self._all):
                self._remove(hook)
            self._skipped.clear()
            self.router.findings.withdraw(*OF_HOOKS)
            self.router.invalidate()

    def _state_of(self, hook: Hook) -> dict[str, Any]:
        if hook.active:
            return {"name": hook.name, "state": "active", "detail": hook.detail}
        if hook.name in self._skipped:
            return {"name": hook.name, "state": "skipped", "detail": self._skipped[hook.name]}
        return {"name": hook.name, "state": "not installed", "detail": ""}

    def states(self) -> list[dict[str, Any]]:
        """Returns each hook's state, for the report."""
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


def start(hooks: Hooks) -> None:
    """Installs the hooks as ComfyUI loads the pack, and logs one line."""
    router = hooks.router
    hooks.install()
    if is_switched_off():
        log.info("Attention Router %s: switched off by ATTENTION_ROUTER", VERSION)
        return
    request = request_for(None, DIFFUSION, router.host, router.settings)
    chosen = f"backend {request.backend} ({request.decided_by}); {_eight_bit_kernel(router)}"
    log.info("Attention Router %s: %s; ptxas: %s", VERSION, chosen, hooks.ptxas.detail)
    threading.Thread(target=warmup.get_ready, args=(router, AHEAD_DELAY), daemon=True).start()
