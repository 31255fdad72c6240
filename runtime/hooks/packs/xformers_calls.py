"""xformers runs a pack's call itself, unless it has failed its self-test or raises."""

from __future__ import annotations

import sys
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ....kernels.call import Call
from ....kernels.segments import as_one_item
from ....kernels.unrouted import UNROUTED, unrouted
from ...calls.caller import Caller, Function
from ...calls.choice import CHOSEN, NESTED_EXACT, nested
from ...calls.describe import varlen_call
from ...guards.outcomes import Passthrough
from ...routing import compiled
from . import broken
from .unseen import UnseenFunction

FUNCTIONS = ("memory_efficient_attention", "memory_efficient_attention_forward")
CALLER = Caller(fallback=Function("watched", "xformers", "xformers", has_substitute=True))
EXACT = Caller(limit="xformers", any_layout=True)
IS_CAUSAL_BY_CLASS = {"BlockDiagonalMask": False, "BlockDiagonalCausalMask": True}


def _heads_first(tensor: Tensor) -> Tensor:
    """From (batch, tokens, head_dim), with heads before the last axis, and groups before those."""
    return (tensor[:, :, None] if tensor.ndim == 3 else tensor.flatten(2, -2)).transpose(1, 2)


class XformersFunction(UnseenFunction):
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
        broken.refuse_if_fatal(self._failure(args), "xformers", "xformers")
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
