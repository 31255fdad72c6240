"""Has SageAttention 3's interface, drops the mask and alters K as it does."""

from support import by_hand

RAN = []


def sageattn3_blackwell(q, k, v, attn_mask=None, is_causal=False, per_block_mean=True, **_):
    RAN.append(per_block_mean)
    k -= k.mean(2, keepdim=True)
    out = by_hand.batched(*(x.transpose(1, 2) for x in (q, k, v)), causal=is_causal)
    return out.transpose(1, 2).to(q.dtype).contiguous()
