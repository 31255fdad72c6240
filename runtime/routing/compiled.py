"""Under torch.compile, a call becomes an opaque operator that routes it as the graph runs."""

from __future__ import annotations

from ast import literal_eval
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...kernels.backends.sdpa import natively
from ...kernels.call import Call
from ...kernels.layout import Layout, empty_laid_out, laid_out
from ...kernels.stock import LAYOUTS
from ...kernels.torch_compat import constant_when_compiled, is_exporting, is_transformed
from ..calls.caller import VARLEN, Caller, Function
from ..calls.describe import autocast, varlen_call
from ..guards.outcomes import Passthrough
from .router import Router
from .stock import torch_kernel_for


@constant_when_compiled
def _may_route_on(device: torch.device) -> bool:
    """Says whether the operator fits. It has no rule for vmap, derivatives or an export."""
    return _router.hardware.device(device).is_gpu and not is_exporting() and not is_transformed()


@constant_when_compiled
def _is_nvidia(device: torch.device) -> bool:
    return _router.hardware.device(device).is_nvidia


@constant_when_compiled
def is_broken(backend: str, device: torch.device) -> bool:
    """Says whether a library failed its self-test, and so must stay out of the graph."""
    return _router.failed_self_test(backend, device) is not None


def can_take(q: Tensor, *others: Tensor | None) -> bool:
    """Says whether an operator can take these inputs."""
    for tensor in (q, *others):
        if tensor is not None and (type(tensor) is not Tensor or tensor.is_nested):
            return False
        if tensor is not None and torch.is_grad_enabled() and tensor.requires_grad:
            return False
    return _may_route_on(q.device)


def trace_library(function: str, asked: tuple[Any, ...]) -> Tensor:
    """Traces a call of Sage, flash-attn or attention_varlen, from the first fields of an Asked."""
    q, k, v, mask, lengths, causal, scale, tokens_first, tuning = asked
    listed = "".join([f"({name!r}, {value!r})," for name, value in tuning])
    options = *(lengths or (None, None, 0, 0)), causal, scale, tokens_first, f"({listed})"
    return torch.ops.attention_router.library(function, q, k, v, mask, *options)


def _suits_operator(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    if not can_take(q, k, v, mask) or not q.ndim == k.ndim == v.ndim == 4:
        return False
    return q.shape[0] == k.shape[0] == v.shape[0] and q.shape[1] >= k.shape[1]


def trace(
    caller: Caller,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Traces a call with SDPA's arguments. It returns None where the caller's function must run."""
    fallback, own = caller.fallback, caller.model_function
    if fallback.owner == "wrapper":
        return None
    if caller.kind == "text encoder" and fallback.runs == "exact" and not _is_nvidia(query.device):
        return None  # plain torch, which ComfyUI prefers there to SDPA
    if dropout_p == 0 and _suits_operator(query, key, value, attn_mask):
        q, k, v = autocast(query), autocast(key), autocast(value)
        mask = None if attn_mask is None else autocast(attn_mask)
        preferred = "" if own is None else own.runs
        fields = caller.kind, fallback.runs, preferred, caller.limit, caller.any_layout
        options = is_causal, scale, enable_gqa
        return torch.ops.attention_router.attention(q, k, v, mask, *options, *fields)
    if caller.kind != "direct":
        return None
    return natively(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


_SCHEMA = (
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale, bool gqa,"
    " str kind, str runs, str preferred, str limit, bool any_layout) -> Tensor"
)
_LIBRARY_SCHEMA = (
    "(str function, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? cu_q, Tensor? cu_k,"
    " SymInt max_q, SymInt max_k, bool causal, float? scale, bool tokens_first, str tuning)"
    " -> Tensor"
)
_library_functions: dict[str, Callable[..., Tensor]] = {}
_router: Router  # torch has one table of operators, so one router at a time serves this one


def serve(router: Router) -> None:
    """Has this router run the operators' calls."""
    global _router
    _router = router


def serve_library(name: str, attend: Callable[..., Tensor]) -> None:
    """Registers a library function's handler, which takes trace_library's other arguments."""
    _library_functions[name] = attend


def _unpack(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Call, Caller, Layout]:
    """Reads the operator's arguments. A graph has one layout, whichever backend runs later."""
    mask, causal, scale, gqa, kind, runs, preferred, limit, any_layout = rest
    call = Call(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=gqa)
    device = _router.hardware.device(q.device)
    # A graph cannot hand us ComfyUI's function, so torch takes its place.
    fallback = Function("torch", runs if runs == "xformers" else "sdpa")
    own = Function("preference", preferred) if preferred else None
    caller = Caller(kind, fallback, own, limit, any_layout)
    if kind == "diffusion" and not device.is_nvidia and _router.host.attention:
        runs, attend = _router.host.attention
        caller, call.own = caller._replace(fallback=Function("comfy", runs)), partial(attend, limit)
    if caller.any_layout:
        return call, caller, "tokens first"
    if device.kind not in ("nvidia", "rocm"):
        return call, caller, "like the query"
    signature = _router.hardware.signature_of(call)
    return call, caller, LAYOUTS[torch_kernel_for(signature, caller, _router.host)]


def _run(*arguments: Any) -> Tensor:
    call, caller, layout = _unpack(*arguments)
    out: Any = _router.run(call, caller)
    out = laid_out(out.value if type(out) is Passthrough else out, call.q, layout)
    return out.clone() if out.data_ptr() % 16 else out.detach()


def _result_like(*arguments: Any) -> Tensor:
    call, _, layout = _unpack(*arguments)
    return empty_laid_out(call.q, call.v.shape[3], layout)


torch.library.custom_op(
    "attention_router::attention", _run, mutates_args=(), schema=_SCHEMA
).register_fake(_result_like)


def _run_library(function: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    """Runs a library's call, or with no function's name, attention_varlen."""
    mask, cu_q, cu_k, max_q, max_k, causal, scale, tokens_first, tuning = rest
    lengths: Any = None if cu_q is None else (cu_q, cu_k, max_q, max_k)
    if function:
        options = causal, scale, tokens_first, literal_eval(tuning)
        out: Any = _library_functions[function](q, k, v, mask, lengths, *options)
    else:
        out = _router.run_varlen(varlen_call((q, k, v), lengths, causal, scale), VARLEN)
    out = out.contiguous()
    return out.clone() if out.data_ptr() % 16 else out


torch.library.custom_op(
    "attention_router::library", _run_library, mutates_args=(), schema=_LIBRARY_SCHEMA
).register_fake(lambda _, q, k, v, *rest: q.new_empty(*q.shape[:-1], v.shape[-1]))
