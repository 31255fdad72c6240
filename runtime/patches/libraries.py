"""The hook on the attention functions that packs call without going through ComfyUI or torch."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...kernels.call import UNROUTED, Call, unrouted
from ...kernels.contract import AsCalled
from ...kernels.segments import Segments, as_one_item
from ...kernels.torch_compat import ROUTING
from ...messages.message import Text, say
from ..calls.caller import VARLEN, Caller, Function
from ..calls.choice import CHOSEN, NESTED, NESTED_EXACT, OVERRIDDEN, nested
from ..calls.describe import varlen_call
from ..calls.reference import verify
from ..comfy.host import SPLIT_ATTENTION
from ..guards.outcomes import Passthrough
from ..routing import compiled
from ..system.findings import Finding, brief
from . import other_packs
from .flash_import import FLASH_SHIM
from .library_calls import LibraryFunction, refuse_if_fatal
from .patch import Handler, HandlerFactory, Hook, ImportWatch, namespaces, redirect


class Unseen(NamedTuple):
    """Functions of one library whose calls cannot be routed."""

    what: Text
    is_risky: bool  # it is known to give black frames
    functions: tuple[str, ...]
    backend: str = ""  # whose self-test speaks for these too


_QUANTISERS = (
    "per_thread_int8_triton",
    "per_warp_int8_cuda",
    "per_block_int8_triton",
    "per_channel_fp8",
)
_SPARGE = (
    "spas_sage_attn_meansim_cuda",
    "spas_sage2_attn_meansim_cuda",
    "block_sparse_sage2_attn_cuda",
)
# The kernels themselves are compiled code, but few callers quantise without these.
PRIVATE_SAGE = Unseen(say("who.private_sage"), True, _QUANTISERS, "sage")
_XFORMERS_ENDINGS = ("", "_forward", "_forward_requires_grad", "_partial")
XFORMERS = Unseen(
    "xformers",
    False,
    tuple(f"memory_efficient_attention{ending}" for ending in _XFORMERS_ENDINGS),
    "xformers",
)
_SAGE_EXTENSIONS = frozenset(("_qattn_sm80", "_qattn_sm89", "_qattn_sm90"))
KITCHENS_SPARSE = say("who.kitchens_sparse")  # as Model Sparse Attention calls it from a block
WATCHED = {
    "sageattention.core": PRIVATE_SAGE,
    "sageattention": Unseen(say("who.early_sage3"), True, ("sageattn_blackwell",)),
    "sageattn": Unseen(say("who.early_sage3"), True, ("sageattn_blackwell",)),
    "spas_sage_attn.core": Unseen("SpargeAttention", True, _SPARGE),
    "sparse_sageattn.core": Unseen("Sparse SageAttention", True, ("sparse_sageattn",)),
    "comfy_kitchen": Unseen(KITCHENS_SPARSE, False, ("sol_attn_chunked",)),
    "xformers.ops.fmha": XFORMERS,
    SPLIT_ATTENTION.module: Unseen(say("who.split_attention"), False, (SPLIT_ATTENTION.path,)),
}


def callers_of_sages_extensions() -> Iterator[FunctionType]:
    """Yields packs' functions that call Sage's kernels, as KJNodes' memory-efficient ones do."""
    for namespace in namespaces():
        holds_one = any(name in namespace for name in _SAGE_EXTENSIONS)
        if holds_one and other_packs.pack_holding(namespace.get("__file__")):
            for value in list(namespace.values()):
                if type(value) is FunctionType and _SAGE_EXTENSIONS & {*value.__code__.co_names}:
                    yield value


@lru_cache(maxsize=256)
def _name_of(what: Text, pack: str) -> Text:
    return say("who.from_pack", what=what, pack=pack) if pack else what


class UnseenFunction:
    """Notes that a function ran, and runs it."""

    def __init__(self, hook: Hook, kind: Unseen, original: Callable[..., Any]) -> None:
        self._router, self._kind, self._original = hook.router, kind, original

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_dynamo_compiling() and not UNROUTED.get():
            refuse_if_fatal(self._router, self._kind.backend, self._kind.what, args)
            self._notice(sys._getframe(2))
        return self._original(*args, **kwargs)

    def _notice(self, caller: FrameType) -> None:
        choice = CHOSEN.get()
        if OVERRIDDEN.get() or (choice and not choice.recorded):
            return  # an outer call stands for this one
        scope, (what, is_risky, *_) = self._router.scope, self._kind
        pack = other_packs.pack_running(caller)
        if (name := _name_of(what, pack)) in scope.unchecked:
            return
        scope.unchecked[name] = None
        self._router.health.crashes.note("others", name)
        summary = say("hook.unseen", node=scope.label, what=what)
        if pack:
            summary = say("hook.unseen_in_pack", node=scope.label, pack=pack, what=what)
        fix = say("hook.unseen_fix") if is_risky else ""
        severity: Any = "warning" if is_risky else "info"
        finding = Finding("unseen", severity, summary, fix, subject=(scope.node_id, name))
        self._router.ledger.note(finding)


REPLACEABLE = ("memory_efficient_attention", "memory_efficient_attention_forward")
OF_XFORMERS = Caller(fallback=Function("watched", "xformers", "xformers", has_substitute=True))
EXACT = Caller(limit="xformers", any_layout=True)
IS_CAUSAL_BY_CLASS = {"BlockDiagonalMask": False, "BlockDiagonalCausalMask": True}


def _heads_first(tensor: Tensor) -> Tensor:
    """Reshapes xformers' (batch, tokens, [groups, [heads,]] head_dim) as SDPA takes it."""
    return (tensor[:, :, None] if tensor.ndim == 3 else tensor.flatten(2, -2)).transpose(1, 2)


class XformersFunction(UnseenFunction):
    """Lets xformers run a pack's call, unless it has failed its self-test or raises."""

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_dynamo_compiling():
            is_broken = compiled.is_broken("xformers", args[0].device)
            return (self._exactly if is_broken else self._original)(*args, **kwargs)
        if UNROUTED.get():
            return self._original(*args, **kwargs)
        if not all(isinstance(x, Tensor) and x.ndim >= 3 for x in args[:3]) or len(args) < 3:
            return super().__call__(args, kwargs)
        call = Call(_heads_first(args[0]), _heads_first(args[1]), _heads_first(args[2]))
        call.own = partial(self._on_own, sys._getframe(2), args, kwargs)
        return self._router.plan_for(call, OF_XFORMERS).run(call).value

    def _on_own(self, frame: FrameType, args: Any, kwargs: Any, _: Call, which: str) -> Passthrough:
        """Runs the call on xformers, or on exact attention. Only the latter gets a row."""
        if which == "substitute":
            choice = CHOSEN.get()
            exact = NESTED_EXACT if choice and not choice.recorded else choice
            return Passthrough(nested(exact, self._exactly, *args, **kwargs), is_recorded=True)
        refuse_if_fatal(self._router, "xformers", "xformers", args)
        out = unrouted(self._original, *args, **kwargs)
        self._notice(frame)
        return Passthrough(out, is_recorded=True)

    def _exactly(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_bias: Any = None,
        p: float = 0.0,
        scale: float | None = None,
        *,
        op: Any = None,
        output_dtype: Any = None,
    ) -> Tensor:
        q, k, v = _heads_first(query), _heads_first(key), _heads_first(value)
        out = self._attend(q, k, v, attn_bias, p, scale, query.ndim).transpose(1, 2)
        out = out.reshape(*query.shape[:-1], value.shape[-1]).contiguous()
        return out if output_dtype is None else out.to(output_dtype)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Any, p: float, scale: float | None, rank: int
    ) -> Any:
        kind = "" if bias is None else type(bias).__name__
        if kind in IS_CAUSAL_BY_CLASS and not p and not is_dynamo_compiling():
            rows, keys = bias.q_seqinfo, bias.k_seqinfo
            lengths = rows.seqstart, keys.seqstart, rows.max_seqlen, keys.max_seqlen
            inputs: Any = [x[0].transpose(0, 1) for x in (q, k, v)]
            call = varlen_call(inputs, lengths, IS_CAUSAL_BY_CLASS[kind], scale)
            return as_one_item(self._router.run_varlen(call, EXACT))
        is_causal = kind == "LowerTriangularMask"
        if is_causal or bias is None:
            bias = None
        elif hasattr(bias, "materialize"):
            bias = bias.materialize((*q.shape[:3], k.shape[2]), dtype=q.dtype, device=q.device)
        elif rank != 4:
            bias = bias[:, None] if rank == 3 else bias.flatten(1, 2)
        if is_dynamo_compiling():
            return compiled.trace(EXACT, q, k, v, bias, p, is_causal, scale=scale)
        return self._router.run(Call(q, k, v, bias, p, is_causal, scale=scale), EXACT)


LOOP_MODULES = (".dit_3b.attention", ".dit_7b.attention")
LOOP_NAME = "pytorch_varlen_attention"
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
_NAMES = tuple({**BACKENDS, **WATCHED})


def _is_wanted(name: str) -> bool:
    return name in _NAMES or name.endswith(LOOP_MODULES)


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
        if kind := WATCHED.get(module):
            for name in kind.functions:
                yield name, partial(self._watcher, kind)
        if module.endswith(LOOP_MODULES):
            yield LOOP_NAME, partial(WindowLoop, self)

    def _watcher(self, kind: Unseen, original: FunctionType) -> Handler:
        if original.__name__ in REPLACEABLE:
            return XformersFunction(self, kind, original)
        return UnseenFunction(self, kind, original)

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
            for function in callers_of_sages_extensions():
                self._redirect(function, partial(self._watcher, PRIVATE_SAGE))
