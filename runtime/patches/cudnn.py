"""Takes cuDNN out of SDPA's automatic choice. The list turns the flag back on, so both change."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from ...kernels.backends.sdpa import caller_chose_kernels
from ...kernels.torch_compat import ROUTING
from ...messages.message import say
from ..comfy.host import SDPA_PRIORITY
from ..system.findings import Finding
from .patch import Hook

CUDNN = SDPBackend.CUDNN_ATTENTION


def _priority_list() -> list[Any] | None:
    listed = SDPA_PRIORITY.find()
    is_known = isinstance(listed, list) and all(isinstance(x, SDPBackend) for x in listed)
    return listed if is_known else None


def status() -> dict[str, Any]:
    """Returns the flag and ComfyUI's list, for the report."""
    listed = _priority_list()
    return {
        "enabled": torch.backends.cuda.cudnn_sdp_enabled(),
        "priority_list": None if listed is None else [backend.name for backend in listed],
    }


def _turn_on() -> None:
    torch.backends.cuda.enable_cudnn_sdp(True)


def _put_back(listed: list[Any], place: int) -> None:
    if CUDNN not in listed:
        listed.insert(place, CUDNN)


class Cudnn(Hook):
    """Keeps cuDNN attention off, also after another pack has turned it on."""

    name, needs = say("hook.cudnn"), (ROUTING,)
    detail = say("hook.cudnn_off")

    def install(self) -> None:
        host, listed = self.router.host, _priority_list()
        host.had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        if listed is not None:
            host.sdpa_order = tuple(backend.name.split("_")[0].lower() for backend in listed)
        self._turn_off()

    def _turn_off(self) -> bool:
        listed, flags = _priority_list(), torch.backends.cuda
        was_on = flags.cudnn_sdp_enabled() and not caller_chose_kernels()
        if was_on:
            flags.enable_cudnn_sdp(False)
            self.patches.add("torch.backends.cuda.cudnn_sdp_enabled", _turn_on)
        if listed is None or CUDNN not in listed:
            return was_on
        self.patches.add(str(SDPA_PRIORITY), partial(_put_back, listed, listed.index(CUDNN)))
        listed[:] = [backend for backend in listed if backend != CUDNN]
        return True

    def recheck(self) -> None:
        if self._turn_off():
            self.router.findings.note(Finding.of("hook.cudnn_back_on", "info", "cudnn-re-enabled"))
