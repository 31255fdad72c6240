"""Tells the runtime what ComfyUI knows: its folders, launch flag, cancel button and progress."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from typing import Any

from ...calls import scope
from ...system import host
from ...system.host import HOST
from ..base import Hook

BACKEND_OF_FLAG = {
    "use_sage_attention": "sage",
    "use_flash_attention": "flash",
    "use_ck_attention": "kitchen",
    "use_pytorch_cross_attention": "sdpa",
    "use_split_cross_attention": "comfy",
    "use_quad_cross_attention": "comfy",
}


def _show_progress(text: str) -> None:
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    node_id = scope.locate().node_id
    if server is not None and node_id is not None:
        server.send_progress_text(text, node_id)


def _raise_if_cancelled() -> None:
    # Raising clears ComfyUI's flag, which only the running node may do.
    if scope.inside_node.get():
        sys.modules["comfy.model_management"].throw_exception_if_processing_interrupted()


class ComfyServices(Hook):
    name = "ComfyUI's folders and flags"
    needs = "comfy.model_management"

    def install(self) -> None:
        folder_paths: Any = importlib.import_module("folder_paths")
        HOST.root = Path(folder_paths.__file__).parent
        HOST.user_folder = Path(folder_paths.get_user_directory())
        arguments = importlib.import_module("comfy.cli_args").args
        for flag, backend in BACKEND_OF_FLAG.items():
            if getattr(arguments, flag, False):
                HOST.launch_flag, HOST.launch_backend = f"--{flag.replace('_', '-')}", backend
        HOST.raise_if_cancelled, HOST.show_progress = _raise_if_cancelled, _show_progress
        self.detail = HOST.launch_flag or "no attention flag"

    def undo(self) -> None:
        host.reset()
