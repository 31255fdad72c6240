"""torch.nn.functional.scaled_dot_product_attention: SeedVR2, transformers, diffusers."""

from __future__ import annotations

import importlib
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function
from torch.overrides import has_torch_function_variadic as _is_intercepted

from ...kernels.backends.sdpa import NATIVE, natively
from ...kernels.call import Call
from ...messages.message import say
from ..calls.caller import DIRECT, Caller, Function
from ..calls.choice import WRAPPED, nested
from ..guards.outcomes import Passthrough
from ..routing import compiled
from . import other_packs
from .patch import Hook, namespaces, restore

NAME = "scaled_dot_product_attention"


def _keywords(mask: Any, dropout_p: Any, is_causal: Any, scale: Any, gqa: Any) -> dict[str, Any]:
    options = {"attn_mask": mask, "dropout_p": dropout_p, "is_causal": is_causal}
    # Older wrappers and torch 2.4 know neither of these.
    if scale is not None:
        options["scale"] = scale
    if gqa is not False:
        options["enable_gqa"] = gqa
    return options


class SdpaProxy:
    """An object, since the original is a builtin and a Python function differs from one: it binds
    as a method, TorchScript compiles it, and tables of handlers would not find it."""

    def __init__(self, hook: Hook, caller: Caller, below: Callable[..., Tensor]) -> None:
        """`below` is what was there before: the builtin, or another pack's wrapper of it."""
        self._hook, self._caller, self._below = hook, caller, below
        self._attend, self._own = hook.router.attend, self._on_wrapper
        for name in ("__name__", "__qualname__", "__module__", "__doc__"):
            setattr(self, name, getattr(NATIVE, name))
        # TorchScript then emits the native operator, as it does without the hook.
        torch.jit._builtins._register_builtin(self, f"aten::{NAME}")
        _NEVER_FREED.append(self)  # that table holds only the id

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        compiling, hook = is_dynamo_compiling(), self._hook
        mask, causal, gqa = attn_mask, is_causal, enable_gqa
        if not compiling and not _is_intercepted(query, key, value, mask):
            if not hook.is_routing and not hook.note_call():
                options = _keywords(mask, dropout_p, causal, scale, gqa)
                return self._below(query, key, value, **options)
            out = self._attend(
                self._caller, self._own, query, key, value, mask, dropout_p, causal, scale, gqa
            )
            return out.value if type(out) is Passthrough else out
        inputs, options = (query, key, value), _keywords(mask, dropout_p, causal, scale, gqa)
        if compiling:
            if not hook.active:
                return self._below(*inputs, **options)
            out = compiled.trace(self._caller, *inputs, **options)
            return self._below(*inputs, **options) if out is None else out
        # torch's nested tensors know the builtin by identity; others look up the public name.
        if any(getattr(tensor, "is_nested", False) is True for tensor in inputs):
            return natively(*inputs, mask, dropout_p, causal, scale, gqa)
        return handle_torch_function(self, (*inputs, mask), *inputs, **options)

    def _on_wrapper(self, call: Call, _which: str) -> Passthrough:
        options = _keywords(
            call.mask.tensor, call.dropout_p, call.mask.causal, call.scale, call.gqa
        )
        return Passthrough(nested(WRAPPED, self._below, *call.qkv, **options))

    def __eq__(self, other: object) -> bool:
        return other is NATIVE or isinstance(other, SdpaProxy)

    def __hash__(self) -> int:
        return hash(NATIVE)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model then loads where the pack is not installed."""
        return pkgutil.resolve_name, (f"torch.nn.functional:{NAME}",)

    def __repr__(self) -> str:
        return f"<{NAME}, routed by Attention Router>"


_NEVER_FREED: list[SdpaProxy] = []


def _imports_of(function: object) -> Iterator[tuple[dict[str, Any], str]]:
    """Where modules imported it by name. One that they assigned is kept on purpose, and left."""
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
    name = say("hook.sdpa")
    displaced: Any = NATIVE
    accepted: Any = None

    def install(self) -> None:
        self.accepted = None
        self.direct = SdpaProxy(self, DIRECT, NATIVE)
        for namespace, name in _imports_of(NATIVE):
            namespace[name] = self.direct
        self.recheck()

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
        self.displaced, self.accepted = found, ours
        setattr(functional, NAME, ours)

    def undo(self) -> None:
        if isinstance(getattr(functional, NAME), SdpaProxy):
            setattr(functional, NAME, self.displaced)
        for namespace, name in _imports_of(self.direct):
            namespace[name] = NATIVE


MODULE = "torch.nn.attention.bias"


class CausalBias(Hook):
    name = say("hook.causal_bias")

    def install(self) -> None:
        self.owner: Any = (sys.modules.get(MODULE) or importlib.import_module(MODULE)).CausalBias
        self.original = vars(self.owner)["__torch_function__"]
        inner = self.original.__func__

        def torch_function(cls: type, function: Any, *args: Any, **kwargs: Any) -> Any:
            if self.active and function is NATIVE:
                function = functional.scaled_dot_product_attention
            return inner(cls, function, *args, **kwargs)

        self.ours: Any = classmethod(torch_function)
        self.owner.__torch_function__ = self.ours

    def undo(self) -> None:
        restore(self.owner, "__torch_function__", self.ours, self.original)
