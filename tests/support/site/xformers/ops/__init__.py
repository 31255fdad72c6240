from .fmha import *  # noqa: F403
