"""Models import these wherever they find flash-attn."""

from . import rotary

__all__ = ["rotary"]
