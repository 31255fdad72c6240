"""Runs a model's own call of SageAttention, flash-attn or comfy-kitchen on the router."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...kernels.call import CAUSAL, NO_MASK, UNROUTED, Bias, Call, OwnFunction, unrouted
from ...kernels.contract import AsCalled
from ...kernels.flash_shim import by_definition, flash_attn_interface
from ...kernels.layout import laid_out
from ...kernels.segments import Segments, as_one_item
from ...kernels.torch_compat import is_autocasting, outside_graphs, without_autocast
from ...messages.message import Text, say
from ..calls.caller import Caller, Function
from ..calls.choice import CHOSEN, NESTED, NESTED_EXACT, OVERRIDDEN, nested
from ..calls.describe import NEEDS_GRADIENTS, check_tensors, varlen_call
from ..guards.outcomes import Passthrough
from ..routing import compiled
from ..routing.recovery import normalized_mask
from ..routing.router import Router
from . import other_packs
from .patch import Hook

KV_CACHE, LSE = "a cache of keys", "the log-sum-exp"  # no option can have these names
LENGTHS = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
TUNING = (
    "pv_accum_dtype",
    "qk_quant_gran",
    "quantization_backend",
    "smooth_k",
    "smooth_v",
    "per_block_mean",
)
UNDERSTOOD = (
    *LENGTHS,
    *TUNING,
    *("cu_seqlens", "max_seqlen", "tensor_layout", "attn_mask"),
    *("is_causal", "causal", "sm_scale", "softmax_scale"),
    # These change nothing in the result of a forward pass.
    *("deterministic", "num_splits", "pack_gqa", "sm_margin"),
)


class Asked(NamedTuple):
    """One call of a library, in that library's layout."""

    q: Any
    k: Any
    v: Any
    mask: Any
    lengths: tuple[Any, Any, Any, Any] | None  # as in LENGTHS
    causal: bool
    scale: float | None
    tokens_first: bool
    tuning: tuple[tuple[str, Any], ...]
    passes: str  # what only the library can honour, if anything: an option, KV_CACHE or LSE


def _differs(value: Any, usual: Any) -> bool:
    if isinstance(value, Tensor):
        return True
    given, default = [tuple(each) if isinstance(each, list) else each for each in (value, usual)]
    return bool(given != default)


class Dialect:
    """Reads and writes the arguments of one function of a library, whatever its release.

    torch.compile traces this, so it keeps to plain Python.
    """

    def __init__(self, function: str, signature: inspect.Signature, backend: str) -> None:
        is_flash = backend == "flash"
        self.scale = {"flash": "softmax_scale", "kitchen": "scale"}.get(backend, "sm_scale")
        parameters = signature.parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.names = tuple(p.name for p in named if p.kind is not p.KEYWORD_ONLY) or tuple("qkv")
        self.declared = tuple(p.name for p in named)
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.is_flash, self.is_varlen = is_flash, "varlen" in function
        count = 1 if "qkvpacked" in function else 2 if "kvpacked" in function else 3
        self.inputs = self.names[:count]
        others = [p for p in named if p.name not in (*self.inputs, self.scale, *UNDERSTOOD)]
        self.usual: tuple[tuple[str, Any], ...] = tuple(
            {"return_lse": False, **{p.name: p.default for p in others}}.items()
        )
        self.always_passes = ""
        if "kvcache" in function:
            self.always_passes = KV_CACHE
        elif is_flash and named and not {"dropout_p", "return_attn_probs"} & set(self.declared):
            if "num_splits" in self.declared:
                self.always_passes = LSE

    def given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """Returns the arguments by name, or None where they do not fit the function."""
        if len(args) > len(self.names):
            return None
        given = {self.names[index]: args[index] for index in range(len(args))}
        for name in kwargs:
            if name in given or not (self.takes_any or name in self.declared):
                return None
            given[name] = kwargs[name]
        return given

    def without_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        """Drops the options left at their defaults, which another release may lack."""
        idle = [name for name, usual in self.usual if not _differs(given.get(name, usual), usual)]
        idle += ["num_splits", "pack_gqa", "sm_margin"]
        return {name: value for name, value in given.items() if name not in idle}

    def written(self, asked: Asked) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Undoes `read`, for a call that has been through a compiled graph."""
        apart = len(self.inputs) - 1
        inputs = asked[:3] if apart == 2 else (*asked[:apart], torch.stack(asked[:3][apart:], -3))
        options = {"attn_mask": asked.mask, **dict(asked.tuning)}
        if self.is_flash:
            options |= {"causal": asked.causal, "softmax_scale": asked.scale}
        else:
            options |= {"is_causal": asked.causal, self.scale: asked.scale}
            if "tensor_layout" in self.declared or asked.tokens_first:
                options["tensor_layout"] = "NHD" if asked.tokens_first else "HND"
        for name, value in zip(LENGTHS, asked.lengths or (), strict=False):
            options[name[:-2] if name[:-2] in self.declared else name] = value
        known = (name for name in options if self.takes_any or name in self.declared)
        return tuple(inputs), {name: options[name] for name in known if options[name] is not None}

    def _passes(self, given: dict[str, Any]) -> str:
        for name, usual in self.usual:
            if name in given and _differs(given[name], usual):
                return self.always_passes or name
        return self.always_passes

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Asked | None:
        """Reads a call. It gives None where the arguments do not fit: the library says why."""
        given = self.given(args, kwargs)
        if given is None:
            return None
        inputs = [given.get(name) for name in self.inputs]
        for tensor in inputs:
            if type(tensor) is not Tensor or tensor.ndim < 3:
                return None
        if len(inputs) < 3:
            inputs = inputs[:-1] + list(inputs[-1].unbind(-3))  # type: ignore[union-attr]
        layout = given.get("tensor_layout", "NHD" if self.is_flash else "HND")
        if len(inputs) != 3 or not isinstance(layout, str) or layout not in ("NHD", "HND"):
            return None
        lengths: Any = None
        if self.is_varlen:
            lengths = tuple([given.get(name, given.get(name[:-2])) for name in LENGTHS])
        causal = bool(given.get("causal", given.get("is_causal", False)))
        scale = given.get("softmax_scale", given.get("sm_scale", given.get(self.scale)))
        tuning = tuple([(name, given[name]) for name in TUNING if name in given])
        q, k, v = inputs
        mask, passes = given.get("attn_mask"), self._passes(given)
        return Asked(q, k, v, mask, lengths, causal, scale, layout == "NHD", tuning, passes)


class BrokenLibrary(RuntimeError):
    """Raised in place of a call that would end the process."""


def refuse_if_fatal(router: Router, backend: str, function: Text, args: Sequence[Any]) -> None:
    """Raises for a library that ended its process in the self-test on these arguments' device."""
    has_device = args and isinstance(args[0], Tensor)
    verdict = router.failed_self_test(backend, args[0].device) if has_device else None
    if verdict and verdict.ended_its_process:
        raise BrokenLibrary(say("broken.refused", backend=backend, function=function))


TOKENS_FIRST = ("batch", "tokens", "heads", "head_dim")
HEADS_FIRST = ("batch", "heads", "tokens", "head_dim")


@lru_cache(maxsize=64)
def _why_it_passes(what: str) -> Text:
    if what == KV_CACHE:
        return say("route.library_cache")
    return say("route.library_lse") if what == LSE else say("route.library_option", option=what)


def _with_mask(call: Call, mask: Tensor, causal: bool) -> Call:
    if mask.requires_grad or type(mask) is not Tensor:  # a learnt bias; Sage has no gradients
        mask = mask.detach()
    mask, _ = normalized_mask(mask, call.q)
    q_len, kv_len = call.q.shape[2], call.k.shape[2]
    # One that does not broadcast is left to the library, which is told of causality itself.
    if causal and mask.shape[-2] in (1, q_len) and mask.shape[-1] in (1, kv_len):
        later = torch.ones(q_len, kv_len, dtype=torch.bool, device=mask.device)
        hidden = float("-inf") if mask.is_floating_point() else False
        mask = torch.where(later.triu_(1), hidden, mask)
    return call.replace(mask=Bias(mask))


class LibraryFunction:
    """Takes the calls of one function of a library."""

    def __init__(self, hook: Hook, library: Function, original: Callable[..., Any]) -> None:
        assert library.called is not None
        self._called, self._is_shim = library.called, library.owner == "shim"
        self._hook, self._library, self._original = hook, library, original
        self._dialect = Dialect(library.called.function, inspect.signature(original), library.runs)
        self.name = f"{library.called.module}.{library.called.function}"
        self._tested_as = "" if self._is_shim else library.runs
        self._unguarded = say("who.unguarded_function", function=library.called.function)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_dynamo_compiling():
            return self._trace(args, kwargs)
        # Where comfy-kitchen runs inside a routed call, that call's plan guards and counts it.
        if UNROUTED.get() or (self._library.runs == "kitchen" and CHOSEN.get() is NESTED):
            return self._original(*args, **kwargs)
        return self._eagerly(args, kwargs, other_packs.pack_running(sys._getframe(2)))

    def _eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any], pack: str = "") -> Any:
        if (asked := self._dialect.read(args, kwargs)) is not None:
            return self.attend(asked, pack, partial(self._on_own, asked, args, kwargs))
        refuse_if_fatal(self._hook.router, self._tested_as, self.name, args)
        return unrouted(self._original, *args, **kwargs)

    _outside_the_graph = outside_graphs(_eagerly)

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        asked = self._dialect.read(args, kwargs)
        if asked is None or asked.passes or not compiled.can_take(asked.q, asked.k, asked.v):
            if asked is not None and compiled.is_broken(self._tested_as, asked.q.device):
                return self._outside_the_graph(args, kwargs)
            return self._original(*args, **kwargs)
        return compiled.trace_library(self.name, asked[:-1])

    def _substitute(self, asked: Asked, args: Any, kwargs: Any) -> Any:
        """Computes exact attention with the options that the router's kernels lack, or raises."""
        dialect = self._dialect
        if dialect.is_flash and not dialect.always_passes:
            given = dialect.without_defaults(dialect.given(args, kwargs) or {})
            stand_in = getattr(flash_attn_interface, self._called.function)
            return nested(NESTED, unrouted, stand_in, **given)
        if asked.passes == "return_lse" and asked.mask is None and asked.lengths is None:
            out = nested(NESTED_EXACT, self.attend, asked._replace(passes=""), "", None)
            q, k = (x if asked.tokens_first else x.transpose(1, 2) for x in asked[:2])
            # Sage's causal calls have as many keys as queries.
            options = by_definition.Options(0.0, asked.scale, asked.causal, (-1, -1), 0.0, None)
            return out, by_definition.dense_log_sums(q, k, options)
        if asked.passes:
            raise NotImplementedError(asked.passes)
        # Only its mask was unfit, which the library ignores.
        return nested(NESTED_EXACT, self.attend, asked._replace(mask=None), "", None)

    def _on_own(self, asked: Asked, args: Any, kwargs: Any, _: Call, which: str) -> Passthrough:
        """Runs the call on the library's own function, or on its substitute."""
        if which == "substitute":
            return Passthrough(self._substitute(asked, args, kwargs))
        refuse_if_fatal(self._hook.router, self._tested_as, self.name, asked)
        result = nested(NESTED, unrouted, self._original, *args, **kwargs)
        scope, out = self._hook.router.scope, result[0] if isinstance(result, tuple) else result
        if scope.node_id and isinstance(out, Tensor) and not self._is_shim:
            scope.note_unchecked(self._unguarded, out)
        return Passthrough(result)

    def attend(self, asked: Asked, pack: str, own: OwnFunction | None) -> Any:
        """Routes the call. `own` runs it on the library's own function."""
        passes, overridden = asked.passes and _why_it_passes(asked.passes), OVERRIDDEN.get()
        if self._dialect.is_flash and not passes and torch.is_grad_enabled():
            passes = NEEDS_GRADIENTS if any(x.requires_grad for x in asked[:3]) else ""
        called = AsCalled(*self._called[:2], asked.tokens_first, asked.tuning)
        has_substitute = bool(passes) and not (self._is_shim or self._dialect.always_passes)
        library = Function(*self._library[:2], pack, passes, called, has_substitute)
        override = Function("override", "other", overridden.label) if overridden else None
        caller = Caller("direct", library, override, any_layout=True)
        if overridden:
            overridden.recorded_inside = True
        chosen = overridden.outer_choice if overridden and own else CHOSEN.get()
        # Unlike SDPA, these libraries keep their inputs' dtype under autocast.
        with without_autocast() if is_autocasting() else nullcontext():
            return nested(chosen, self._run, asked, caller, own)

    def _run(self, asked: Asked, caller: Caller, own: OwnFunction | None) -> Any:
        call, router = self._call(asked, caller), self._hook.router
        call.own = own
        out = (router.run_varlen if type(call.mask) is Segments else router.run)(call, caller)
        if type(out) is Passthrough:
            return out.value
        if type(call.mask) is Segments:
            return out if asked.lengths is not None else out.unflatten(0, asked.q.shape[:2])
        if self._dialect.is_flash:
            return laid_out(out, call.q, "like the query").transpose(1, 2)
        return (out.transpose(1, 2) if asked.tokens_first else out).contiguous()

    def _call(self, asked: Asked, caller: Caller) -> Call:
        inputs, is_flash = asked[:3], self._dialect.is_flash
        if caller.fallback.only_because:
            return self._dense(asked)
        if asked.lengths is not None:
            return varlen_call(inputs, asked.lengths, asked.causal, asked.scale, is_flash)
        check_tensors(*inputs, TOKENS_FIRST if asked.tokens_first else HEADS_FIRST)
        if is_flash and asked.causal and 1 < asked.q.shape[1] != asked.k.shape[1]:
            return self._causal_from_end(asked)
        return self._dense(asked)

    def _dense(self, asked: Asked) -> Call:
        q, k, v = asked[:3]
        if asked.lengths is not None:
            q, k, v = map(as_one_item, (q, k, v))
        elif asked.tokens_first:
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        scale = None if asked.scale is None else float(asked.scale)
        call = Call(q, k, v, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
        if isinstance(asked.mask, Tensor):
            return _with_mask(call, asked.mask, asked.causal)
        sees_all = self._dialect.is_flash and q.shape[2] == 1  # as the last of its sequence
        call.mask = CAUSAL if asked.causal and not sees_all else NO_MASK
        return call

    def _causal_from_end(self, asked: Asked) -> Call:
        """Makes each batch item a segment, since only segments can be causal from the end."""
        (batch, q_len), kv_len = asked.q.shape[:2], asked.k.shape[1]
        items = torch.arange(batch + 1, dtype=torch.int32, device=asked.q.device)
        q, k, v = (tensor.flatten(0, 1) for tensor in asked[:3])
        lengths = items * q_len, items * kv_len, q_len, kv_len
        return varlen_call((q, k, v), lengths, True, asked.scale, from_end=True)

    def attend_compiled(self, *arguments: Any) -> Any:
        """Routes a call that comes out of a compiled graph."""
        asked = Asked(*arguments, passes="")  # type: ignore[misc]
        return self.attend(
            asked, "", lambda *rest: self._on_own(asked, *self._dialect.written(asked), *rest)
        )
