"""Has flash-attn 2's interface, and runs on a CPU."""

from .flash_attn_interface import *  # noqa: F403
