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

from ...calls.scope import CHOSEN, NESTED, Choice, Origin
from ...routing.router import dispatch, lookup, nested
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


def _count_as_the_models(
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
) -> Any:
    q, k, v = (x if isinstance(x, Tensor) else x.peek() for x in (q, k, v))
    gqa = bool(kwargs.get("enable_gqa"))
    row = lookup(
        *_as_sdpa(q, k, v, heads, mask, skip_reshape, gqa), 0.0, False, None, gqa, origin
    ).row
    row.count += 1
    return row


def _run_overridden(wrapped: HostAttention, origin: Origin, args: Any, kwargs: Any) -> Tensor:
    try:
        row = _count_as_the_models(origin, *args, **kwargs)
    except (AttributeError, IndexError, RuntimeError, TypeError):
        return wrapped(*args, **kwargs)  # arguments that only the model's own function understands
    call = _Overridden(CHOSEN.get())
    token = _overridden.set(call)
    try:
        return nested(NESTED, wrapped, *args, **kwargs)
    finally:
        _overridden.reset(token)
        row.count -= call.handed_back


def _take_back(call: _Overridden, attend: HostAttention, *args: Any, **kwargs: Any) -> Tensor:
    call.handed_back = True
    tokens = CHOSEN.set(call.outer_choice), _overridden.set(None)
    try:
        return attend(*args, **kwargs)
    finally:
        CHOSEN.reset(tokens[0])
        _overridden.reset(tokens[1])


def routed(
    module: Any, host_function: HostAttention, hook: Hook, host_exact: bool
) -> HostAttention:
    usual = Origin(
        hosted=True, host_is_sdpa=host_function is module.attention_pytorch, host_exact=host_exact
    )
    no_low_precision = replace(usual, model_exact="low_precision_attention=False")
    upcast = replace(usual, model_exact="attention upcast to float32")
    unknown_keyword = replace(usual, model_choice="the call has a keyword that only ComfyUI knows")
    overridden = replace(usual, model_choice=f"the model carries an {OVERRIDE}")
    preferred = replace(usual, model_choice=f"the model passes {PREFERENCE}")
    precision_for = module.get_attn_precision

    def attend(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        given = (q, k, v, heads, mask, attn_precision, skip_reshape, skip_output_reshape)
        if not is_dynamo_compiling():
            if hook.on_trial:
                hook.reached = True
            if call := _overridden.get():
                return _take_back(call, attend, *given, **kwargs)
        if not hook.active:
            return host_function(*given, **kwargs)
        origin = usual
        if kwargs.get("low_precision_attention") is False:
            origin = no_low_precision
        elif precision_for(attn_precision, q.dtype) == torch.float32:
            origin = upcast
        for keyword in kwargs:
            if keyword not in UNDERSTOOD:
                origin = unknown_keyword
        gqa = bool(kwargs.get("enable_gqa", False))
        inputs = _as_sdpa(q, k, v, heads, mask, skip_reshape, gqa)
        out = dispatch(*inputs, 0.0, False, kwargs.get("scale"), gqa, origin)
        if out is None:
            kwargs["_inside_attn_wrapper"] = True  # the model's override has had its turn
            return nested(NESTED, host_function, *given, **kwargs)
        if skip_output_reshape:
            return out
        batch, *_, tokens, width = out.shape
        return (out if tokens == 1 else out.transpose(1, 2)).reshape(batch, -1, heads * width)

    wrapped: HostAttention = module.wrap_attn(attend)

    def optimized_attention(*args: Any, **kwargs: Any) -> Tensor:
        options = kwargs.get("transformer_options")
        has_override = options is not None and OVERRIDE in options
        if (has_override or kwargs.get(PREFERENCE) is not None) and not is_dynamo_compiling():
            if hook.active and "_inside_attn_wrapper" not in kwargs:
                return _run_overridden(
                    wrapped, overridden if has_override else preferred, args, kwargs
                )
        return wrapped(*args, **kwargs)

    # Packs reach past wrap_attn through __wrapped__, and read its other attributes.
    functools.update_wrapper(optimized_attention, attend, assigned=())
    vars(optimized_attention).update(vars(wrapped))
    return optimized_attention
