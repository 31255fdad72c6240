"""Attention written out in float64, sharing no code with the pack."""

import torch


def scores(q, k, causal=False, scale=None, from_end=False, mask=None, **flash):
    """On (tokens, heads, head_dim). `flash` takes window, softcap and slopes."""
    k = k.double().repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * (scale or q.shape[2] ** -0.5)
    if cap := flash.get("softcap"):
        scores = (scores / cap).tanh() * cap
    rows = torch.arange(len(q), device=q.device)[:, None] + (len(k) - len(q)) * from_end
    ahead = torch.arange(len(k), device=q.device) - rows
    left, right = flash.get("window", (-1, -1))
    hidden = (
        ((ahead > 0) & causal) | ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    )
    if flash.get("slopes") is not None:
        scores = scores - flash["slopes"][:, None, None] * ahead.abs()
    return scores.masked_fill(hidden if mask is None else hidden | ~mask, float("-inf"))


def attend(q, k, v, **options):
    v = v.double().repeat_interleave(q.shape[1] // v.shape[1], 1)
    return torch.einsum("hqk,khd->qhd", scores(q, k, **options).softmax(-1).nan_to_num(), v)


def batched(q, k, v, **options):
    """On (batch, tokens, heads, head_dim)."""
    return torch.stack([attend(*item, **options) for item in zip(q, k, v, strict=True)])


def varlen(q, k, v, cu_q, cu_k, **options):
    out, cu_q, cu_k = q.new_zeros(q.shape, dtype=torch.float64), cu_q.tolist(), cu_k.tolist()
    for n in range(len(cu_q) - 1):
        rows, keys = slice(*cu_q[n : n + 2]), slice(*cu_k[n : n + 2])
        out[rows] = attend(q[rows], k[keys], v[keys], **options)
    return out


def error(out, expected):
    assert out.shape == expected.shape
    return float((out.double() - expected).norm() / expected.norm())


def randn(*shape, dtype=torch.float16, seed=0, device="cpu"):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(device, dtype)


def offsets(*lengths, device="cpu", dtype=torch.int32):
    return torch.tensor([0, *lengths], device=device).cumsum(0).to(dtype)
