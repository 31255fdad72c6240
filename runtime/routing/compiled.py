"""What the compiler traces in place of a call: one of the router's operators, where that can be."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ...kernels.backends.sdpa import HAS_GQA, NATIVE
from ...kernels.layout import expand_kv
from ..calls.caller import Caller
from ..calls.describe import autocast
from ..calls.execution_mode import is_transformed
from .operators import device_of, has_failed_self_test


def _is_exporting() -> bool:
    """is_exporting() came in torch 2.7, and up to 2.11 it is true under any compile."""
    with suppress(AttributeError):
        return bool(torch.compiler._is_exporting_flag)
    with suppress(AttributeError):
        return bool(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().export)
    return False


def _may_route_on(device: torch.device) -> bool:
    """The operator has no rule for vmap or for derivatives, and an export must stand alone."""
    return device_of(device).is_gpu and not _is_exporting() and not is_transformed()


def _is_nvidia(device: torch.device) -> bool:
    return device_of(device).is_nvidia


def is_broken(backend: str, device: torch.device) -> bool:
    """Then the library's own function must stay out of the graph."""
    return has_failed_self_test(backend, device)


# As torch.compiler.assume_constant_result marks it, without a second of importing the compiler.
for _constant in (_may_route_on, _is_nvidia, is_broken):
    vars(_constant)["_dynamo_marked_constant"] = True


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
    """Router.run for the compiler, which cannot trace a Call on every supported torch."""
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
    if not enable_gqa:
        return NATIVE(query, key, value, attn_mask, dropout_p, is_causal, scale=scale)
    if HAS_GQA:
        return NATIVE(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=True
        )
    key, value = expand_kv(key, value, query.shape[-3])
    return NATIVE(query, key, value, attn_mask, dropout_p, is_causal, scale=scale)
