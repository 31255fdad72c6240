"""Installs, re-checks and removes the hooks."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from typing import Any

from ..system import paths as folders
from ..system import plans, settings
from ..system.findings import Finding, brief, note, withdraw
from ..system.host import is_cancellation
from .base import Hook
from .comfy.node_context import NodeContext
from .comfy.ops import ComfyOps
from .comfy.optimized_attention import OptimizedAttention
from .comfy.sampling_steps import SamplingSteps
from .comfy.services import ComfyServices
from .torch.causal_bias import CausalBias
from .torch.cudnn import Cudnn
from .torch.ptxas_variables import PtxasVariables
from .torch.sdpa import TorchSdpa

_lock = threading.RLock()
_skipped: dict[str, str] = {}


def is_switched_off() -> bool:
    return folders.unquoted(os.environ.get("ATTENTION_ROUTER", "")).lower() in (
        "off",
        "0",
        "false",
        "no",
    )


def _note_misfit(hook: Hook, error: Exception) -> None:
    summary = f"The hook on {hook.name} does not fit this ComfyUI or torch, so it was skipped."
    fix = "Everything else works. Update Attention Router."
    note(Finding(f"hook-skipped:{hook.name}", "warning", summary, fix, detail=brief(error)))


def recheck() -> None:
    with _lock:
        for hook in HOOKS:
            try:
                if hook.active:
                    hook.recheck()
            except Exception as error:
                if is_cancellation(error):
                    raise
                _note_misfit(hook, error)


PTXAS, NODES = PtxasVariables(), NodeContext(recheck)
HOOKS: tuple[Hook, ...] = (
    ComfyServices(),
    PTXAS,
    Cudnn(),
    CausalBias(),
    TorchSdpa(),
    ComfyOps(),
    OptimizedAttention(),
    NODES,
    SamplingSteps(recheck),
)


def install() -> None:
    """Route this process's attention calls. Calling it again re-checks the hooks."""
    if is_switched_off():
        summary = "ATTENTION_ROUTER is set to off, so nothing is patched and selectors do nothing."
        note(Finding("switched-off", "info", summary, "Remove that variable and restart."))
        return
    with _lock:
        recheck()
        for hook in HOOKS:
            if hook.active or (hook.needs and "comfy.ops" not in sys.modules):
                continue
            try:
                if hook.needs:
                    __import__(hook.needs)
                hook.install()
                hook.active = True
            except Exception as error:
                with contextlib.suppress(Exception):  # it may have got part of the way
                    hook.undo()
                _skipped[hook.name] = brief(error)
                _note_misfit(hook, error)
        settings.refresh()
        plans.forget()


def uninstall() -> None:
    """Put back everything that install() changed."""
    with _lock:
        for hook in reversed(HOOKS):
            if hook.active:
                hook.active = False
                hook.undo()
        _skipped.clear()
        withdraw("hook-")
        plans.forget()


def _state_of(hook: Hook) -> dict[str, Any]:
    if hook.active:
        return {"name": hook.name, "state": "active", "detail": hook.detail}
    if hook.name in _skipped:
        return {"name": hook.name, "state": "skipped", "detail": _skipped[hook.name]}
    return {"name": hook.name, "state": "not installed", "detail": ""}


def hook_states() -> list[dict[str, Any]]:
    return [_state_of(hook) for hook in HOOKS]
