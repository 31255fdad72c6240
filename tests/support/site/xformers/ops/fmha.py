import os

import torch

RAN = []


class LowerTriangularMask:
    pass


def memory_efficient_attention(
    query, key, value, attn_bias=None, p=0.0, scale=None, *, op=None, output_dtype=None
):
    """It ends its process or raises, where XFORMERS_FAULT says so."""
    RAN.append(query.shape)
    if fault := os.environ.get("XFORMERS_FAULT"):
        raise os.abort() if fault == "abort" else NotImplementedError("No operator found")
    causal = isinstance(attn_bias, LowerTriangularMask)
    inputs = (x.transpose(1, 2) for x in (query, key, value))
    attend = torch._C._nn.scaled_dot_product_attention
    return attend(*inputs, None if causal else attn_bias, p, causal, scale=scale).transpose(1, 2)


def memory_efficient_attention_partial(query, key, value):
    os.abort()
