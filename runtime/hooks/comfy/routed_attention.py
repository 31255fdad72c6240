"""Builds a routed replacement for one of ComfyUI's attention functions, with its whole contract."""

from __future__ import annotations

import functools
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ....kernels.call import Call
from ...calls.choice import OVERRIDDEN
from ...calls.origin import PREFERRED, Origin
from ...guards.outcomes import Verbatim
from ...routing import compiled
from ..base import Hook
from . import held_inputs, overrides
from .host_call import HostAttention, as_sdpa, heads_merged, hosts_result, kitchens_result, on_call
from .overrides import PREFERENCE, override_in, preference_in

# The router's own keywords, which carry through wrap_attn what only its outside knows.
HANDED_BACK, PREFERS_KITCHEN = "attention_router_handed_back", "attention_router_prefers_kitchen"
PREFERS_SPARSE = "attention_router_prefers_sparse"
INSIDE_WRAPPER = "_inside_attn_wrapper"
# Any other keyword may change the result, so the host's function runs a call that has one.
UNDERSTOOD = frozenset(
    (
        *("scale", "enable_gqa", "low_precision_attention", "transformer_options", "num_heads"),
        *(INSIDE_WRAPPER, PREFERENCE),
    )
)


class _Origins:
    """Made once, since the router compares them by identity, and a compiler cannot make them."""

    def __init__(self, usual: Origin) -> None:
        self.usual = usual
        self.no_low_precision = replace(usual, model_exact="keyword")
        self.upcast = replace(usual, model_exact="upcast")
        self.unknown = replace(usual, has_unknown_keyword=True)
        self.prefers_kitchen = replace(usual, has_preference=True, model_runs="kitchen")
        self.handed_back = replace(usual, is_handed_back=True)


def from_graphs(
    module: Any, default: HostAttention, call: Call, origin: Origin, by_model: bool
) -> Verbatim:
    """With its first two arguments bound, it runs a compiled call on ComfyUI's own function."""
    options: dict[str, Any] = {"enable_gqa": call.gqa} if call.gqa else {}
    if call.scale is not None:
        options["scale"] = call.scale
    if origin.model_exact == "upcast":
        options["attn_precision"] = torch.float32
    elif origin.model_exact:
        options["low_precision_attention"] = False
    function = module.attention_comfy_kitchen_int8 if by_model else default
    return Verbatim(on_call(function, options, call))


def routed(module: Any, host_function: HostAttention, hook: Hook, usual: Origin) -> HostAttention:
    router, precision_for = hook.router, module.get_attn_precision
    container = getattr(module, "AttentionTensorContainer", None)
    kitchen: Any = getattr(module, "attention_comfy_kitchen_int8", None)
    keeping_heads, merging_heads = _Origins(usual), _Origins(replace(usual, any_layout=True))
    sparse = _Origins(replace(usual, has_preference=True, model_runs="sparse"))
    is_kitchen = host_function is kitchen
    frees_inputs = usual.host_runs != "sdpa" and held_inputs.may_free_inputs(host_function)

    def origin_of(q: Tensor, attn_precision: Any, keeps_heads: bool, kwargs: Any) -> Origin:
        """Takes the router's own keywords out of `kwargs`."""
        origins = keeping_heads if keeps_heads else merging_heads
        if kwargs.pop(PREFERS_SPARSE, False):
            origins = sparse
        origin = origins.usual
        if kwargs.pop(HANDED_BACK, False):
            origin = origins.handed_back
        if kwargs.pop(PREFERS_KITCHEN, False):
            origin = origins.prefers_kitchen
        if kwargs.get("low_precision_attention") is False:
            origin = origins.no_low_precision
        elif precision_for(attn_precision, q.dtype) == torch.float32:
            origin = origins.upcast
        for keyword in kwargs:
            if keyword not in UNDERSTOOD:
                origin = origins.unknown
        return origin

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
        args = (q, k, v, heads, mask, attn_precision, skip_reshape, skip_output_reshape)
        compiling = is_dynamo_compiling()
        if not compiling and (outer := OVERRIDDEN.get()):
            return overrides.take_back(outer, attend, *args, **kwargs, **{HANDED_BACK: True})
        if compiling and override_in(kwargs) is not None:
            kwargs[HANDED_BACK] = True
        is_held = not isinstance(q, Tensor) and type(q) is container
        if is_held:
            q, k, v = q.peek(), k.peek(), v.peek()
        origin = origin_of(q, attn_precision, skip_output_reshape, kwargs)
        if not hook.is_routing and not (hook.active if compiling else hook.note_call()):
            return host_function(*args, **kwargs)
        scale, gqa = kwargs.get("scale"), bool(kwargs.get("enable_gqa", False))
        q, k, v, mask = as_sdpa(q, k, v, heads, mask, skip_reshape, gqa)
        kwargs[INSIDE_WRAPPER] = True  # the model's function has had its turn
        if compiling:
            out = compiled.trace(origin, q, k, v, mask, scale=scale, enable_gqa=gqa)
            if out is None:
                return host_function(*args, **kwargs)
        else:
            own = partial(hosts_result, host_function, args, kwargs)
            if is_held and is_kitchen and not origin.has_unknown_keyword:
                own = partial(kitchens_result, host_function, kwargs, skip_output_reshape)
            out = router.attend(origin, own, q, k, v, mask, 0.0, False, scale, gqa)
            if type(out) is Verbatim:
                if is_held and frees_inputs and not is_kitchen:
                    held_inputs.note(router, origin.owner_of_function, q, k, v)
                return out.value
        if is_held:
            del q, k, v
            for holder in args[:3]:
                holder.take()  # before the reshape, which may copy the result
        return out if skip_output_reshape else heads_merged(out)

    wrapped: Any = module.wrap_attn(attend)
    if container is not None:
        wrapped.container_function = attend

    def read(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **kwargs: Any,
    ) -> tuple[Call, Origin, bool]:
        origin = origin_of(q, attn_precision, skip_output_reshape, kwargs)
        gqa = bool(kwargs.get("enable_gqa"))
        inputs = as_sdpa(q, k, v, heads, mask, skip_reshape, gqa)
        call = Call(*inputs, scale=kwargs.get("scale"), enable_gqa=gqa)
        origin = overrides.with_models_function(origin, module, router.host, kwargs)
        return call, origin, skip_output_reshape

    def attend_with_models_function(args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            inputs: Any = [x if isinstance(x, Tensor) else x.peek() for x in args[:3]]
            call, origin, keeps_heads = read(*inputs, *args[3:], **kwargs)
        except (AttributeError, IndexError, RuntimeError, TypeError):
            return wrapped(*args, **kwargs)  # arguments that only the model's function understands
        overrides.warn_if_sparsity_is_lost(router, module, origin.override, kwargs)

        def own(call: Call, by_model: bool) -> Verbatim:
            if not by_model:  # the model's function may have emptied the containers
                given = *inputs, *args[3:]
                return hosts_result(host_function, given, {**kwargs, INSIDE_WRAPPER: True})
            label = origin.override or PREFERRED
            if not router.settings.guards:  # nothing will need them, so it may free them early
                inputs.clear()
                call.q = call.k = call.v = torch.empty(0, 0, 0, 0)
            elif type(args[0]) is container:
                if origin.model_runs == "kitchen" and not origin.has_unknown_keyword:
                    options = {"scale": call.scale, "enable_gqa": call.gqa}
                    return kitchens_result(kitchen, options, keeps_heads, call)
                if held_inputs.may_free_inputs(override_in(kwargs) or preference_in(kwargs)):
                    held_inputs.note(router, label, *inputs)
            return overrides.run_as_asked(label, wrapped, args, kwargs)

        call.own = own
        out = router.run(call, origin)
        del call, inputs[:]
        for holder in args[:3]:
            if type(holder) is container and holder.tensor is not None:
                holder.take()
        if type(out) is Verbatim:
            return out.value
        return out if keeps_heads else heads_merged(out)

    def optimized_attention(*args: Any, **kwargs: Any) -> Any:
        preference = preference_in(kwargs)
        has_override = override_in(kwargs) is not None
        if not (has_override or preference is not None) or INSIDE_WRAPPER in kwargs:
            return wrapped(*args, **kwargs)
        if hook.active and not is_dynamo_compiling():
            return attend_with_models_function(args, kwargs)
        # In a graph, only the router's operator can weigh a preference against a selector.
        if hook.active and not has_override:
            if preference is kitchen:
                kwargs[PREFERS_KITCHEN] = True
                del kwargs[PREFERENCE]
            elif router.settings.precision == "exact":
                kwargs[PREFERS_SPARSE] = overrides.prefers_sparse(module, kwargs)
                del kwargs[PREFERENCE]
        return wrapped(*args, **kwargs)

    # Packs reach past wrap_attn through __wrapped__, and read its other attributes.
    functools.update_wrapper(optimized_attention, attend, assigned=())
    vars(optimized_attention).update(vars(wrapped))
    return optimized_attention
