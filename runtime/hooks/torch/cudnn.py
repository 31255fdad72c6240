"""Takes cuDNN out of SDPA's automatic choice. The list turns the flag back on, so both change."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from ....kernels.backends.sdpa import caller_chose_kernels
from ....messages.message import say
from ...system.findings import Finding
from ..base import Hook
from ..packs import authors

CUDNN = SDPBackend.CUDNN_ATTENTION


def _priority_list() -> Any:
    return getattr(sys.modules.get("comfy.ops"), "SDPA_BACKEND_PRIORITY", None)


def status() -> dict[str, Any]:
    listed = _priority_list()
    return {
        "enabled": torch.backends.cuda.cudnn_sdp_enabled(),
        "priority_list": None if listed is None else [backend.name for backend in listed],
    }


class Cudnn(Hook):
    name = say("hook.cudnn")
    detail = say("hook.cudnn_off")

    def install(self) -> None:
        self.has_turned_off = False
        self.place: int | None = None
        self.reported = False
        host, listed = self.router.host, _priority_list()
        host.had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        if isinstance(listed, list):
            host.sdpa_order = tuple(backend.name.split("_")[0].lower() for backend in listed)
        self._turn_off()

    def _turn_off(self) -> bool:
        listed, flags = _priority_list(), torch.backends.cuda
        was_on = flags.cudnn_sdp_enabled() and not caller_chose_kernels()
        if was_on:
            flags.enable_cudnn_sdp(False)
            self.has_turned_off = True
        if not isinstance(listed, list) or CUDNN not in listed:
            return was_on
        if self.place is None:
            self.place = listed.index(CUDNN)
        listed[:] = [backend for backend in listed if backend != CUDNN]
        return True

    def recheck(self) -> None:
        if self._turn_off() and not self.reported:
            self.reported = True
            pack = authors.suspects("cudnn_sdp", r"enable_cudnn_sdp\(\s*(enabled=)?True")
            summary = say("hook.cudnn_back_on", pack=pack)
            self.router.findings.note(Finding("cudnn-re-enabled", "info", summary))

    def undo(self) -> None:
        if self.has_turned_off:
            torch.backends.cuda.enable_cudnn_sdp(True)
        listed = _priority_list()
        if self.place is not None and isinstance(listed, list) and CUDNN not in listed:
            listed.insert(self.place, CUDNN)
