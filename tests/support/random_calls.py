"""Seeded random SDPA calls, valid and not, compared between the hook and native SDPA."""

import torch

from .calls import NATIVE

HAS_GQA = torch.__version__ >= (2, 5)


def _draw(rng, device):
    def rarely(usual, *others):
        return rng.choice(others) if rng.random() < 0.06 else usual

    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32])

    def tensor(*shape):
        values = torch.randn(shape, generator=generator).to(
            device, rarely(dtype, dtype, dtype, torch.float32)
        )
        layout = rng.choice([None, None, (-3, -2), (-2, -1)])
        return (
            values.transpose(*layout).contiguous().transpose(*layout)
            if layout and values.ndim > 2
            else values
        )

    batch, kv_heads, width = (
        rng.choice([1, 2]),
        rng.choice([1, 2]),
        rng.choice([8, 40, 64, 64, 128]),
    )
    heads = kv_heads * rng.choice([1, 1, 1, 2])
    q_len = rarely(rng.choice([1, 7, 64]), 0)
    kv_len = rng.choice([q_len or 3, 5, 64, 77])
    outer = rarely((batch,), (), (2, batch))
    kv_outer = rarely(outer, (1,), (3,))
    q = tensor(*outer, heads, q_len, width)
    k = tensor(*kv_outer, kv_heads, kv_len, rarely(width, width, 16))
    v = tensor(*kv_outer, kv_heads, kv_len, rarely(width, 24))
    options = {}
    if rng.random() < 0.4:
        shape = rng.choice(
            [
                (q_len, kv_len),
                (batch, 1, 1, kv_len),
                (1, heads, q_len, kv_len),
                (batch, 1, q_len, kv_len),
            ]
        )
        shape = rarely(shape, (q_len + 2, kv_len), (kv_len,))
        mask = torch.rand(shape, generator=generator) > 0.3
        mask[..., 0] = True
        if HAS_GQA and mask.ndim > 1 and q_len and rng.random() < 0.3:
            mask[..., 0, :] = False
        if rng.random() < 0.5:
            bias = torch.randn(shape, generator=generator).masked_fill(~mask, float("-inf"))
            mask = bias.to(rarely(dtype, torch.float64))
        options["attn_mask"] = mask.to(device)
    if rng.random() < 0.2:
        options["is_causal"] = True
    if rng.random() < 0.3:
        options["scale"] = rng.choice(
            [0.05, 0.2] if "is_causal" in options else [0.05, 0.2, -0.1, 0]
        )
    if HAS_GQA and rng.random() < (0.85 if heads != kv_heads else 0.1):
        options["enable_gqa"] = True
    if rng.random() < 0.3:
        return (
            q,
            k,
            v,
            options.pop("attn_mask", None),
            0.0,
            options.pop("is_causal", False),
        ), options
    return (q, k, v), options


def _as_meant(args, options):
    """The router runs a mask in another float type, or of another rank, where torch may not."""
    mask = options.get("attn_mask", args[3] if len(args) > 3 else None)
    if mask is None or options.get("is_causal", len(args) > 5 and args[5]):
        return args, options
    mask = torch.atleast_2d(mask)
    if mask.ndim > args[0].ndim and len(mask) == 1:
        mask = mask[0]
    if mask.is_floating_point() and mask.dtype != torch.float32:
        mask = mask.to(args[0].dtype)
    if "attn_mask" in options:
        return args, {**options, "attn_mask": mask}
    return (*args[:3], mask, *args[4:]), options


def _native(args, options):
    try:
        return NATIVE(*args, **options)
    except (IndexError, RuntimeError):
        args, options = _as_meant(args, options)
        return NATIVE(*args, **options)


def compare(rng, device, tolerance):
    """Asserts that they agree, and says on what."""
    args, options = _draw(rng, device)
    shown = [getattr(value, "shape", value) for value in (*args, *options.items())]
    before = [tensor.clone() for tensor in args[:3]]
    try:
        expected = _native(args, options)
    except Exception as error:
        try:
            torch.nn.functional.scaled_dot_product_attention(*args, **options)
        except type(error):
            return "error"
        raise AssertionError(f"native raises {error!r} on {shown}") from None
    out = torch.nn.functional.scaled_dot_product_attention(*args, **options)
    assert (out.shape, out.dtype, out.device) == (
        expected.shape,
        expected.dtype,
        expected.device,
    ), shown
    assert all(map(torch.equal, before, args[:3])), shown
    finite = expected.isfinite()
    missed = (out.double() - expected.double())[finite].norm()
    assert missed <= tolerance * expected.double()[finite].norm(), shown
    return "result"
