"""Kernels that the router only watches: it says that they ran, and stands in if xformers fails."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...kernels.call import UNROUTED, Call, unrouted
from ...kernels.segments import as_one_item
from ...messages.message import Text, say
from ..calls.caller import Caller, Function
from ..calls.choice import CHOSEN, NESTED_EXACT, OVERRIDDEN, nested
from ..calls.describe import varlen_call
from ..comfy.host import SPLIT_ATTENTION
from ..guards.outcomes import Passthrough
from ..guards.self_test_cache import Verdict
from ..routing import compiled
from ..system.findings import Finding
from . import library_calls, other_packs
from .patch import Hook, namespaces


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
BY_MODULE = {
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
            library_calls.refuse_if_fatal(self._failure(args), self._kind.backend, self._kind.what)
            self._notice(sys._getframe(2))
        return self._original(*args, **kwargs)

    def _failure(self, args: tuple[Any, ...]) -> Verdict | None:
        if not (args and isinstance(args[0], Tensor)):
            return None
        return self._router.failed_self_test(self._kind.backend, args[0].device)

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


FUNCTIONS = ("memory_efficient_attention", "memory_efficient_attention_forward")
CALLER = Caller(fallback=Function("watched", "xformers", "xformers", has_substitute=True))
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
        return self._router.plan_for(call, CALLER).run(call).value

    def _on_own(self, frame: FrameType, args: Any, kwargs: Any, _: Call, which: str) -> Passthrough:
        """Runs the call on xformers, or on exact attention. Only the latter gets a row."""
        if which == "substitute":
            choice = CHOSEN.get()
            exact = NESTED_EXACT if choice and not choice.recorded else choice
            return Passthrough(nested(exact, self._exactly, *args, **kwargs), is_recorded=True)
        library_calls.refuse_if_fatal(self._failure(args), "xformers", "xformers")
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
