"""Fills Triton's cache on disk from the self-test's child, so that no prompt waits to compile."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

import torch

from ...kernels.backends.triton_exact import triton_kernels
from ...kernels.call import Call
from ...kernels.contract import Kernel, Traits
from ...kernels.signature import Signature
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
MOST_THREADS = 6

_signature_of = Hardware().signature_of


def covers(signature: Signature) -> bool:
    """Says whether the kernels for such a call are among those compiled ahead."""
    return any((x.dtype, x.head_dim) == (signature.dtype, signature.head_dim) for x in SHAPES)


def spare_threads() -> int:
    """Returns how many threads to compile in, leaving ComfyUI a core. It may be zero."""
    try:
        triton_kernels().start_triton()
    except Exception:  # the self-test will meet it again, and report it
        return 0
    threads = min(MOST_THREADS, torch.get_num_threads() - 1)
    return threads if threads > 1 and hasattr(import_module("triton"), "AsyncCompileMode") else 0


def _compile(kernel: Kernel, traits: Traits, call: Call) -> None:
    with suppress(Exception):  # the guard will meet it again, and report it
        if not kernel.refusals(signature := _signature_of(call)):
            if kernel.compiles:
                kernel.prepare(signature)(call.with_copied_inputs())
            if traits.repairable:
                tally = call.q.new_zeros(4, dtype=torch.int32)
                triton_kernels().repair(call.q.clone(), call, tally, tolerance=kernel.tolerance)


def steps(
    working: list[tuple[Kernel, Traits]], device: torch.device, may_compile_in_threads: bool = False
) -> Iterator[None]:
    """Compiles the common shapes, and yields after each so that the parent sees progress."""
    own = [(kernel, traits) for kernel, traits in working if kernel.precompiles]
    threads = spare_threads() if own and may_compile_in_threads else 0
    for shape in SHAPES:
        call = random_call(shape, device)
        if threads:
            with triton_kernels().compile_only(threads):
                for kernel, traits in own:
                    _compile(kernel, traits, call)
        for kernel, traits in working:
            _compile(kernel, traits, call)
            yield
