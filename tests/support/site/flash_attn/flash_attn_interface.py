from support import by_hand

RAN = []


def flash_attn_func(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
    deterministic=False, return_attn_probs=False,
):  # fmt: skip
    RAN.append("dense")
    options = {"causal": causal, "scale": softmax_scale, "window": window_size}
    return by_hand.batched(q, k, v, from_end=True, **options).to(q.dtype)


def flash_attn_qkvpacked_func(qkv, dropout_p=0.0, softmax_scale=None, causal=False):
    return flash_attn_func(*qkv.unbind(2), dropout_p, softmax_scale, causal)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
    softmax_scale=None, causal=False, window_size=(-1, -1), deterministic=False, block_table=None,
):  # fmt: skip
    RAN.append("varlen")
    if block_table is not None:
        return q.clone()
    options = {"causal": causal, "scale": softmax_scale, "window": window_size}
    return by_hand.varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, from_end=True, **options).to(q.dtype)


def flash_attn_with_kvcache(q, k_cache, v_cache, causal=False):
    RAN.append("kvcache")
    return by_hand.batched(q, k_cache, v_cache, causal=causal, from_end=True).to(q.dtype)
