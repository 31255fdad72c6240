"""flash-attn 2's functions. Each shows all of its parameters, since callers inspect them.

The router's hook takes these over as it does the real ones.
"""

from __future__ import annotations

import inspect
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..segments import Cuts
from . import by_definition

# With return_attn_probs, also the log-sum-exp, and weights that are empty without dropout.
Result = Tensor | tuple[Tensor, Tensor, Tensor]


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"Attention Router's stand-in for flash_attn has no {what}. "
        "Choose this pack's sdpa option, or install flash-attn."
    )


def _options(given: dict[str, Any]) -> by_definition.Options:
    if "window_size" not in given:  # the private functions spell two options differently
        window = given["window_size_left"], given["window_size_right"]
        given = {**given, "window_size": window, "return_attn_probs": given["return_softmax"]}
    if given["return_attn_probs"] and given["dropout_p"]:
        _refuse("return_attn_probs with dropout")
    for name in ("block_table", "leftpad_k", "seqused_k"):
        if given.get(name) is not None:
            _refuse(name)
    names = ("dropout_p", "softmax_scale", "causal", "window_size", "softcap", "alibi_slopes")
    return by_definition.Options(*[given[name] for name in names])


def _cuts(q: Tensor, k: Tensor, *lengths: Any) -> tuple[Cuts, Cuts]:
    cu_q, cu_k, max_q, max_k = lengths
    return Cuts("q", cu_q, len(q), int(max_q)), Cuts("k", cu_k, len(k), int(max_k))


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Attends on (batch, tokens, heads, head_dim)."""
    options = _options(locals())
    out = by_definition.dense(q, k, v, options)
    if not return_attn_probs:
        return out
    return out, by_definition.dense_log_sums(q, k, options), q.new_empty(0)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    """Attends within each segment of (tokens, heads, head_dim)."""
    options = _options(locals())
    cuts = _cuts(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    out = by_definition.varlen(q, k, v, cuts, options)
    if not return_attn_probs:
        return out
    return out, by_definition.varlen_log_sums(q, k, cuts, options), q.new_empty(0)


def _with_options(packed: Any) -> Any:
    """Shows flash_attn_func's options in the signature of a function that hands them on."""
    *own, _, _ = inspect.signature(packed).parameters.values()
    _, _, _, *options = inspect.signature(flash_attn_func).parameters.values()
    packed.__signature__ = inspect.Signature([*own, *options])
    return packed


@_with_options
def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Result:
    """Attends with K and V stacked on axis 2."""
    return flash_attn_func(q, kv[:, :, 0], kv[:, :, 1], *args, **kwargs)


@_with_options
def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Result:
    """Attends with Q, K and V stacked on axis 2."""
    return flash_attn_func(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], *args, **kwargs)


@_with_options
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    **kwargs: Any,
) -> Result:
    """Attends within each segment, with K and V stacked on axis 1."""
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return flash_attn_varlen_func(q, kv[:, 0], kv[:, 1], *lengths, *args, **kwargs)


@_with_options
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Result:
    """Attends within each segment, with Q, K and V stacked on axis 1."""
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(qkv[:, 0], qkv[:, 1], qkv[:, 2], *lengths, *args, **kwargs)


def flash_attn_with_kvcache(*args: Any, **kwargs: Any) -> Tensor:
    """Refuses. transformers imports this name, and calls it only for continuous batching."""
    _refuse("flash_attn_with_kvcache")


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Result, Tensor, Tensor, Tensor]:
    """Packs call it for the log-sum-exp. The last two results serve only dropout's gradients."""
    options = _options(locals())
    out = flash_attn_func(q, k, v, *options)
    sums = by_definition.dense_log_sums(q, k, options)
    return out, sums, q.new_empty(0), q.new_zeros(2, dtype=torch.int64)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Result, Tensor, Tensor, Tensor]:
    options: Any = _options(locals())
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    out = flash_attn_varlen_func(q, k, v, *lengths, *options)
    sums = by_definition.varlen_log_sums(q, k, _cuts(q, k, *lengths), options)
    return out, sums, q.new_empty(0), q.new_zeros(2, dtype=torch.int64)


def _flash_attn_backward(*args: Any, **kwargs: Any) -> Tensor:
    """Ring attention imports it beside the forward pass, and calls it only to train."""
    _refuse("_flash_attn_backward")


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward = _flash_attn_backward
