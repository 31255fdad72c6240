"""The opaque operators that a call becomes under torch.compile. They route it as the graph runs."""

from __future__ import annotations

from ast import literal_eval
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...kernels.call import Call
from ...kernels.layout import Layout, empty_laid_out, laid_out
from ...kernels.signature import Device
from ...kernels.stock import LAYOUTS
from ..calls.inputs import varlen_call
from ..calls.origin import VARLEN, Origin
from ..guards.outcomes import Verbatim
from .policy.stock import torch_kernel_for
from .router import Router

_SCHEMA = (
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale, bool gqa, int origin)"
    " -> Tensor"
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


def as_number(origin: Origin) -> int:
    """An operator takes no objects."""
    return (
        (1 if origin.hosted else 0)
        + (2 if origin.host_exact else 0)
        + (4 if origin.text_encoder else 0)
        + (8 if origin.any_layout else 0)
        + (16 if origin.model_exact else 0)
        + (32 if origin.host_runs == "xformers" else 0)
        + (64 if origin.model_runs == "kitchen" else 0)
        + (128 if origin.is_handed_back else 0)
        + (256 if origin.model_exact == "upcast" else 0)
        + (512 if origin.model_runs == "sparse" else 0)
    )


@cache
def _from_number(number: int) -> Origin:
    return Origin(
        hosted=bool(number & 1),
        host_exact=bool(number & 2),
        text_encoder=bool(number & 4),
        any_layout=bool(number & 8),
        model_exact="compiled" if number & 16 else "",
        host_runs="xformers" if number & 32 else "sdpa",
        has_preference=bool(number & (64 | 512)),
        model_runs="kitchen" if number & 64 else "sparse" if number & 512 else "other",
        is_handed_back=bool(number & 128),
        routed_only=True,
    )


def _unpack(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Call, Origin, Layout]:
    """The graph is compiled for one layout, whichever backend runs later."""
    mask, causal, scale, gqa, number = rest
    call = Call(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=gqa)
    origin, device = _from_number(number), device_of(q.device)
    if not device.is_nvidia and origin.hosted and not origin.host_exact and _router.host.attention:
        runs, attend = _router.host.attention
        exact = "upcast" if number & 256 else origin.model_exact
        origin = origin.but(routed_only=False, host_runs=runs, model_exact=exact)
        call.own = lambda call, by_model: attend(call, origin, by_model)
    if origin.any_layout:
        return call, origin, "tokens first"
    if device.kind not in ("nvidia", "rocm"):
        return call, origin, "like the query"
    signature = _router.hardware.signature_of(call)
    return call, origin, LAYOUTS[torch_kernel_for(signature, origin, _router.host)]


def _run(*arguments: Any) -> Tensor:
    call, origin, layout = _unpack(*arguments)
    out: Any = _router.run(call, origin)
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
