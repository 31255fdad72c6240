"""Of flash-attn's fused operators, only the rotary one, which models import beside attention."""

from . import triton

__all__ = ["triton"]
