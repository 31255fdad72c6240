"""Names the pack behind a function or a change, and judges one that has replaced a hook."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.call import Call, unrouted
from ...messages.message import say
from ..calls.choice import NESTED, nested
from ..calls.hardware import main_torch_device
from ..calls.reference import verify
from ..calls.samples import Shape, random_call
from ..calls.scope import INSIDE_NODE
from ..system.findings import Finding
from ..system.paths import PACK
from .patch import Hook, namespaces

MOST_SOURCE_BYTES = 2**20


@lru_cache(maxsize=8192)
def _pack_of(file: str) -> str | None:
    parts = Path(file).parts
    if "custom_nodes" not in parts[:-1] or Path(file).is_relative_to(PACK):
        return None
    return parts[len(parts) - parts[::-1].index("custom_nodes")]


def pack_holding(file: object) -> str | None:
    """Returns the node pack that a file belongs to, unless that is this one."""
    return _pack_of(file) if isinstance(file, str) else None


def pack_running(frame: FrameType) -> str:
    """Returns the pack whose code a frame runs. Outside ComfyUI's nodes, its package will do."""
    if pack := _pack_of(frame.f_code.co_filename):
        return pack
    return "" if INSIDE_NODE.get() else str(frame.f_globals.get("__name__", "")).partition(".")[0]


@lru_cache(maxsize=4096)
def source_holds(file: str, name: str, pattern: str) -> bool:
    """Says whether a file has the name, and the pattern outside a comment."""
    try:
        with open(file, "rb") as source:
            text = source.read(MOST_SOURCE_BYTES)
    except OSError:
        return False
    return name.encode() in text and bool(re.search(rf"^[^#\n]*(?:{pattern})".encode(), text, re.M))


def planted_stubs() -> Iterator[Finding]:
    """Reports the empty modules that packs plant to get past another library's import."""
    for package in ("sageattention", "flash_attn", "xformers"):
        module = sys.modules.get(package)
        if module is not None and not isinstance(
            getattr(module, "__dict__", {}).get("__file__"), str
        ):
            yield Finding.of("hook.stub", "info", "stub-planted", package, package=package)


def culprit(function: Any, name: str) -> str:
    """Names the pack that put a function where `name` belongs, or else the function."""
    inner = getattr(function, "func", function)
    for candidate in (inner, inspect.unwrap(inner)):
        if pack := pack_holding(getattr(getattr(candidate, "__code__", None), "co_filename", None)):
            return pack
    # It is a library's function, and nothing records who assigned it but the source.
    assigned = rf"\.{name}\s*=[^=]|setattr\([^)\n]*\b{name}\b"
    files = [str(file) for space in namespaces() if pack_holding(file := space.get("__file__"))]
    packs = sorted({str(pack_holding(x)) for x in files if source_holds(x, name, assigned)})
    label = getattr(inner, "__name__", type(inner).__name__)
    full_name = f"{getattr(inner, '__module__', '')}.{label}"
    return f"{' / '.join(packs)} ({full_name})" if packs else full_name


TOLERANCE = 0.15  # a sound 8-bit kernel passes, and one that drops the mask does not


class Behaviour(NamedTuple):
    """What another pack's attention function did when it was tried."""

    right: bool
    reaches_router: bool


def _calls(device: torch.device, has_bfloat16: bool) -> Iterator[Call]:
    """Yields calls that a raw SageAttention rejects or gets wrong.

    Patches often call it only for half precision, on the GPU and above some length.
    """
    tokens = 2048 if device.type == "cuda" else 16
    yield random_call(Shape("", 1, 1, 1, 8, 8, 8, "float32", "key_padding"), "cpu")
    for dtype in ("float16", "bfloat16") if has_bfloat16 else ("float16",):
        yield random_call(Shape("", 1, 1, 1, tokens, tokens, 512, dtype), device)
        yield random_call(Shape("", 1, 1, 1, tokens, tokens, 64, dtype, "causal_additive"), device)


def _try_out(hook: Hook, attend: Callable[..., Tensor]) -> Behaviour:
    router, gpu = hook.router, hook.router.hardware.main_device()
    device = main_torch_device() if gpu.is_nvidia else torch.device("cpu")

    def run(call: Call) -> Tensor:
        inputs = call.with_copied_inputs().qkv
        out = nested(NESTED, unrouted, attend, *inputs, attn_mask=call.mask.tensor)
        return out.reshape(call.q.shape)

    router.invalidate()  # so that a call that reaches the hook leaves a plan
    plans: dict[Any, Any] = router.plans
    calls = _calls(device, not gpu.is_nvidia or gpu.arch >= 80)
    with router.host.unrecorded():
        right = not any(verify(run, call).fault(TOLERANCE) for call in calls)
    return Behaviour(right, any(key.caller.kind == hook.kind for key in list(plans)))


def judge(
    hook: Hook,
    found: Any,
    name: str,
    attend: Callable[..., Tensor] | None = None,
    known: Behaviour | None = None,
) -> Behaviour:
    """Tries a replacement and reports it. The hook takes its place back from a wrong one.

    `attend` calls it with SDPA's arguments, where it takes others.
    """
    pack, behaviour = culprit(found, name), known or _try_out(hook, attend or found)
    if behaviour.right:
        summary = say("hook.wrapped", pack=pack, hook=hook.name)
        if behaviour.reaches_router:
            summary = say("hook.wrapped_harmlessly", pack=pack, hook=hook.name)
        finding = Finding("hook-wrapped", "info", summary, subject=(hook.name, pack))
    else:
        hook.router.host.has_displaced_a_patch = True
        finding = Finding.of(
            "hook.taken_back", "info", "hook-taken-back", hook.name, pack, pack=pack, hook=hook.name
        )
    hook.router.findings.note(finding)
    return behaviour
