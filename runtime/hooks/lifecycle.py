"""Installs, re-checks and removes one router's hooks."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from ...messages.message import Text, say
from ..routing import compiled
from ..routing.router import Router
from ..system.findings import Finding, brief
from ..system.host import is_cancellation
from ..system.locks import Lock
from ..system.settings import is_switched_off
from .base import Hook
from .comfy.node_context import NodeContext
from .comfy.node_outputs import NodeOutputs
from .comfy.ops import ComfyOps
from .comfy.optimized_attention import OptimizedAttention
from .comfy.prompt_events import PromptEvents
from .comfy.sampling_steps import SamplingSteps
from .comfy.services import ComfyServices
from .packs.flash_provider import FlashProvider
from .packs.libraries import Libraries
from .torch.causal_bias import CausalBias
from .torch.cudnn import Cudnn
from .torch.ptxas_variables import PtxasVariables
from .torch.sdpa import TorchSdpa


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
