"""Tells the router what ComfyUI knows: its launch flag, cancel button, progress and recorder."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ....messages.message import Text, in_every_language, say
from ...calls.scope import INSIDE_NODE
from ...system.host import Host
from ..base import Hook

BACKEND_OF_FLAG = {
    "use_sage_attention": "sage",
    "use_flash_attention": "flash",
    "use_ck_attention": "kitchen",
    "use_pytorch_cross_attention": "sdpa",
    "use_split_cross_attention": "comfy",
    "use_quad_cross_attention": "comfy",
}
FILLED_IN = (
    "launch_flag",
    "launch_backend",
    "raise_if_cancelled",
    "show_progress",
    "is_recording",
    "unrecorded",
    "makes_room",
)


def _raise_if_cancelled() -> None:
    # Raising clears ComfyUI's flag, which only the running node may do.
    if INSIDE_NODE.get():
        sys.modules["comfy.model_management"].throw_exception_if_processing_interrupted()


def _has_dynamic_vram() -> bool:
    return bool(getattr(sys.modules.get("comfy.memory_management"), "aimdo_enabled", False))


class _MallocGraph(threading.local):
    """Newer ComfyUI's record of a model's allocations. Its pauses do not nest, so ours must."""

    paused = False

    def is_recording(self) -> bool:
        graphs = getattr(sys.modules.get("comfy.model_prefetch"), "MALLOC_GRAPHS", {})
        return not self.paused and getattr(
            graphs.get(threading.get_ident()), "_comfy_active", False
        )

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        pause = getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", None)
        if pause is None or self.paused:
            yield
            return
        self.paused = True
        try:
            with pause():
                yield
        finally:
            self.paused = False


class ComfyServices(Hook):
    name = say("hook.services")
    needs = "comfy.model_management"

    def _show_progress(self, text: Text) -> None:
        """Not as ComfyUI's own progress text, which has one language for every browser."""
        server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
        if server is not None and (node_id := self.router.scope.node_id):
            prompt_id = self.router.ledger.current.prompt_id
            wait = {"prompt_id": prompt_id, "node_id": node_id, "text": text}
            server.send_sync("attention_router.wait", in_every_language(wait))

    def install(self) -> None:
        host, graph = self.router.host, _MallocGraph()
        arguments = importlib.import_module("comfy.cli_args").args
        for flag, backend in BACKEND_OF_FLAG.items():
            if getattr(arguments, flag, False):
                host.launch_flag, host.launch_backend = f"--{flag.replace('_', '-')}", backend
        host.raise_if_cancelled, host.show_progress = _raise_if_cancelled, self._show_progress
        host.is_recording, host.unrecorded = graph.is_recording, graph.unrecorded
        host.makes_room = _has_dynamic_vram
        self.detail = host.launch_flag or say("hook.no_flag")

    def undo(self) -> None:
        for name in FILLED_IN:
            setattr(self.router.host, name, getattr(Host(), name))
