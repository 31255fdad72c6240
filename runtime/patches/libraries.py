"""The hook on the attention functions that packs call without going through ComfyUI or torch."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...kernels.call import Call
from ...kernels.contract import AsCalled
from ...kernels.segments import Segments, as_one_item
from ...kernels.torch_compat import ROUTING
from ...messages.message import Text, say
from ..calls.caller import VARLEN, Function
from ..calls.choice import NESTED, nested
from ..calls.describe import varlen_call
from ..calls.reference import verify
from ..routing import compiled
from ..system.findings import Finding, brief
from . import watched
from .flash_import import FLASH_SHIM
from .library_calls import LibraryFunction
from .patch import Hook
from .redirect import Handler, HandlerFactory, ImportWatch, redirect

MODULES = (".dit_3b.attention", ".dit_7b.attention")
NAME = "pytorch_varlen_attention"
_NEEDED = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k")
_UNUSED = ("max_seqlen_q", "max_seqlen_k", "deterministic")


def _call_of(q: Tensor, k: Tensor, v: Tensor, *offsets: Tensor) -> Call | None:
    """Makes the loop's call. It reads the offsets from the GPU twice, and the loop three times."""
    queries, keys = (each.tolist() for each in offsets)
    if len(queries) < 2 or (queries[-1], keys[-1]) != (len(q), len(k)):
        return None
    longest = (max(end - start for start, end in pairwise(each)) for each in (queries, keys))
    call = varlen_call((q, k, v), (offsets[0], offsets[1], *longest), False, None)  # type: ignore[arg-type]
    assert type(call.mask) is Segments
    call.mask.known = call.mask.q.checked(queries), call.mask.k.checked(keys)
    return call


class WindowLoop:
    """Runs SeedVR2's loop, which calls SDPA once for each window, as one variable-length call."""

    def __init__(self, hook: Hook, loop: FunctionType) -> None:
        self._router, self._loop = hook.router, loop
        self._names = tuple(inspect.signature(loop).parameters)

    @cached_property
    def _is_plain_attention(self) -> bool:
        """Whether the loop is plain attention: a fork may do something else under its name."""
        values = torch.randn(3, 9, 2, 8, generator=torch.Generator().manual_seed(0), device="cpu")
        offsets = torch.tensor([0, 4, 9], device="cpu")
        call = _call_of(*values, offsets, offsets)
        loop = partial(nested, NESTED, self._loop, *values, offsets, offsets)
        return call is not None and not verify(lambda _: as_one_item(loop()), call).fault(0.01)

    def _as_one_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        given = {**dict(zip(self._names, args, strict=False)), **kwargs}
        needed = [given.pop(name, None) for name in _NEEDED]
        if any(type(each) is not Tensor for each in needed):
            return None
        if any(name not in _UNUSED and value for name, value in given.items()):
            return None
        if not self._router.hardware.device(needed[0].device).is_nvidia:
            return None
        try:
            return _call_of(*needed) if self._is_plain_attention else None
        except ValueError:  # the loop is more lenient, as with dtypes under autocast
            return None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_readable = not is_dynamo_compiling() and self._names[: len(_NEEDED)] == _NEEDED
        call = self._as_one_call(args, kwargs) if is_readable else None
        if call is None:
            return self._loop(*args, **kwargs)
        return self._router.run_varlen(call, VARLEN)


_SAGE = {
    "sageattn": "sage",
    "sageattn_varlen": "sage",
    "sageattn_qk_int8_pv_fp16_cuda": "sage_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton": "sage_fp16_triton",
    "sageattn_qk_int8_pv_fp8_cuda": "sage_fp8",
    "sageattn_qk_int8_pv_fp8_cuda_sm90": "sage_fp8",
}
_FLASH = {
    **{
        f"flash_attn{varlen}{packed}_func": "flash"
        for varlen in ("", "_varlen")
        for packed in ("", "_qkvpacked", "_kvpacked")
    },
    "flash_attn_with_kvcache": "flash",
}
_KITCHEN = {"int8_attention": "kitchen"}
_SHIM = f"{FLASH_SHIM}.flash_attn_interface"
# The backend that each function asks for. A module comes before the package that re-exports it.
BACKENDS = {
    **dict.fromkeys(("sageattention.core", "sageattention"), _SAGE),
    **dict.fromkeys(("sageattn3.api", "sageattn3"), {"sageattn3_blackwell": "sage3"}),  # noqa: RUF024
    **dict.fromkeys(("comfy_kitchen.sage_attention", "comfy_kitchen"), _KITCHEN),
    **dict.fromkeys(("flash_attn.flash_attn_interface", "flash_attn", _SHIM), _FLASH),
    **dict.fromkeys(("flash_attn_3.flash_attn_interface", "flash_attn_interface"), _FLASH),
}
_NAMES = tuple({**BACKENDS, **watched.BY_MODULE})


def _is_wanted(name: str) -> bool:
    return name in _NAMES or name.endswith(MODULES)


class Libraries(Hook):
    """Redirects each library's attention functions as soon as it has loaded."""

    name, needs = say("hook.libraries"), (ROUTING,)

    def install(self) -> None:
        self._redirected: set[FunctionType] = set()
        self._packages: dict[Text, None] = {}
        self._module_count = 0
        self.detail = ""
        self.recheck()
        ImportWatch(_is_wanted, self._take_over, self.patches)

    def _library_function(self, module: str, name: str, original: FunctionType) -> Handler:
        backend = BACKENDS[module][name]
        is_shim, called = module == _SHIM, AsCalled(module, name, False)
        library = Function("shim" if is_shim else "library", backend, called=called)
        function = LibraryFunction(self, library, original)
        compiled.serve_library(function.name, function.attend_compiled)
        self._packages[say("hook.flash_shim") if is_shim else module.split(".")[0]] = None
        self.detail = say("hook.libraries_routing", packages=list(self._packages))
        return function

    def _handlers(self, module: str) -> Iterator[tuple[str, HandlerFactory]]:
        for name in BACKENDS.get(module, ()):
            yield name, partial(self._library_function, module, name)
        if kind := watched.BY_MODULE.get(module):
            for name in kind.functions:
                yield name, partial(self._watcher, kind)
        if module.endswith(MODULES):
            yield NAME, partial(WindowLoop, self)

    def _watcher(self, kind: watched.Unseen, original: FunctionType) -> Handler:
        if original.__name__ in watched.FUNCTIONS:
            return watched.XformersFunction(self, kind, original)
        return watched.UnseenFunction(self, kind, original)

    def _redirect(self, function: FunctionType, handler_for: HandlerFactory) -> None:
        if function not in self._redirected:
            redirect(function, handler_for, self.patches)
            self._redirected.add(function)

    def _take_over(self, module: ModuleType) -> None:
        """Redirects a module's functions, and reports each that it cannot."""
        for name, handler_for in self._handlers(module.__name__):
            function = vars(module).get(name)
            try:
                if type(function) is FunctionType:
                    self._redirect(function, handler_for)
                elif callable(function):
                    raise TypeError(say("hook.not_python", kind=type(function).__name__))
            except Exception as error:
                summary = say("hook.function_unseen", module=module.__name__, function=name)
                finding = Finding("unseen", "info", summary, subject=f"{module.__name__}.{name}")
                self.router.findings.note(replace(finding, detail=brief(error)))

    def recheck(self) -> None:
        """Looks again, since packs also plant modules and replace functions in them."""
        for name in _NAMES:
            if type(module := sys.modules.get(name)) is ModuleType and module.__name__ == name:
                self._take_over(module)
        if "sageattention" in sys.modules and self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)  # going through them all takes milliseconds
            for function in watched.callers_of_sages_extensions():
                self._redirect(function, partial(self._watcher, watched.PRIVATE_SAGE))
