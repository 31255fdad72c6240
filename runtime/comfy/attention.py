"""The hooks on ComfyUI's attention: optimized_attention, and that of VAEs and text encoders."""

from __future__ import annotations

import functools
import sys
from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...kernels.call import Call
from ...kernels.torch_compat import ROUTING
from ...messages.message import say
from ..calls.caller import COMFYUI, Caller, Function, Kind, Limit
from ..calls.choice import OVERRIDDEN
from ..guards.outcomes import Passthrough
from ..patches import other_packs
from ..patches.patch import Hook, namespaces, note_misfit, parameters_of, rebind
from ..patches.sdpa import compare_with_host, tiny_inputs
from ..routing import compiled
from . import host, overrides
from .host import INSIDE_WRAPPER, MAY_BE_LOSSY, OPTIONS, PREFERENCE, Misfit
from .overrides import (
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
# Any other keyword may change the result, so the host's function runs a call that has one.
UNDERSTOOD = frozenset(
    ("scale", "enable_gqa", "num_heads", MAY_BE_LOSSY, OPTIONS, INSIDE_WRAPPER, PREFERENCE)
)
SDPA_OPTIONS = "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"
_PARAMETERS = host.DEFAULT_ATTENTION.reads.split()[3:]  # those after Q, K and V


def _are_understood(kwargs: dict[str, Any], known: Collection[str]) -> bool:
    for keyword in kwargs:  # torch 2.4 cannot trace a set's own methods
        if keyword not in known:
            return False
    return True


def _from_graphs(default: HostAttention, limit: Limit, call: Call, which: str) -> Passthrough:
    """Runs a compiled call on ComfyUI's own function, once its first three arguments are bound."""
    options: dict[str, Any] = {"enable_gqa": call.gqa} if call.gqa else {}
    if call.scale is not None:
        options["scale"] = call.scale
    if limit == "upcast":
        options["attn_precision"] = torch.float32
    elif limit == "keyword":
        options[MAY_BE_LOSSY] = False
    function = host.ON_KITCHEN.get() if which == "model" else default
    return Passthrough(on_call(function, options, call))


def routed(
    host_function: HostAttention, hook: Hook, kind: Kind, fallback: Function
) -> HostAttention:
    """Returns the replacement for `host_function`, which `fallback` describes."""
    router, precision_for = hook.router, host.PRECISION_FOR.get()
    container = host.CONTAINER.find()
    kitchen: Any = host.ON_KITCHEN.find()
    peek, take = host.PEEK.find(), host.TAKE.find()
    only_hosts = fallback._replace(only_because=say("route.unknown_keyword"))
    is_kitchen = host_function is kitchen
    frees_inputs = fallback.runs != "sdpa" and overrides.may_free_inputs(host_function)

    def caller_of(q: Tensor, attn_precision: Any, keeps_heads: bool, kwargs: Any) -> Caller:
        """Describes the caller, and takes the router's own keywords out of `kwargs`."""
        limit: Limit = "handed back" if kwargs.pop(HANDED_BACK, False) else ""
        preferred = kwargs.pop(PREFERS, "")
        if kwargs.get(MAY_BE_LOSSY) is False:
            limit = "keyword"
        elif precision_for(attn_precision, q.dtype) == torch.float32:
            limit = "upcast"
        own = Function("preference", preferred, "", "", None, False) if preferred else None
        function = fallback if _are_understood(kwargs, UNDERSTOOD) else only_hosts
        return Caller(kind, function, own, limit, not keeps_heads)

    def unread(args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Leaves a call to ComfyUI. If that raises, the call was at fault, and not our reading."""
        kwargs.pop(HANDED_BACK, None)
        out = host_function(*args, **kwargs)
        if hook.active and not is_dynamo_compiling():
            hook.note_unreadable_call()
        return out

    def attend(
        q: Any,
        k: Any,
        v: Any,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        *more: Any,
        **kwargs: Any,
    ) -> Tensor:
        """Takes tensors, or containers whose tensors the caller wants freed as soon as can be."""
        args = (q, k, v, heads, mask, attn_precision, skip_reshape, skip_output_reshape, *more)
        compiling = is_dynamo_compiling()
        if not compiling and (outer := OVERRIDDEN.get()):
            return overrides.take_back(outer, attend, *args, **kwargs, **{HANDED_BACK: True})
        if compiling and override_in(kwargs) is not None:
            kwargs[HANDED_BACK] = True
        is_held = not isinstance(q, Tensor) and type(q) is container
        scale, gqa = kwargs.get("scale"), bool(kwargs.get("enable_gqa", False))
        try:
            if is_held:
                q, k, v = peek(q), peek(k), peek(v)
            caller = caller_of(q, attn_precision, skip_output_reshape, kwargs)
            q, k, v, mask = as_sdpa(q, k, v, heads, mask, skip_reshape, gqa)
        except Exception:
            del q, k, v
            return unread(args, kwargs)
        if more or not hook.active:
            del q, k, v
            return unread(args, kwargs)
        kwargs[INSIDE_WRAPPER] = True  # the model's function has had its turn
        if compiling:
            out = None
            if _are_understood(kwargs, UNDERSTOOD):
                out = compiled.trace(caller, q, k, v, mask, scale=scale, enable_gqa=gqa)
            if out is None:
                return host_function(*args, **kwargs)
        else:
            own = partial(hosts_result, host_function, args, kwargs)
            if is_held and is_kitchen and caller.fallback is fallback:
                own = partial(kitchens_result, host_function, kwargs, skip_output_reshape)
            out = router.attend(caller, own, q, k, v, mask, 0.0, False, scale, gqa)
            if type(out) is Passthrough:
                if caller.fallback is only_hosts:
                    hook.note_unreadable_call()
                if is_held and frees_inputs and not is_kitchen:
                    overrides.note_held_inputs(router, fallback.name, q, k, v)
                return out.value
        if is_held:
            del q, k, v
            for holder in args[:3]:
                take(holder)  # before the reshape, which may copy the result
        return out if skip_output_reshape else heads_merged(out)

    wrapped: Any = host.WRAP_ATTN.get()(attend)
    if container is not None:
        setattr(wrapped, host.CONTAINER_FUNCTION, attend)

    def attend_with_models_function(args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            inputs: Any = [x if isinstance(x, Tensor) else peek(x) for x in args[:3]]
            given = dict(zip(_PARAMETERS[: len(args) - 3], args[3:], strict=True)) | kwargs
            heads, mask, precision, split, keeps_heads = (given.pop(x, None) for x in _PARAMETERS)
            scale, gqa = given.get("scale"), bool(given.get("enable_gqa"))
            call = Call(*as_sdpa(*inputs, heads, mask, split, gqa), scale=scale, enable_gqa=gqa)  # type: ignore[call-arg]
            caller = caller_of(call.q, precision, keeps_heads, given)
            caller = caller._replace(model_function=overrides.models_function(router, given))
        except Exception:  # arguments that only the model's function understands
            return wrapped(*args, **kwargs)
        overrides.warn_if_sparsity_is_lost(router, caller.override, kwargs)

        def own(call: Call, which: str) -> Passthrough:
            if which != "model" or caller.model_function is None:
                whole = *inputs, *args[3:]  # the model's function may have emptied the containers
                return hosts_result(host_function, whole, {**kwargs, INSIDE_WRAPPER: True})
            label = caller.model_function.name
            if not router.settings.guards:  # nothing will need them, so it may free them early
                inputs.clear()
                call.q = call.k = call.v = torch.empty(0, 0, 0, 0)
            elif type(args[0]) is container:
                if caller.model_function.runs == "kitchen" and caller.fallback is fallback:
                    options = {"scale": call.scale, "enable_gqa": call.gqa}
                    return kitchens_result(kitchen, options, keeps_heads, call)
                if overrides.may_free_inputs(override_in(kwargs) or preference_in(kwargs)):
                    overrides.note_held_inputs(router, label, *inputs)
            return overrides.run_as_asked(label, wrapped, args, kwargs)

        call.own = own
        out = router.run(call, caller)
        del call, inputs[:]
        for holder in args[:3]:
            if type(holder) is container and getattr(holder, host.HELD.attribute) is not None:
                take(holder)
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
                kwargs[PREFERS] = "sparse" if overrides.prefers_sparse(kwargs) else ""
                del kwargs[PREFERENCE]
        return wrapped(*args, **kwargs)

    # Packs reach past wrap_attn through __wrapped__, and read its other attributes.
    functools.update_wrapper(optimized_attention, attend, assigned=())
    vars(optimized_attention).update(vars(wrapped))
    return optimized_attention


_HELD_AS = host.DEFAULT_ATTENTION.path, host.MASKED_ATTENTION.path
_OPS = Caller("ops", COMFYUI)


def _is_the_hosts(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return name.startswith("attention") and getattr(host.WRAP_ATTN.owner(), name, 0) is function


class OptimizedAttention(Hook):
    """Routes the attention of ComfyUI's models, in every module that imported it by name."""

    name, needs, is_comfyuis = host.ATTENTION, (host.ATTENTION, ROUTING), True
    kind = "diffusion"

    def _hosts_default(self) -> Any:
        """Finds it by majority, since an earlier pack may have replaced it in some modules."""
        held = [space.get(name) for space in self._holders() for name in _HELD_AS]
        return Counter(filter(_is_the_hosts, held)).most_common(1)[0][0]

    def install(self) -> None:
        self._module_count = 0
        self._verdicts: dict[int, tuple[Any, bool]] = {}
        self.default = self._hosts_default()
        self.ours = self._routed(self.default)
        runs = host.RUNS.get(self.default.__name__, "other")
        from_graphs = partial(_from_graphs, self.default)
        self.patches.replace(self.router.host, "attention", (runs, from_graphs))
        for name in _HELD_AS:  # in modules that are imported from now on
            self.patches.add("", partial(rebind, name, self.ours, self.default))
        if (chooser := host.CHOOSER).find():
            self.patches.replace_everywhere(chooser.owner(), chooser.path, self._chooser())
        self.recheck()

    def _routed(self, function: Any, kind: Kind = "diffusion") -> Any:
        # Q, K and V go by several names, and another pack's bare wrapper shows none.
        if (found := parameters_of(function)[3:]) and found[: len(_PARAMETERS)] != _PARAMETERS:
            raise Misfit(say("hook.name_changed", name=function.__name__))
        runs = host.RUNS.get(function.__name__, "other")
        return routed(function, self, kind, Function("comfy", runs))

    def _chooser(self) -> Any:
        """Returns the replacement for the function that gives text encoders their attention."""
        original = host.CHOOSER.get()
        exact = filter(None, (each.find() for each in (host.ON_TORCH, host.BASIC, host.SUB_QUAD)))
        pairs = tuple((function, self._routed(function, "text encoder")) for function in exact)

        def optimized_attention_for_device(*args: Any, **kwargs: Any) -> Any:
            chosen = original(*args, **kwargs)
            for function, stand_in in pairs:
                if chosen is function and self.active:
                    return stand_in
            return chosen

        return optimized_attention_for_device

    def try_out(self) -> None:
        """Tries ComfyUI's function for torch, since the default may need a GPU."""
        hosts, wrap, container = host.ON_TORCH.get(), host.WRAP_ATTN.get(), host.CONTAINER.find()
        ours, (*inputs, mask) = self._routed(hosts), tiny_inputs()
        compare_with_host(ours, hosts, *map(heads_merged, inputs), 2, mask)
        if container:
            if not hasattr(hosts, host.CONTAINER_FUNCTION):
                raise Misfit(say("hook.name_missing", name=host.CONTAINER_FUNCTION))
            in_containers = lambda *args, **more: ours(*map(container, args), 2, **more)  # noqa: E731
            options = {"skip_reshape": True, "skip_output_reshape": True}
            compare_with_host(in_containers, partial(hosts, heads=2), *inputs, **options)
        if not _are_understood(wrap(lambda *_, **kwargs: kwargs)(*inputs, 2), UNDERSTOOD):
            raise Misfit(say("hook.name_changed", name=str(host.WRAP_ATTN)))
        overridden: dict[str, Any] = {OPTIONS: {host.OVERRIDE: lambda *_, **__: True}}
        if wrap(lambda *_, **__: False)(*inputs, 2, **overridden) is not True:
            error = Misfit(say("hook.name_missing", name=host.OVERRIDE))
            note_misfit(self.router.findings, host.OVERRIDES, error)

    def _is_harmful(self, found: Any) -> bool:
        """Says whether to take the place back from another pack's function."""
        known = None
        if _is_the_hosts(found):
            known = other_packs.Behaviour("sage" not in found.__name__, False)

        def attend(q: Any, k: Any, v: Any, attn_mask: Any) -> Any:
            return found(q[0], k[0], v[0], 1, mask=attn_mask if attn_mask is None else attn_mask[0])

        return not other_packs.judge(self, found, _HELD_AS[0], attend, known).right

    def _is_ours_to_take(self, found: Any, namespace: dict[str, Any]) -> bool:
        if found is self.default:
            return True
        # A pack's own module may use the name for a function of its own.
        if not callable(found) or not str(namespace.get("__name__")).startswith(host.CORE):
            return False
        if id(found) not in self._verdicts:
            self._verdicts[id(found)] = found, self._is_harmful(found)
        return self._verdicts[id(found)][1]

    def _holders(self) -> list[dict[str, Any]]:
        if self._module_count != len(sys.modules):  # going through them all takes milliseconds
            self._module_count = len(sys.modules)
            self._known = [x for x in namespaces() if _HELD_AS[0] in x or _HELD_AS[1] in x]
        return self._known

    def recheck(self) -> None:
        for namespace in self._holders():
            for name in _HELD_AS:
                found = namespace.get(name, self.ours)
                if found is not self.ours and self._is_ours_to_take(found, namespace):
                    self.patches.replace(namespace, name, self.ours)
        self.detail = say(
            "hook.optimized_attention", function=self.default.__name__, modules=len(self._known)
        )


class ComfyOps(Hook):
    """Routes the attention of ComfyUI's VAEs and text encoders."""

    name, needs, is_comfyuis = host.OPS, (host.OPS, ROUTING), True
    kind = "ops"

    def install(self) -> None:
        self._module, original = host.OPS_SDPA.owner(), host.OPS_SDPA.get()

        def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Any:
            is_known = 3 <= len(args) <= 6 and _are_understood(kwargs, SDPA_OPTIONS)
            if not (self.active and is_known):
                out = original(*args, **kwargs)
                if self.active and not is_dynamo_compiling():
                    self.note_unreadable_call()
                return out
            if is_dynamo_compiling():
                out = compiled.trace(_OPS, *args, **kwargs)
                return original(*args, **kwargs) if out is None else out
            own = partial(hosts_result, original, args, kwargs)
            out = self.router.attend(_OPS, own, *args, **kwargs)
            return out.value if type(out) is Passthrough else out

        self._original = original
        self.ours = self._accepted = scaled_dot_product_attention
        self.patches.add("", partial(rebind, host.OPS_SDPA.path, self.ours, original))
        self.patches.replace(self._module, host.OPS_SDPA.path, self.ours)

    def try_out(self) -> None:
        # Another pack's function, from before we loaded, may need a GPU.
        if str(getattr(self._original, "__module__", "")).startswith(host.CORE):
            compare_with_host(self.ours, self._original, *tiny_inputs(), scale=0.5)

    def recheck(self) -> None:
        name = host.OPS_SDPA.path
        found = getattr(self._module, name)
        if found is self._accepted or found is self.ours:
            return
        if found is not self._original and other_packs.judge(self, found, name).right:
            self._accepted = found
        else:
            self.patches.replace(self._module, name, self.ours)
