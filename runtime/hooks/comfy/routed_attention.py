"""Builds a routed stand-in for one of ComfyUI's attention functions, with its whole contract."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ....kernels.call import Call
from ...calls.scope import NESTED, OVERRIDDEN, Origin, nested
from ...routing import compiled
from ..base import Hook
from .decoding import decode
from .host_call import HostAttention, as_sdpa, heads_merged
from .overrides import Overrides, override_in, take_back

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
        if not compiling and (outer := OVERRIDDEN.get()):
            return take_back(outer, attend, q, k, v, *rest, **kwargs)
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
        inputs = as_sdpa(q, k, v, heads, mask, skip_reshape, gqa)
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
        return out if skip_output_reshape else heads_merged(out)

    may_decode = usual.text_encoder and precision_for(None, torch.float16) is None
    overrides = Overrides(router, usual, attend)
    wrapped: Any = module.wrap_attn(attend)
    if container is not None:
        wrapped.container_function = attend

    def optimized_attention(*args: Any, **kwargs: Any) -> Tensor:
        if is_dynamo_compiling():
            return wrapped(*args, **kwargs)
        if may_decode and hook.is_routing:
            if (out := decode(router, merging_heads.usual, args, kwargs)) is not None:
                return out
        override = override_in(kwargs)
        if override is not None and hook.active and "_inside_attn_wrapper" not in kwargs:
            return overrides.run(wrapped, override, args, kwargs)
        return wrapped(*args, **kwargs)

    # Packs reach past wrap_attn through __wrapped__, and read its other attributes.
    functools.update_wrapper(optimized_attention, attend, assigned=())
    vars(optimized_attention).update(vars(wrapped))
    return optimized_attention
