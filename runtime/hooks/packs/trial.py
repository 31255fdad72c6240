"""Judges a function that another pack put where a hook belongs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....kernels.call import Call
from ....kernels.unrouted import unrouted
from ....messages.message import say
from ...calls.choice import NESTED, nested
from ...calls.hardware import main_torch_device
from ...calls.reference import error_against_float64
from ...calls.samples import Shape, random_call
from ...system.findings import Finding
from ...system.host import is_cancellation
from ..base import Hook
from . import authors

TOLERANCE = 0.15  # a sound 8-bit kernel passes, and one that drops the mask does not


class Behaviour(NamedTuple):
    right: bool
    reaches_router: bool


def _calls(device: torch.device, has_bfloat16: bool) -> Iterator[Call]:
    """Those that a raw SageAttention rejects or gets wrong. Patches often call it only for half
    precision, on the GPU and above some length, so all of those are among them."""
    tokens = 2048 if device.type == "cuda" else 16
    yield random_call(Shape("", 1, 1, 1, 8, 8, 8, "float32", "key_padding"), "cpu")
    for dtype in ("float16", "bfloat16") if has_bfloat16 else ("float16",):
        yield random_call(Shape("", 1, 1, 1, tokens, tokens, 512, dtype), device)
        yield random_call(Shape("", 1, 1, 1, tokens, tokens, 64, dtype, "causal_additive"), device)


def _try_out(hook: Hook, attend: Callable[..., Tensor]) -> Behaviour:
    gpu = hook.router.hardware.main_device()
    device = main_torch_device() if gpu.is_nvidia else torch.device("cpu")

    def is_right(call: Call) -> bool:
        inputs = call.with_copied_inputs().qkv
        out = nested(NESTED, unrouted, attend, *inputs, attn_mask=call.mask.tensor)
        return error_against_float64(out.reshape(call.q.shape), call) <= TOLERANCE

    with hook.on_trial() as reached, hook.router.host.unrecorded():
        try:
            right = all(map(is_right, _calls(device, not gpu.is_nvidia or gpu.arch >= 80)))
        except Exception as error:
            if is_cancellation(error):
                raise
            right = False
    return Behaviour(right, bool(reached))


def judge(
    hook: Hook,
    found: Any,
    name: str,
    attend: Callable[..., Tensor] | None = None,
    known: Behaviour | None = None,
) -> Behaviour:
    """Tries it out and reports it. The hook must take back its place from one that is not right.

    `attend` calls it with SDPA's arguments, where it takes others.
    """
    pack, behaviour = authors.culprit(found, name), known or _try_out(hook, attend or found)
    if behaviour.right:
        summary = say("hook.wrapped", pack=pack, hook=hook.name)
        if behaviour.reaches_router:
            summary = say("hook.wrapped_harmlessly", pack=pack, hook=hook.name)
        finding = Finding(f"hook-wrapped:{hook.name}:{pack}", "info", summary)
    else:
        hook.router.host.has_displaced_a_patch = True
        summary = say("hook.taken_back", pack=pack, hook=hook.name)
        fix = say("hook.taken_back_fix")
        finding = Finding(f"hook-taken-back:{hook.name}:{pack}", "info", summary, fix)
    hook.router.findings.note(finding)
    return behaviour
