"""Finds edits to ComfyUI and SageAttention that the router makes needless."""

from __future__ import annotations

import base64
import hashlib
import importlib.metadata
import re
from collections.abc import Iterator

from ....messages.message import say
from ...system.findings import Finding
from ..probes import shell, toolkits
from ..probes.machine import Machine

_WORKAROUNDS = re.compile(r"enable_cudnn_sdp\(\s*False|TRITON_PTXAS|sageattn|CUDNN_SDPA_ENABLED")


def _ops_is_edited(source: str) -> bool:
    code = "\n".join(line.partition("#")[0] for line in source.splitlines())
    # Every supported release names cuDNN wherever it has the list.
    dropped_cudnn = "SDPA_BACKEND_PRIORITY" in code and "CUDNN_ATTENTION" not in code
    return dropped_cudnn or bool(_WORKAROUNDS.search(code))


def _edited_sage_core() -> str | None:
    try:
        for file in importlib.metadata.files("sageattention") or ():
            if file.as_posix() == "sageattention/core.py" and file.hash:
                digest = hashlib.new(file.hash.mode, file.read_binary()).digest()
                if base64.urlsafe_b64encode(digest).rstrip(b"=").decode() != file.hash.value:
                    return str(file.locate())
    except (importlib.metadata.PackageNotFoundError, OSError, ValueError):
        return None
    return None


def findings(machine: Machine) -> Iterator[Finding]:
    ops = machine.comfyui / "comfy" / "ops.py" if machine.comfyui else None
    if ops and ops.is_file() and _ops_is_edited(ops.read_text("utf-8", errors="replace")):
        words = ["git", "-C", str(machine.comfyui), "checkout", "--", "comfy/ops.py"]
        fix = say("edited.restore")
        command = shell.command(words, machine.windows, machine.environ)
        # The portable build has a repository, but no git.
        if not (toolkits.on_path(machine, "git") and (ops.parents[1] / ".git").exists()):
            fix, command = say("edited.download"), ""
        yield Finding(
            "hand-patch:ops",
            "info",
            say("edited.ops", path=ops),
            fix,
            command,
        )
    if core := _edited_sage_core():
        yield Finding(
            "hand-patch:sage",
            "warning",
            say("edited.sage", path=core),
            say("edited.reinstall"),
        )
