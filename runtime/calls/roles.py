"""Knows a VAE or a text encoder by the objects that are running, whichever function they call."""

from __future__ import annotations

import re
import sys
from functools import lru_cache
from types import FrameType
from typing import Any

from .forwards import MODULE_CALL, running_module

VAE, TEXT_ENCODER = "VAE", "text encoder"
# Each is a class's own name, or a library's family of classes, whose parts have plain names.
_CLASSES = {
    VAE: re.compile(
        r"(VAE|Vae|Auto[Ee]ncod)\w*$|(En|De)coder3[Dd]$"
        r"|^comfy\.ldm\..*(vae|autoencoder)|^diffusers\.models\.autoencoders\."
    ),
    TEXT_ENCODER: re.compile(
        r"(TextEncoder|T5Encoder|CLIPText)(Model\w*)?$"
        r"|^comfy\.(sd\.CLIP$|sd1_clip\.|text_encoders\.)|^transformers\.models\.(um)?t5\."
    ),
}
_PARTS_OF_A_PIPELINE = frozenset({"vae", "unet", "dit", "transformer", "diffusion_model"})


@lru_cache(maxsize=4096)
def _role_of(kind: Any) -> str:
    if "Pipeline" in kind.__name__:
        return ""
    names = [f"{each.__module__}.{each.__name__}" for each in kind.__mro__]
    return next((role for role, known in _CLASSES.items() if any(map(known.search, names))), "")


@lru_cache(maxsize=4096)
def _roles_entered_by(method: str) -> tuple[str, ...]:
    if "encode" in method or "decode" in method:
        return VAE, TEXT_ENCODER
    return (TEXT_ENCODER,) if method == "generate" else ()


def _self_of(frame: FrameType) -> Any:
    names = frame.f_locals
    owner = names.get("self")
    # Before Python 3.13 they are a copy, which would keep tensors alive past their `del`.
    if owner is not None and type(names) is dict and "locals" not in frame.f_code.co_names:
        names.clear()
    return owner


def _role_in(frame: FrameType) -> str:
    code = frame.f_code
    if code is MODULE_CALL:
        module = running_module(frame)
        role = _role_of(module.__class__)
        is_pipeline = role == VAE and not _PARTS_OF_A_PIPELINE.isdisjoint(module._modules)
        return "" if is_pipeline else role
    if (roles := _roles_entered_by(code.co_name)) and code.co_varnames[:1] == ("self",):
        role = _role_of(_self_of(frame).__class__)
        return role if role in roles else ""
    return ""


def calling_role(node_type: str | None) -> str:
    """Packs such as SeedVR2 run all their models in one node, so the stack has the first word."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if role := _role_in(frame):
            return role
        frame = frame.f_back
    if node_type and ("VAEDecode" in node_type or "VAEEncode" in node_type):
        return VAE
    return TEXT_ENCODER if node_type and "TextEncode" in node_type else ""
