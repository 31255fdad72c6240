"""flash-attn 2's functions. Their parameters are spelt out, since callers inspect them.

The router's hook takes these over as it does the real ones.
"""

from __future__ import annotations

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
    if given["return_attn_probs"] and given["dropout_p"]:
        _refuse("return_attn_probs with dropout")
    for name in ("block_table", "leftpad_k", "seqused_k"):
        if given.get(name) is not None:
            _refuse(name)
    names = ("dropout_p", "softmax_scale", "causal", "window_size", "softcap", "alibi_slopes")
    return by_definition.Options(*[given[name] for name in names])


def _cuts(q: Tensor, k: Tensor, given: dict[str, Any]) -> tuple[Cuts, Cuts]:
    def cuts(side: str, tokens: int) -> Cuts:
        ending = "" if "cu_seqlens" in given else f"_{side}"
        return Cuts(side, given[f"cu_seqlens{ending}"], tokens, int(given[f"max_seqlen{ending}"]))

    return cuts("q", len(q)), cuts("k", len(k))


def _dense(q: Tensor, k: Tensor, v: Tensor, given: dict[str, Any]) -> Result:
    options = _options(given)
    out = by_definition.dense(q, k, v, options)
    if not given["return_attn_probs"]:
        return out
    return out, by_definition.dense_log_sums(q, k, options), q.new_empty(0)


def _varlen(q: Tensor, k: Tensor, v: Tensor, given: dict[str, Any]) -> Result:
    cuts, options = _cuts(q, k, given), _options(given)
    out = by_definition.varlen(q, k, v, cuts, options)
    if not given["return_attn_probs"]:
        return out
    return out, by_definition.varlen_log_sums(q, k, cuts, options), q.new_empty(0)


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
    return _dense(q, k, v, locals())


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Attends with K and V stacked on axis 2."""
    return _dense(q, kv[:, :, 0], kv[:, :, 1], locals())


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Attends with Q, K and V stacked on axis 2."""
    return _dense(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], locals())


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
    return _varlen(q, k, v, locals())


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
) -> Result:
    """Attends within each segment, with K and V stacked on axis 1."""
    return _varlen(q, kv[:, 0], kv[:, 1], locals())


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Attends within each segment, with Q, K and V stacked on axis 1."""
    return _varlen(qkv[:, 0], qkv[:, 1], qkv[:, 2], locals())


def flash_attn_with_kvcache(*args: Any, **kwargs: Any) -> Tensor:
    """Refuses. transformers imports this name, and calls it only for continuous batching."""
    _refuse("flash_attn_with_kvcache")


def _as_public(given: dict[str, Any]) -> dict[str, Any]:
    window = given["window_size_left"], given["window_size_right"]
    return {**given, "window_size": window, "return_attn_probs": given["return_softmax"]}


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
    options = _options(_as_public(locals()))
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
    given = _as_public(locals())
    cuts, options = _cuts(q, k, given), _options(given)
    out = flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options
    )
    sums = by_definition.varlen_log_sums(q, k, cuts, options)
    return out, sums, q.new_empty(0), q.new_zeros(2, dtype=torch.int64)


def _flash_attn_backward(*args: Any, **kwargs: Any) -> Tensor:
    """Ring attention imports it beside the forward pass, and calls it only to train."""
    _refuse("_flash_attn_backward")


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward = _flash_attn_backward
