"""The opaque operators that a call becomes under torch.compile. They route it as the graph runs."""

from __future__ import annotations

from ast import literal_eval
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...kernels.call import Call
from ...kernels.layout import Layout, empty_laid_out, laid_out
from ...kernels.signature import Device
from ...kernels.stock import LAYOUTS
from ..calls.caller import VARLEN, Caller, Function
from ..calls.inputs import varlen_call
from ..guards.outcomes import Verbatim
from .router import Router
from .stock import torch_kernel_for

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
    global _router
    _router = router


def device_of(device: torch.device) -> Device:
    return _router.hardware.device(device)


def has_failed_self_test(backend: str, device: torch.device) -> bool:
    return _router.failed_self_test(backend, device) is not None


def serve_library(name: str, attend: Callable[..., Tensor]) -> None:
    """`attend` takes compiled.trace_library's arguments, without the name."""
    _library_functions[name] = attend


def _unpack(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Call, Caller, Layout]:
    """Reads the operator's arguments. A graph has one layout, whichever backend runs later."""
    mask, causal, scale, gqa, kind, runs, preferred, limit, any_layout = rest
    call, device = (
        Call(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=gqa),
        device_of(q.device),
    )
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
    out = laid_out(out.value if type(out) is Verbatim else out, call.q, layout)
    return out.clone() if out.data_ptr() % 16 else out.detach()


def _result_like(*arguments: Any) -> Tensor:
    call, _, layout = _unpack(*arguments)
    return empty_laid_out(call.q, call.v.shape[3], layout)


torch.library.custom_op(
    "attention_router::attention", _run, mutates_args=(), schema=_SCHEMA
).register_fake(_result_like)


def _run_library(function: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    """With no function's name, it is attention_varlen."""
    mask, cu_q, cu_k, max_q, max_k, causal, scale, tokens_first, tuning = rest
    lengths: Any = None if cu_q is None else (cu_q, cu_k, max_q, max_k)
    if function:
        options = causal, scale, tokens_first, literal_eval(tuning)
        out: Any = _library_functions[function](q, k, v, mask, lengths, *options)
    else:
        out = _router.run_varlen(varlen_call((q, k, v), lengths, causal, scale), VARLEN)
    return (
        out.clone(memory_format=torch.contiguous_format)
        if out.data_ptr() % 16
        else out.contiguous()
    )


torch.library.custom_op(
    "attention_router::library", _run_library, mutates_args=(), schema=_LIBRARY_SCHEMA
).register_fake(lambda _, q, k, v, *rest: q.new_empty(*q.shape[:-1], v.shape[-1]))
