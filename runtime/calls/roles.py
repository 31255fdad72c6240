"""Knows a VAE or a text encoder by the code that is running, whichever function it calls."""

from __future__ import annotations

import os
import sys
from functools import lru_cache
from types import FrameType

VAE, TEXT_ENCODER = "VAE", "text encoder"
_TEXT_FILES = ("sd1_clip.py", "t5.py", "modeling_t5.py", "modeling_umt5.py")


@lru_cache(maxsize=4096)
def _role_of(file: str, function: str) -> str:
    folder, name = os.path.split(file.lower())
    folder = os.path.basename(folder)
    if (folder, name) == ("comfy", "sd.py"):  # its VAE and CLIP classes run every such model
        if function.startswith(("encode_from_tokens", "generate")):
            return TEXT_ENCODER
        return VAE if function.startswith(("encode", "decode")) else ""
    if "vae" in name or "autoencoder" in name or folder in ("vae", "autoencoders"):
        return VAE
    is_text = folder == "text_encoders" or "text_encoder" in name or name in _TEXT_FILES
    return TEXT_ENCODER if is_text else ""


def calling_role(node_type: str | None) -> str:
    """Packs such as SeedVR2 run all their models in one node, so the stack has the first word."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if role := _role_of(code.co_filename, code.co_name):
            return role
        frame = frame.f_back
    if node_type and ("VAEDecode" in node_type or "VAEEncode" in node_type):
        return VAE
    return TEXT_ENCODER if node_type and "TextEncode" in node_type else ""
