"""flash-attn 2's functions. Their parameters are spelt out, since callers inspect them.

The router's hook takes these over as it does the real ones.
"""

from __future__ import annotations

from typing import Any, NoReturn

from torch import Tensor

from ..segments import Cuts
from . import by_definition


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"Attention Router's stand-in for flash_attn has no {what}. "
        "Choose this pack's sdpa option, or install flash-attn."
    )


def _options(given: dict[str, Any]) -> by_definition.Options:
    if given["return_attn_probs"]:
        _refuse("return_attn_probs")
    if given.get("block_table") is not None:
        _refuse("paged cache (block_table)")
    names = ("dropout_p", "softmax_scale", "causal", "window_size", "softcap", "alibi_slopes")
    return by_definition.Options(*[given[name] for name in names])


def _dense(q: Tensor, k: Tensor, v: Tensor, given: dict[str, Any]) -> Tensor:
    return by_definition.dense(q, k, v, _options(given))


def _varlen(q: Tensor, k: Tensor, v: Tensor, given: dict[str, Any]) -> Tensor:
    def cuts(side: str, tokens: int) -> Cuts:
        ending = "" if "cu_seqlens" in given else f"_{side}"
        return Cuts(side, given[f"cu_seqlens{ending}"], tokens, int(given[f"max_seqlen{ending}"]))

    return by_definition.varlen(q, k, v, cuts("q", len(q)), cuts("k", len(k)), _options(given))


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
) -> Tensor:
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
) -> Tensor:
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
) -> Tensor:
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
) -> Tensor:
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
) -> Tensor:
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
) -> Tensor:
    return _varlen(qkv[:, 0], qkv[:, 1], qkv[:, 2], locals())


def flash_attn_with_kvcache(*args: Any, **kwargs: Any) -> Tensor:
    """transformers imports this name, and calls it only for continuous batching."""
    _refuse("flash_attn_with_kvcache")
