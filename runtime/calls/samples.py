"""Random inputs of a given shape, for the self-test, `check` and the benchmarks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from ...kernels.call import Call
from ...kernels.segments import Cuts, Segments


@dataclass(frozen=True)
class Shape:
    """The sizes, dtype and kind of mask from which a sample call can be made."""

    name: str
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    dtype: str = "float16"
    mask: str | None = None  # "key_padding", "causal_additive" or "causal"

    def can_be_made(self) -> bool:
        """Says whether it is valid, as one from a file or a refused call may not be."""
        sizes = (self.batch, self.heads, self.kv_heads, self.q_len, self.kv_len, self.head_dim)
        return (
            all(type(size) is int and 0 < size < 2**31 for size in sizes)
            and self.batch * self.heads * max(self.q_len, self.kv_len) * self.head_dim < 2**40
            and not self.heads % self.kv_heads
            and self.dtype in ("float16", "bfloat16", "float32")
            and self.mask in (None, "key_padding", "causal_additive", "causal")
            and isinstance(self.name, str)
        )


def _mask(shape: Shape, q: Tensor) -> Tensor | None:
    if shape.mask == "causal_additive":
        return q.new_full((1, 1, shape.q_len, shape.kv_len), float("-inf")).triu_(1)
    if shape.mask == "key_padding":
        mask = q.new_zeros(shape.batch, 1, 1, shape.kv_len)
        mask[..., shape.kv_len - min(100, shape.kv_len // 2) :] = float("-inf")
        return mask
    return None


def random_call(shape: Shape, device: torch.device | str, seed: int = 0) -> Call:
    """Makes a call of normal values, tokens first as in models, from a generator of its own."""
    generator = torch.Generator(device).manual_seed(seed)

    def tensor(heads: int, tokens: int) -> Tensor:
        size, dtype = (shape.batch, tokens, heads, shape.head_dim), getattr(torch, shape.dtype)
        return torch.randn(size, generator=generator, device=device, dtype=dtype).transpose(1, 2)

    q = tensor(shape.heads, shape.q_len)
    k, v = tensor(shape.kv_heads, shape.kv_len), tensor(shape.kv_heads, shape.kv_len)
    causal, grouped = shape.mask == "causal", shape.heads != shape.kv_heads
    return Call(q, k, v, _mask(shape, q), is_causal=causal, enable_gqa=grouped)


def with_long_tail(call: Call) -> Call:
    """Makes it like a trained model's: four keys dominate, and many slight ones agree on V.

    A kernel that sums in too few bits drops the slight ones, which random inputs never show. Every
    other key is ignored and has the opposite V, so that centring V hides nothing.
    """
    call = call.with_copied_inputs()
    step = call.q.shape[3] ** -0.25  # of every channel, for a score of one
    call.q += step
    call.k[:, :, 1::2] -= 3 * step
    call.k[:, :, :4] = 8 * step
    call.v[:, :, ::2] += 2
    call.v[:, :, 1::2] -= 2
    return call


def random_varlen(
    shape: Shape, lengths: Sequence[int], device: torch.device | str, seed: int = 0
) -> Call:
    """Makes a call whose segments have these lengths, in place of the shape's own."""
    tokens, causal = sum(lengths), shape.mask == "causal"
    call = random_call(replace(shape, batch=1, q_len=tokens, kv_len=tokens), device, seed)
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    q, k = (Cuts(side, offsets, tokens, max(lengths)) for side in "qk")
    return call.replace(mask=Segments(q, k, causal))


# What popular models really run.
TYPICAL = (
    Shape("sd15-self", 2, 8, 8, 4096, 4096, 40),
    Shape("sdxl-self-4096", 2, 10, 10, 4096, 4096, 64),
    Shape("sdxl-self-1024", 2, 20, 20, 1024, 1024, 64),
    Shape("sdxl-cross", 2, 20, 20, 1024, 77, 64),
    Shape("flux-1024px", 1, 24, 24, 4608, 4608, 128, "bfloat16"),
    Shape("lumina2-1024px", 2, 24, 24, 4352, 4352, 96, "bfloat16"),
    Shape("qwen-image-padded", 1, 24, 24, 4352, 4352, 128, "bfloat16", "key_padding"),
    Shape("ltx-video", 1, 32, 32, 14080, 14080, 64, "bfloat16"),
    Shape("wan-480p-self", 1, 40, 40, 32760, 32760, 128),
    Shape("wan-480p-cross", 1, 40, 40, 32760, 512, 128),
    Shape("wan-720p-self", 1, 40, 40, 75600, 75600, 128, "bfloat16"),
    Shape("vae-1024px", 1, 1, 1, 16384, 16384, 512, "bfloat16"),
    Shape("seedvr2-vae-720p", 5, 1, 1, 14400, 14400, 512),
    Shape("qwen-vl-vision-fp32", 1, 16, 16, 4096, 4096, 64, "float32"),
    Shape("qwen3-vl-prefill", 1, 16, 4, 2048, 2048, 128, "bfloat16", "causal_additive"),
    Shape("qwen3-vl-decode", 1, 32, 8, 1, 4096, 128, "bfloat16", "key_padding"),
    Shape("clip-text", 1, 12, 12, 77, 77, 64, "float16", "causal_additive"),
    Shape("tiny-128", 1, 1, 1, 16, 16, 128),
)
