"""Builds a routed stand-in for one of ComfyUI's attention functions, with its whole contract."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ....kernels.call import Call
from ...calls.scope import CHOSEN, NESTED, Choice, Origin, nested
from ...routing import compiled
from ...routing.ledger import Count
from ..base import Hook

HostAttention = Callable[..., Tensor]
# Any other keyword may change the result, so the host's function runs a call that has one.
UNDERSTOOD = frozenset(
    (
        "scale",
        "enable_gqa",
        "low_precision_attention",
        "transformer_options",
        "_inside_attn_wrapper",
        "num_heads",
    )
)
OVERRIDE, PREFERENCE = "optimized_attention_override", "preferred_attention"


@dataclass
class _Overridden:
    """A call that the model's own function runs. That function may hand it back to us."""

    outer_choice: Choice | None
    handed_back: bool = False


_overridden: ContextVar[_Overridden | None] = ContextVar("attention_router_override", default=None)


def _as_sdpa(
    q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None, skip_reshape: bool, gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    if not skip_reshape:
        batch, width = q.shape[0], q.shape[-1] // heads
        kv_heads = k.shape[-1] // width if gqa else heads
        q = q.reshape(batch, -1, heads, width).transpose(1, 2)
        k = k.reshape(batch, -1, kv_heads, width).transpose(1, 2)
        v = v.reshape(batch, -1, kv_heads, width).transpose(1, 2)
    if mask is not None and mask.ndim in (2, 3):  # ComfyUI's 3-D masks are per batch item
        mask = mask[None, None] if mask.ndim == 2 else mask[:, None]
    return q, k, v, mask


def _heads_merged(out: Tensor) -> Tensor:
    batch, heads, tokens, width = out.shape
    return (out if tokens == 1 else out.transpose(1, 2)).reshape(batch, -1, heads * width)


def _count_as_the_models(
    hook: Hook,
    origin: Origin,
    q: Any,
    k: Any,
    v: Any,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: object = None,
    skip_reshape: bool = False,
    *_: object,
    **kwargs: Any,
) -> Count:
    q, k, v = (x if isinstance(x, Tensor) else x.peek() for x in (q, k, v))
    gqa = bool(kwargs.get("enable_gqa"))
    call = Call(*_as_sdpa(q, k, v, heads, mask, skip_reshape, gqa), enable_gqa=gqa)
    count = hook.router.plan_for(call, origin).count
    count.count += 1
    return count


def _run_overridden(
    hook: Hook, wrapped: HostAttention, origin: Origin, args: Any, kwargs: Any
) -> Tensor:
    try:
        count = _count_as_the_models(hook, origin, *args, **kwargs)
    except (AttributeError, IndexError, RuntimeError, TypeError):
        return wrapped(*args, **kwargs)  # arguments that only the model's own function understands
    call = _Overridden(CHOSEN.get())
    token = _overridden.set(call)
    try:
        return nested(NESTED, wrapped, *args, **kwargs)
    finally:
        _overridden.reset(token)
        count.count -= call.handed_back


def _take_back(call: _Overridden, attend: HostAttention, *args: Any, **kwargs: Any) -> Tensor:
    call.handed_back = True
    tokens = CHOSEN.set(call.outer_choice), _overridden.set(None)
    try:
        return attend(*args, **kwargs)
    finally:
        CHOSEN.reset(tokens[0])
        _overridden.reset(tokens[1])


class _Origins:
    """Made once, since the router compares them by identity."""

    def __init__(self, usual: Origin) -> None:
        self.usual = usual
        self.no_low_precision = replace(usual, model_exact="low_precision_attention=False")
        self.upcast = replace(usual, model_exact="attention upcast to float32")
        self.unknown = replace(usual, model_choice="the call has a keyword that only ComfyUI knows")


def routed(module: Any, host_function: HostAttention, hook: Hook, usual: Origin) -> HostAttention:
    router, precision_for = hook.router, module.get_attn_precision
    container = getattr(module, "AttentionTensorContainer", None)
    keeping_heads, merging_heads = _Origins(usual), _Origins(replace(usual, any_layout=True))
    overridden = replace(usual, model_choice=f"the model carries an {OVERRIDE}")
    preferred = replace(usual, model_choice=f"the model passes {PREFERENCE}")

    def attend(
        q: Any,
        k: Any,
        v: Any,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        """Takes tensors, or containers whose tensors the caller wants freed as soon as can be."""
        rest = (heads, mask, attn_precision, skip_reshape, skip_output_reshape)
        compiling = is_dynamo_compiling()
        if not compiling and (outer := _overridden.get()):
            return _take_back(outer, attend, q, k, v, *rest, **kwargs)
        if not hook.is_routing and not (hook.active if compiling else hook.note_call()):
            return host_function(q, k, v, *rest, **kwargs)
        held = None if isinstance(q, Tensor) or type(q) is not container else (q, k, v)
        if held:
            q, k, v = q.peek(), k.peek(), v.peek()
        origins = keeping_heads if skip_output_reshape else merging_heads
        origin = origins.usual
        if kwargs.get("low_precision_attention") is False:
            origin = origins.no_low_precision
        elif precision_for(attn_precision, q.dtype) == torch.float32:
            origin = origins.upcast
        for keyword in kwargs:
            if keyword not in UNDERSTOOD:
                origin = origins.unknown
        scale, gqa = kwargs.get("scale"), bool(kwargs.get("enable_gqa", False))
        inputs = _as_sdpa(q, k, v, heads, mask, skip_reshape, gqa)
        if compiling:
            out = compiled.trace(origin, *inputs, scale=scale, enable_gqa=gqa)
        else:
            out = router.run(Call(*inputs, scale=scale, enable_gqa=gqa), origin)
        del inputs
        if held:
            q, k, v = held
        if out is None:
            kwargs["_inside_attn_wrapper"] = True  # the model's override has had its turn
            if compiling:
                return host_function(q, k, v, *rest, **kwargs)
            return nested(NESTED, host_function, q, k, v, *rest, **kwargs)
        for holder in held or ():
            holder.take()  # before the reshape, which may copy the result
        return out if skip_output_reshape else _heads_merged(out)

    wrapped: Any = module.wrap_attn(attend)
    if container is not None:
        wrapped.container_function = attend

    def optimized_attention(*args: Any, **kwargs: Any) -> Tensor:
        options, origin = kwargs.get("transformer_options"), None
        if options is not None and OVERRIDE in options:
            origin = overridden
        # Newer ComfyUI passes a preference with every call, and most name no function.
        elif PREFERENCE in kwargs and getattr(kwargs[PREFERENCE], "function", None) is not None:
            origin = preferred
        if origin and not is_dynamo_compiling() and hook.active:
            if "_inside_attn_wrapper" not in kwargs:
                return _run_overridden(hook, wrapped, origin, args, kwargs)
        return wrapped(*args, **kwargs)

    # Packs reach past wrap_attn through __wrapped__, and read its other attributes.
    functools.update_wrapper(optimized_attention, attend, assigned=())
    vars(optimized_attention).update(vars(wrapped))
    return optimized_attention
