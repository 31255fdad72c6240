"""Under torch.compile a call becomes one opaque operator, which routes it when the graph runs."""

from __future__ import annotations

from ast import literal_eval
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...kernels.backends.sdpa import HAS_GQA, NATIVE
from ...kernels.call import Call
from ...kernels.layout import Layout, empty_laid_out, expand_kv, laid_out
from ...kernels.stock import LAYOUTS
from ..calls.circumstances import is_transformed
from ..calls.describe import autocast
from ..calls.inputs import varlen_call
from ..calls.scope import VARLEN, Origin
from .router import Router
from .stock import torch_kernel_for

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


def serve_library(name: str, attend: Callable[..., Tensor]) -> None:
    """`attend` takes trace_library's arguments, without the name."""
    _library_functions[name] = attend


def _as_number(origin: Origin) -> int:
    """An operator takes no objects."""
    return (
        (1 if origin.hosted else 0)
        + (2 if origin.host_exact else 0)
        + (4 if origin.text_encoder else 0)
        + (8 if origin.any_layout else 0)
        + (16 if origin.model_exact else 0)
        + (32 if origin.host_runs == "xformers" else 0)
        + (64 if origin.model_runs == "kitchen" else 0)
    )


@cache
def _from_number(number: int) -> Origin:
    return Origin(
        hosted=bool(number & 1),
        host_exact=bool(number & 2),
        text_encoder=bool(number & 4),
        any_layout=bool(number & 8),
        model_exact="in a compiled graph" if number & 16 else "",
        host_runs="xformers" if number & 32 else "sdpa",
        has_preference=bool(number & 64),
        model_runs="kitchen" if number & 64 else "other",
        routed_only=True,
    )


def _unpack(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Call, Origin, Layout]:
    """The graph is compiled for one layout, whichever backend runs later."""
    mask, causal, scale, gqa, number = rest
    call = Call(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=gqa)
    origin = _from_number(number)
    if origin.any_layout:
        return call, origin, "tokens first"
    signature = _router.hardware.signature_of(call)
    return call, origin, LAYOUTS[torch_kernel_for(signature, origin, _router.host)]


def _run(*arguments: Any) -> Tensor:
    call, origin, layout = _unpack(*arguments)
    out: Any = _router.run(call, origin)
    out = laid_out(out, call.q, layout)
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


def _is_exporting() -> bool:
    """is_exporting() came in torch 2.7, and up to 2.11 it is true under any compile."""
    with suppress(AttributeError):
        return bool(torch.compiler._is_exporting_flag)
    with suppress(AttributeError):
        return bool(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().export)
    return False


def _may_route_on(device: torch.device) -> bool:
    """The operator has no rule for vmap or for derivatives, and an export must stand alone."""
    return (
        _router.hardware.device(device).is_nvidia and not _is_exporting() and not is_transformed()
    )


# As torch.compiler.assume_constant_result marks it, without a second of importing the compiler.
_may_route_on._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _are_plain(*tensors: Tensor) -> bool:
    for tensor in tensors:
        if type(tensor) is not Tensor or tensor.is_nested:
            return False
        if torch.is_grad_enabled() and tensor.requires_grad:
            return False
    return True


def can_take(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return _are_plain(q, k, v) and _may_route_on(q.device)


def trace_library(
    function: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    lengths: tuple[Any, ...] | None,
    causal: bool,
    scale: float | None,
    tokens_first: bool = True,
    tuning: tuple[Any, ...] = (),
) -> Tensor:
    """A call of Sage, flash-attn or attention_varlen, in its own layout."""
    cu_q, cu_k, max_q, max_k = lengths or (None, None, 0, 0)
    options = "".join([f"({name!r}, {value!r})," for name, value in tuning])
    out: Tensor = torch.ops.attention_router.library(
        function,
        q,
        k,
        v,
        mask,
        cu_q,
        cu_k,
        max_q,
        max_k,
        causal,
        scale,
        tokens_first,
        f"({options})",
    )
    return out


def _suits_operator(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    if mask is not None and not _are_plain(mask):
        return False
    if not can_take(q, k, v) or not q.ndim == k.ndim == v.ndim == 4:
        return False
    return q.shape[0] == k.shape[0] == v.shape[0] and q.shape[1] >= k.shape[1]


def trace(
    origin: Origin,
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
    """Router.run for the compiler, which cannot trace a Call on every supported torch."""
    if origin.model_choice or origin.wrapper:
        return None
    if dropout_p == 0 and _suits_operator(query, key, value, attn_mask):
        q, k, v = autocast(query), autocast(key), autocast(value)
        mask = None if attn_mask is None else autocast(attn_mask)
        operator, number = torch.ops.attention_router.attention, _as_number(origin)
        return operator(q, k, v, mask, is_causal, scale, enable_gqa, number)
    if origin.hosted:
        return None
    if not enable_gqa:
        return NATIVE(query, key, value, attn_mask, dropout_p, is_causal, scale=scale)
    if HAS_GQA:
        return NATIVE(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=True
        )
    key, value = expand_kv(key, value, query.shape[-3])
    return NATIVE(query, key, value, attn_mask, dropout_p, is_causal, scale=scale)
