"""Finds the time that a prompt spends on what happens only once: compiling, testing and timing.

It samples the stack, as a profiler does, so nothing is patched and no call pays for it.
"""

from __future__ import annotations

import sys
from types import FrameType

from ..guards.verdicts import Verdicts
from ..routing.tuning import measuring

_OURS = (measuring.race.__code__, Verdicts.wait_for.__code__)
_OTHERS = {  # by the name of a function, a part of its file's path
    "compile": "triton",
    "compile_module_from_src": "triton",
    "_build": "triton",
    "do_bench": "triton",
    "_compile": "_dynamo",
    "autotune_to_one_config": "_inductor",
    "_find_and_load": "importlib",
}


def _is_stalled(frame: FrameType | None) -> bool:
    is_in_one = False
    while frame is not None:
        code = frame.f_code
        if code.co_name == "execute_async":  # ComfyUI's, so this is the prompt's thread
            return is_in_one
        place = _OTHERS.get(code.co_name)
        is_in_one |= any(code is each for each in _OURS)
        is_in_one |= place is not None and place in code.co_filename
        frame = frame.f_back
    return False


def prompt_is_stalled() -> bool:
    return any(map(_is_stalled, sys._current_frames().values()))
