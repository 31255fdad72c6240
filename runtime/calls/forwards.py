"""The modules that are running, and what each was called with."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

from torch.nn import Module

MODULE_CALL = Module._call_impl.__code__


class Forward(NamedTuple):
    module: Any
    classes: frozenset[str]  # the names of ComfyUI's own among its class and its bases
    inputs: dict[str, Any]


def module_frames() -> Iterator[FrameType]:
    """Innermost first. Only these frames' locals are read: reading a forward's would keep its
    tensors alive past their `del`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is MODULE_CALL:
            yield frame
        frame = frame.f_back


def running_module(frame: FrameType) -> Any:
    """The module of one of those frames. A compiled module stands for the one that it wraps."""
    module = frame.f_locals["self"]
    return module._modules.get("_orig_mod", module)


@lru_cache(maxsize=256)
def _classes_and_parameters(kind: Any) -> tuple[frozenset[str], tuple[str, ...]]:
    own = (each.__name__ for each in kind.__mro__ if each.__module__.startswith("comfy.ldm."))
    code = getattr(kind.forward, "__code__", None)
    return frozenset(own), code.co_varnames[1 : code.co_argcount] if code else ()


def running_forwards() -> Iterator[Forward]:
    """Innermost first."""
    for frame in module_frames():
        names, module = frame.f_locals, running_module(frame)
        classes, parameters = _classes_and_parameters(module.__class__)
        inputs = dict(zip(parameters, names["args"], strict=False))
        yield Forward(module, classes, inputs | names["kwargs"])
