"""The hooks on torch's scaled_dot_product_attention, which packs and libraries call."""

from __future__ import annotations

import importlib
import pkgutil
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import SDPBackend
from torch.overrides import handle_torch_function
from torch.overrides import has_torch_function_variadic as _is_intercepted

from ...kernels.backends.sdpa import caller_chose_kernels, natively
from ...kernels.call import Call
from ...kernels.torch_compat import NATIVE, ROUTING, register_script_builtin
from ...messages.message import say
from ..calls.caller import DIRECT, Caller, Function
from ..calls.choice import NESTED_EXACT, WRAPPED, nested
from ..comfy.host import SDPA_PRIORITY, Misfit
from ..guards.outcomes import Passthrough
from ..routing import compiled
from ..system.findings import Finding
from . import other_packs
from .patch import Hook, namespaces

NAME = "scaled_dot_product_attention"


def _keywords(scale: Any, gqa: Any) -> dict[str, Any]:
    """Leaves out the defaults, since older wrappers and torch 2.4 know neither of these."""
    options = {} if scale is None else {"scale": scale}
    if gqa is not False:
        options["enable_gqa"] = gqa
    return options


def _options(mask: Any, dropout_p: Any, is_causal: Any, scale: Any, gqa: Any) -> dict[str, Any]:
    usual = {"attn_mask": mask, "dropout_p": dropout_p, "is_causal": is_causal}
    return {**usual, **_keywords(scale, gqa)}


def tiny_inputs() -> tuple[Tensor, ...]:
    """Returns Q, K, V and a mask to try a hook with. It draws no random numbers."""
    values = torch.arange(192, dtype=torch.float32, device="cpu").square().sin().view(3, 1, 2, 4, 8)
    return *values, values[0, :, :, :, :4] * 4


def compare_with_host(ours: Any, hosts: Any, *args: Any, **kwargs: Any) -> None:
    """Raises unless an uncounted call on the router gives what the host's function does."""
    expected, out = (nested(NESTED_EXACT, each, *args, **kwargs) for each in (hosts, ours))
    is_alike = type(expected) is Tensor and out.shape == expected.shape
    if not (is_alike and out.float().allclose(expected.float(), atol=0.03)):  # autocast may be on
        raise Misfit(say("hook.wrong_result"))


class SdpaProxy:
    """Takes the place of torch's function.

    It is an object, since the original is a builtin and a Python function differs from one: it
    binds as a method, TorchScript compiles it, and tables of handlers would not find it.
    """

    def __init__(self, hook: Hook, caller: Caller, below: Callable[..., Tensor]) -> None:
        """`below` is what was there before: the builtin, or another pack's wrapper of it."""
        self._hook, self._caller, self._below = hook, caller, below
        self._attend, self._own = hook.router.attend, self._on_wrapper
        for name in ("__name__", "__qualname__", "__module__", "__doc__"):
            setattr(self, name, getattr(NATIVE, name))
        # TorchScript then emits the native operator, as it does without the hook.
        register_script_builtin(self, f"aten::{NAME}")
        _NEVER_FREED.append(self)  # that table holds only the id

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *more: Any,
        scale: float | None = None,
        enable_gqa: bool = False,
        **unknown: Any,
    ) -> Any:
        compiling, hook = is_dynamo_compiling(), self._hook
        mask, causal, gqa = attn_mask, is_causal, enable_gqa
        if more or unknown:
            options = {**_keywords(scale, gqa), **unknown}
            out: Any = self._below(query, key, value, mask, dropout_p, causal, *more, **options)
            if not compiling and hook.active:
                hook.note_unreadable_call()
            return out
        is_plain = compiling or not _is_intercepted(query, key, value, mask)
        if is_plain and hook.active and not compiling:
            out = self._attend(
                self._caller, self._own, query, key, value, mask, dropout_p, causal, scale, gqa
            )
            return out.value if type(out) is Passthrough else out
        inputs, options = (query, key, value), _options(mask, dropout_p, causal, scale, gqa)
        if is_plain:
            out = compiled.trace(self._caller, *inputs, **options) if hook.active else None
            return self._below(*inputs, **options) if out is None else out
        # torch's nested tensors know the builtin by identity; others look up the public name.
        if any(getattr(tensor, "is_nested", False) is True for tensor in inputs):
            return natively(*inputs, mask, dropout_p, causal, scale, gqa)
        return handle_torch_function(self, (*inputs, mask), *inputs, **options)

    def _on_wrapper(self, call: Call, _which: str) -> Passthrough:
        options = _options(call.mask.tensor, call.dropout_p, call.mask.causal, call.scale, call.gqa)
        return Passthrough(nested(WRAPPED, self._below, *call.qkv, **options))

    def __eq__(self, other: object) -> bool:
        return other is NATIVE or isinstance(other, SdpaProxy)

    def __hash__(self) -> int:
        return hash(NATIVE)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as torch's function, so that a model loads where the pack is not installed."""
        return pkgutil.resolve_name, (f"torch.nn.functional:{NAME}",)

    def __repr__(self) -> str:
        return f"<{NAME}, routed by Attention Router>"


_NEVER_FREED: list[SdpaProxy] = []


def _imports_of(function: object) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields where modules imported it by name. One that they assigned is kept on purpose."""
    for namespace in namespaces():
        if str(namespace.get("__name__")).partition(".")[0] == "torch":
            continue
        for name in [name for name, value in namespace.copy().items() if value is function]:
            alias = rf"{NAME}\s+as\s+{re.escape(str(name))}\b"
            if name == NAME or other_packs.source_holds(
                str(namespace.get("__file__")), NAME, alias
            ):
                yield namespace, name


class TorchSdpa(Hook):
    """Routes the calls of torch's function, and keeps its place against harmful replacements."""

    name, needs = say("hook.sdpa"), (ROUTING,)

    def install(self) -> None:
        if register_script_builtin is None:
            raise Misfit(say("hook.name_missing", name="torch.jit"))
        self.accepted: Any = None
        self.direct = SdpaProxy(self, DIRECT, NATIVE)
        self.patches.add("", self._give_back_copies)
        for namespace, name in _imports_of(NATIVE):
            self.patches.replace(namespace, name, self.direct)
        self.recheck()

    def try_out(self) -> None:
        compare_with_host(self.direct, NATIVE, *tiny_inputs(), scale=0.5)

    def recheck(self) -> None:
        found = getattr(functional, NAME)
        if found is self.accepted:
            return
        self.accepted, ours = found, self.direct
        if isinstance(found, SdpaProxy) and found._hook is self:
            return
        if found is not NATIVE and not isinstance(found, SdpaProxy):
            behaviour = other_packs.judge(self, found, NAME)
            if behaviour.right and behaviour.reaches_router:
                return
            if behaviour.right:
                wrapper = Function("wrapper", source=other_packs.culprit(found, NAME))
                ours = SdpaProxy(self, Caller(fallback=wrapper), found)
        self.accepted = ours
        self.patches.replace(functional, NAME, ours)

    def _give_back_copies(self) -> None:
        """Undoes what others did: they import our function, and put it back after their own."""
        for namespace, name in _imports_of(self.direct):
            namespace[name] = NATIVE
        if getattr(functional, NAME) is self.direct:
            setattr(functional, NAME, NATIVE)


def _with_our_sdpa(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    current = functional.scaled_dot_product_attention
    return original(*[current if each is NATIVE else each for each in args], **kwargs)


class CausalBias(Hook):
    """Keeps torch's CausalBias working. It knows SDPA by identity, so any replacement breaks it."""

    name, needs = say("hook.causal_bias"), (ROUTING,)

    def install(self) -> None:
        owner = importlib.import_module("torch.nn.attention.bias").CausalBias
        self.patches.wrap(owner, "__torch_function__", _with_our_sdpa)


CUDNN = SDPBackend.CUDNN_ATTENTION


def _priority_list() -> list[Any] | None:
    listed = SDPA_PRIORITY.find()
    is_known = isinstance(listed, list) and all(isinstance(x, SDPBackend) for x in listed)
    return listed if is_known else None


def cudnn_status() -> dict[str, Any]:
    """Returns the flag and ComfyUI's list, for the report."""
    listed = _priority_list()
    return {
        "enabled": torch.backends.cuda.cudnn_sdp_enabled(),
        "priority_list": None if listed is None else [backend.name for backend in listed],
    }


def _turn_on() -> None:
    torch.backends.cuda.enable_cudnn_sdp(True)


def _put_back(listed: list[Any], place: int) -> None:
    if CUDNN not in listed:
        listed.insert(place, CUDNN)


class Cudnn(Hook):
    """Keeps cuDNN out of the automatic choice. ComfyUI's list turns it back on, so both change."""

    name, needs = say("hook.cudnn"), (ROUTING,)
    detail = say("hook.cudnn_off")

    def install(self) -> None:
        host, listed = self.router.host, _priority_list()
        host.had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        if listed is not None:
            host.sdpa_order = tuple(backend.name.split("_")[0].lower() for backend in listed)
        self._turn_off()

    def _turn_off(self) -> bool:
        listed, flags = _priority_list(), torch.backends.cuda
        was_on = flags.cudnn_sdp_enabled() and not caller_chose_kernels()
        if was_on:
            flags.enable_cudnn_sdp(False)
            self.patches.add("torch.backends.cuda.cudnn_sdp_enabled", _turn_on)
        if listed is None or CUDNN not in listed:
            return was_on
        self.patches.add(str(SDPA_PRIORITY), partial(_put_back, listed, listed.index(CUDNN)))
        listed[:] = [backend for backend in listed if backend != CUDNN]
        return True

    def recheck(self) -> None:
        if self._turn_off():
            self.router.findings.note(Finding.of("hook.cudnn_back_on", "info", "cudnn-re-enabled"))
