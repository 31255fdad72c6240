"""Builds a routed replacement for one of ComfyUI's attention functions, with its whole contract."""

from __future__ import annotations

import functools
import sys
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...kernels.call import Call
from ...messages.message import say
from ..calls.caller import COMFYUI, Caller, Function, Kind, Limit
from ..calls.choice import OVERRIDDEN
from ..guards.outcomes import Passthrough
from ..patches import other_packs
from ..patches.patch import Hook, namespaces, rebind
from ..routing import compiled
from . import overrides
from .overrides import (
    HOST_RUNS,
    PREFERENCE,
    HostAttention,
    as_sdpa,
    heads_merged,
    hosts_result,
    kitchens_result,
    on_call,
    override_in,
    preference_in,
)

# The router's own keywords, which carry through wrap_attn what only its outside knows.
HANDED_BACK, PREFERS = "attention_router_handed_back", "attention_router_prefers"
INSIDE_WRAPPER = "_inside_attn_wrapper"
# Any other keyword may change the result, so the host's function runs a call that has one.
UNDERSTOOD = frozenset(
    (
        *("scale", "enable_gqa", "low_precision_attention", "transformer_options", "num_heads"),
        *(INSIDE_WRAPPER, PREFERENCE),
    )
)


def _are_understood(kwargs: dict[str, Any]) -> bool:
    for keyword in kwargs:  # torch 2.4 cannot trace a set's own methods
        if keyword not in UNDERSTOOD:
            return False
    return True


def from_graphs(
    module: Any, default: HostAttention, limit: Limit, call: Call, which: str
) -> Passthrough:
    """Runs a compiled call on ComfyUI's own function, once its first three arguments are bound."""
    options: dict[str, Any] = {"enable_gqa": call.gqa} if call.gqa else {}
    if call.scale is not None:
        options["scale"] = call.scale
    if limit == "upcast":
        options["attn_precision"] = torch.float32
    elif limit == "keyword":
        options["low_precision_attention"] = False
    function = module.attention_comfy_kitchen_int8 if which == "model" else default
    return Passthrough(on_call(function, options, call))


def routed(
    module: Any, host_function: HostAttention, hook: Hook, kind: Kind, fallback: Function
) -> HostAttention:
    """Returns the replacement for `host_function`, which `fallback` describes."""
    router, precision_for = hook.router, module.get_attn_precision
    container = getattr(module, "AttentionTensorContainer", None)
    kitchen: Any = getattr(module, "attention_comfy_kitchen_int8", None)
    only_hosts = fallback._replace(only_because=say("route.unknown_keyword"))
    is_kitchen = host_function is kitchen
    frees_inputs = fallback.runs != "sdpa" and overrides.may_free_inputs(host_function)

    def caller_of(q: Tensor, attn_precision: Any, keeps_heads: bool, kwargs: Any) -> Caller:
        """Describes the caller, and takes the router's own keywords out of `kwargs`."""
        limit: Limit = "handed back" if kwargs.pop(HANDED_BACK, False) else ""
        if kwargs.get("low_precision_attention") is False:
            limit = "keyword"
        elif precision_for(attn_precision, q.dtype) == torch.float32:
            limit = "upcast"
        preferred = kwargs.pop(PREFERS, "")
        own = Function("preference", preferred, "", "", None, False) if preferred else None
        function = fallback if _are_understood(kwargs) else only_hosts
        return Caller(kind, function, own, limit, not keeps_heads)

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
        caller = caller_of(q, attn_precision, skip_output_reshape, kwargs)
        if not hook.is_routing and not (hook.active if compiling else hook.note_call()):
            return host_function(*args, **kwargs)
        scale, gqa = kwargs.get("scale"), bool(kwargs.get("enable_gqa", False))
        q, k, v, mask = as_sdpa(q, k, v, heads, mask, skip_reshape, gqa)
        kwargs[INSIDE_WRAPPER] = True  # the model's function has had its turn
        if compiling:
            out = None
            if _are_understood(kwargs):
                out = compiled.trace(caller, q, k, v, mask, scale=scale, enable_gqa=gqa)
            if out is None:
                return host_function(*args, **kwargs)
        else:
            own = partial(hosts_result, host_function, args, kwargs)
            if is_held and is_kitchen and caller.fallback is fallback:
                own = partial(kitchens_result, host_function, kwargs, skip_output_reshape)
            out = router.attend(caller, own, q, k, v, mask, 0.0, False, scale, gqa)
            if type(out) is Passthrough:
                if is_held and frees_inputs and not is_kitchen:
                    overrides.note(router, fallback.name, q, k, v)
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
    ) -> tuple[Call, Caller, bool]:
        caller = caller_of(q, attn_precision, skip_output_reshape, kwargs)
        gqa = bool(kwargs.get("enable_gqa"))
        inputs = as_sdpa(q, k, v, heads, mask, skip_reshape, gqa)
        call = Call(*inputs, scale=kwargs.get("scale"), enable_gqa=gqa)
        own = overrides.models_function(module, router.host, kwargs)
        return call, caller._replace(model_function=own), skip_output_reshape

    def attend_with_models_function(args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            inputs: Any = [x if isinstance(x, Tensor) else x.peek() for x in args[:3]]
            call, caller, keeps_heads = read(*inputs, *args[3:], **kwargs)
        except (AttributeError, IndexError, RuntimeError, TypeError):
            return wrapped(*args, **kwargs)  # arguments that only the model's function understands
        overrides.warn_if_sparsity_is_lost(router, module, caller.override, kwargs)

        def own(call: Call, which: str) -> Passthrough:
            if (
                which != "model" or caller.model_function is None
            ):  # the model's function may have emptied the containers
                given = *inputs, *args[3:]
                return hosts_result(host_function, given, {**kwargs, INSIDE_WRAPPER: True})
            label = caller.model_function.name
            if not router.settings.guards:  # nothing will need them, so it may free them early
                inputs.clear()
                call.q = call.k = call.v = torch.empty(0, 0, 0, 0)
            elif type(args[0]) is container:
                if caller.model_function.runs == "kitchen" and caller.fallback is fallback:
                    options = {"scale": call.scale, "enable_gqa": call.gqa}
                    return kitchens_result(kitchen, options, keeps_heads, call)
                if overrides.may_free_inputs(override_in(kwargs) or preference_in(kwargs)):
                    overrides.note(router, label, *inputs)
            return overrides.run_as_asked(label, wrapped, args, kwargs)

        call.own = own
        out = router.run(call, caller)
        del call, inputs[:]
        for holder in args[:3]:
            if type(holder) is container and holder.tensor is not None:
                holder.take()
        if type(out) is Passthrough:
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
                kwargs[PREFERS] = "kitchen"
                del kwargs[PREFERENCE]
            elif router.settings.precision == "exact":
                kwargs[PREFERS] = "sparse" if overrides.prefers_sparse(module, kwargs) else ""
                del kwargs[PREFERENCE]
        return wrapped(*args, **kwargs)

    # Packs reach past wrap_attn through __wrapped__, and read its other attributes.
    functools.update_wrapper(optimized_attention, attend, assigned=())
    vars(optimized_attention).update(vars(wrapped))
    return optimized_attention


NAMES = ("optimized_attention", "optimized_attention_masked")
CHOOSER = "optimized_attention_for_device"


class OptimizedAttention(Hook):
    name = "optimized_attention"
    needs = "comfy.ldm.modules.attention"

    def _is_the_hosts(self, function: Any) -> bool:
        name = getattr(function, "__name__", "")
        return name.startswith("attention") and getattr(self.module, name, None) is function

    def _hosts_default(self) -> Any:
        """By majority, since a pack that loaded earlier may have replaced it in some modules."""
        held = [space.get(name) for space in self._holders() for name in NAMES]
        return Counter(filter(self._is_the_hosts, held)).most_common(1)[0][0]

    def install(self) -> None:
        module: Any = sys.modules[self.needs]
        self.module, self.module_count = module, 0
        self.default = self._hosts_default()
        self.ours = self._routed(self.default)
        runs = HOST_RUNS.get(self.default.__name__, "other")
        self.router.host.attention = runs, partial(from_graphs, module, self.default)
        self.displaced: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}
        self.verdicts: dict[int, tuple[Any, bool]] = {}
        self.chooser, self.our_chooser = getattr(module, CHOOSER), self._routed_chooser(module)
        rebind(CHOOSER, self.chooser, self.our_chooser)
        self.recheck()

    def _routed(self, function: Any, kind: Kind = "diffusion") -> Any:
        runs = HOST_RUNS.get(function.__name__, "other")
        return routed(self.module, function, self, kind, Function("comfy", runs))

    def _routed_chooser(self, module: Any) -> Any:
        original = getattr(module, CHOOSER)
        exact = (module.attention_pytorch, module.attention_basic, module.attention_sub_quad)
        pairs = tuple((function, self._routed(function, "text encoder")) for function in exact)

        def optimized_attention_for_device(*args: Any, **kwargs: Any) -> Any:
            chosen = original(*args, **kwargs)
            for function, stand_in in pairs:
                if chosen is function and self.active:
                    return stand_in
            return chosen

        return optimized_attention_for_device

    def _judge(self, found: Any) -> bool:
        """Whether to take the place back from it."""
        known = None
        if self._is_the_hosts(found):
            known = other_packs.Behaviour("sage" not in found.__name__, False)

        def attend(q: Any, k: Any, v: Any, attn_mask: Any) -> Any:
            return found(q[0], k[0], v[0], 1, mask=attn_mask if attn_mask is None else attn_mask[0])

        return not other_packs.judge(self, found, NAMES[0], attend, known).right

    def _is_ours_to_take(self, found: Any, namespace: dict[str, Any]) -> bool:
        if found is self.default:
            return True
        # A pack's own module may use the name for a function of its own.
        if not callable(found) or not str(namespace.get("__name__")).startswith("comfy."):
            return False
        if id(found) not in self.verdicts:
            self.verdicts[id(found)] = found, self._judge(found)
        return self.verdicts[id(found)][1]

    def _holders(self) -> list[dict[str, Any]]:
        if self.module_count != len(sys.modules):  # going through them all takes milliseconds
            self.module_count = len(sys.modules)
            self.holders = [
                space for space in namespaces() if NAMES[0] in space or NAMES[1] in space
            ]
        return self.holders

    def recheck(self) -> None:
        for namespace in self._holders():
            for name in NAMES:
                found = namespace.get(name, self.ours)
                if found is not self.ours and self._is_ours_to_take(found, namespace):
                    self.displaced[id(namespace), name] = namespace, found
                    namespace[name] = self.ours
        self.detail = say(
            "hook.optimized_attention", function=self.default.__name__, modules=len(self.holders)
        )

    def undo(self) -> None:
        self.router.host.attention = None
        for (_, name), (namespace, found) in self.displaced.items():
            if namespace.get(name) is self.ours:
                namespace[name] = found
        for name in NAMES:  # modules imported since
            rebind(name, self.ours, self.default)
        rebind(CHOOSER, self.our_chooser, self.chooser)


NAME = "scaled_dot_product_attention"
CALLER = Caller("ops", COMFYUI)


def _in_order(
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Any, ...]:
    return attn_mask, dropout_p, is_causal, scale, enable_gqa


class ComfyOps(Hook):
    name = "comfy.ops.scaled_dot_product_attention"
    needs = "comfy.ops"

    def install(self) -> None:
        self.module = sys.modules[self.needs]
        original = self.original = self.displaced = getattr(self.module, NAME)

        def scaled_dot_product_attention(q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                out = compiled.trace(CALLER, q, k, v, *args, **kwargs) if self.active else None
                return original(q, k, v, *args, **kwargs) if out is None else out
            try:
                options = _in_order(*args, **kwargs)
            except TypeError:  # an option that only ComfyUI knows
                options = None
            if options is None or not (self.is_routing or self.note_call()):
                return original(q, k, v, *args, **kwargs)
            own = partial(hosts_result, original, (q, k, v, *args), kwargs)
            out = self.router.attend(CALLER, own, q, k, v, *options)
            return out.value if type(out) is Passthrough else out

        self.ours = self.accepted = scaled_dot_product_attention
        setattr(self.module, NAME, self.ours)

    def recheck(self) -> None:
        found = getattr(self.module, NAME)
        if found is self.accepted or found is self.ours:
            return
        if found is not self.original and other_packs.judge(self, found, NAME).right:
            self.accepted = found
            return
        self.displaced = found
        setattr(self.module, NAME, self.ours)

    def undo(self) -> None:
        rebind(NAME, self.ours, self.displaced)
