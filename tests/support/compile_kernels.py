"""Compiles the pack's Triton kernels for a GPU that is not there. Prints each one's shared memory.

Usage: python -m support.compile_kernels ARCH
"""

import json
import os
import sys
from dataclasses import replace
from functools import partial

import torch
import triton
from packaging.version import Version
from triton.backends.compiler import GPUTarget

from . import pack

pack.load()

from attention_router.kernels import tile_picks, triton_kernels
from attention_router.kernels.backends.int8 import OLDEST_TRITON
from attention_router.kernels.call import Call, Sparsity
from attention_router.kernels.triton_kernels import int8, launch, sparse, tiles
from attention_router.runtime.calls import samples

HALF, BRAIN, FULL = torch.float16, torch.bfloat16, torch.float32
# name: heads, kv_heads, q_len, kv_len, head_dim, dtype, mask shape, mask dtype, causal
CALLS = {
    "ragged head": (2, 2, 600, 600, 40, HALF, None, None, False),
    "causal": (2, 2, 600, 600, 128, BRAIN, None, None, True),
    "key padding": (2, 2, 600, 600, 128, BRAIN, (1, 1, 1, 600), BRAIN, False),
    "dense mask": (4, 2, 640, 640, 128, HALF, (640, 640), HALF, False),
    "dense fp32 mask": (4, 2, 640, 640, 128, HALF, (640, 640), FULL, False),
    "bool mask": (2, 2, 77, 77, 64, HALF, (77, 77), torch.bool, False),
    "256 channels": (2, 2, 640, 640, 256, BRAIN, (640, 640), BRAIN, False),
    "decode": (8, 2, 1, 4096, 128, BRAIN, (1, 1, 1, 4096), BRAIN, False),
    "fp32": (2, 2, 600, 600, 64, FULL, None, None, False),
    "fp32 in halves": (2, 1, 600, 600, 128, FULL, None, None, False),
    "fp32 128 channels": (2, 2, 640, 640, 128, FULL, (640, 640), FULL, False),
    "fp32 256 channels": (2, 2, 100, 100, 256, FULL, None, None, False),
    "wide": (1, 1, 600, 600, 512, BRAIN, None, None, False),
    "wide fp32 masked": (1, 1, 600, 600, 384, FULL, (600, 600), torch.bool, False),
    "repair": (2, 2, 600, 600, 128, HALF, None, None, False),
    "varlen": (2, 2, 600, 600, 128, HALF, None, None, False),
}


class AbsentGpu:
    def __init__(self, arch):
        self.arch = arch

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(arch, on_compiled):
    def launcher(compiled, *_):
        assert isinstance(compiled, triton.compiler.CompiledKernel)  # and not a promise of one
        assert compiled.metadata.enable_fp_fusion
        on_compiled(compiled)
        return lambda *tensors, changing=(): None

    os.environ["TRITON_DEFAULT_FP_FUSION"] = "0"  # as from Triton 3.10
    triton.runtime.driver.set_active(AbsentGpu(arch))
    launch._launcher = launcher
    triton_kernels.chip_of = tiles.chip_of = lambda device: tiles.Chip(arch, 100)


def call(name, heads, kv_heads, q_len, kv_len, head_dim, dtype, mask_shape, mask_dtype, causal):
    triton_kernels._bound.clear()
    launch._compiled.clear()  # so that Triton itself decides what is a new variant
    q = torch.empty(1, heads, q_len, head_dim, dtype=dtype)
    k = torch.empty(1, kv_heads, kv_len, head_dim, dtype=dtype)
    mask = torch.empty(mask_shape, dtype=mask_dtype) if mask_shape else None
    tally = torch.zeros(4, dtype=torch.int32)
    if name == "repair":
        triton_kernels.repair(q, Call(q, k, k, mask, is_causal=causal), tally, tolerance=0.06)
    elif name == "varlen":
        given = samples.random_varlen(samples.Shape("", 1, 2, 2, 0, 0, 128), [90, 600], "cpu")
        triton_kernels.measure(triton_kernels.attend(given), given, 0)
    else:
        triton_kernels.attend(Call(q, k, k, mask, is_causal=causal))


def eight_bit_calls(arch):
    """Each variant at the width that needs most, and with each kind of mask that changes tiles."""
    plain = samples.Shape("", 1, 2, 2, 600, 600, 128)
    for values in ("fp16", "int8", "fp8")[: 2 + (arch >= 89)]:
        dense = partial(int8.attend, values=values)
        masked = replace(plain, mask="key_padding" if values == "int8" else "causal")
        for name, shape in ("", plain), ("narrow", replace(plain, head_dim=64)), ("masked", masked):
            yield f"int8 {values} {name}", dense, samples.random_call(shape, "cpu")
        some = partial(sparse.attend, sparsity=Sparsity(0.5, values))
        yield f"sparse {values}", some, samples.random_call(plain, "cpu")
    yield "int8 varlen", dense, samples.random_varlen(plain, [90, 600], "cpu")


def other_tiles(arch):
    """A candidate that fails to compile is only passed over, so each arch tries one variant."""
    plain = samples.random_call(samples.Shape("", 1, 2, 2, 600, 600, 128), "cpu")
    values = {80: "fp16", 86: "int8", 89: "fp8", 120: "fp16"}.get(arch)
    jobs = {f"int8 {values}": partial(int8.attend, values=values)} if values else {}
    for job, attend in (jobs | {"exact": triton_kernels.attend} if arch == 86 else jobs).items():
        for pick in range(1, tile_picks.CANDIDATES):
            tile_picks.picks[job, -1] = pick
            yield f"{job}, tiles {pick}", attend, plain


def precompile(calls):
    """Returns a list that will hold each kernel that Triton has to compile afterwards."""
    late = []
    if hasattr(triton, "AsyncCompileMode"):
        with triton_kernels.compile_only(threads=2):
            for _, attend, given in calls:
                attend(given)
        triton.knobs.runtime.jit_cache_hook = lambda fn, **_: late.append(fn.name)
    return late


def main(arch):
    compiled, shared, late = [], {}, []
    compile_only(arch, compiled.append)
    for name, spec in CALLS.items():
        compiled.clear()
        call(name, *spec)
        shared[name] = max(kernel.metadata.shared for kernel in compiled)
    compiled.clear()
    for length in (513, 527, 528, 1024, 1025, 4097):
        call("lengths", 2, 2, length, length + 3, 40, HALF, None, None, False)
    variants = len({kernel.hash for kernel in compiled})
    if Version(triton.__version__).release >= OLDEST_TRITON:
        compiled.clear()
        late = precompile(eight_bit_calls(arch))
        assert not compiled, "precompiling must load and launch nothing"
        for name, attend, given in eight_bit_calls(arch):
            compiled.clear()
            attend(given)
            shared[name] = max(kernel.metadata.shared for kernel in compiled)
        late = [*late]  # the other tiles are not precompiled
        for name, attend, given in other_tiles(arch):
            compiled.clear()
            attend(given)
            shared[name] = max(kernel.metadata.shared for kernel in compiled)
    print(json.dumps({"shared": shared, "variants": variants, "late": late}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
