"""Finds the time that a prompt spends on what happens only once: compiling, testing and timing.

It samples the stack, as a profiler does, so nothing is patched and no call pays for it.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Literal

from ..comfy import host
from ..guards.self_test_cache import SelfTestCache
from ..routing.planner import Planner

# Loading may come in every run, on a card that cannot hold all the models.
Cause = Literal["", "once", "loading"]
_OURS = (Planner.autotune.__code__, SelfTestCache.wait_for.__code__)
_OTHERS = {  # by the name of a function, a part of its file's path
    "compile": "triton",
    "compile_module_from_src": "triton",
    "_build": "triton",
    "do_bench": "triton",
    "_compile": "_dynamo",
    "autotune_to_one_config": "_inductor",
    "_find_and_load": "importlib",
}


def _cause(frame: FrameType | None) -> Cause:
    found: Cause = ""
    while frame is not None:
        code = frame.f_code
        if code.co_name == host.RUN_PROMPT.attribute:  # ComfyUI's, so this is the prompt's thread
            return found
        place = _OTHERS.get(code.co_name)
        if any(code is each for each in _OURS) or (place and place in code.co_filename):
            found = "once"
        elif code.co_name == host.LOAD_MODELS:
            found = found or "loading"
        frame = frame.f_back
    return ""


def cause() -> Cause:
    """Of the wait that the running prompt is in, if it is in one."""
    return max(map(_cause, sys._current_frames().values()))
