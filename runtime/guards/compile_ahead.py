"""Fills Triton's cache on disk from the self-test's child, so that no prompt waits to compile."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import torch

from ...kernels.backends.triton_exact import tiled
from ...kernels.contract import Kernel, Traits
from ..calls.hardware import Hardware
from ..calls.samples import Shape, random_call

# What popular models run, the commonest first. Sage compiles apart for lengths that 16 divides.
SHAPES = (
    *(
        Shape("", 1, 2, 2, tokens, tokens, head_dim, dtype)
        for head_dim, dtype in ((128, "bfloat16"), (128, "float16"), (64, "float16"))
        for tokens in (1024, 1000)
    ),
    Shape("", 1, 2, 2, 1024, 1024, 128, "bfloat16", "key_padding"),
    Shape("", 1, 4, 2, 1024, 1024, 128, "bfloat16", "causal_additive"),
    *(Shape("", 1, 2, 2, 1024, 1024, width, "bfloat16") for width in (64, 96)),
    Shape("", 1, 2, 2, 1024, 1024, 40),
)


def steps(working: list[tuple[Kernel, Traits]], device: torch.device) -> Iterator[None]:
    """Yields after each, so that the parent can see progress."""
    signature_of, flags = Hardware().signature_of, torch.zeros(4, dtype=torch.int32, device=device)
    for shape in SHAPES:
        call = random_call(shape, device)
        signature = signature_of(call)
        for kernel, traits in working:
            with suppress(Exception):  # the guard will meet it again, and report it
                if not kernel.refusals(signature):
                    if kernel.compiles:
                        kernel.prepare(signature)(call.with_copied_inputs())
                    if traits.repairable:
                        tiled().repair(call.q.clone(), call, flags)
            yield
