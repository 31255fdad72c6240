"""flash-attn's name for this folder. Nothing here needs Triton."""

from . import rotary

__all__ = ["rotary"]
