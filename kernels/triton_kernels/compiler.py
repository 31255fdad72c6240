"""Compiles a variant with Triton, for the archives or at run time. It needs no GPU or C compiler.

Only this module and those of the kernels themselves import Triton.
"""

import inspect
from functools import cache
from importlib import import_module
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from . import aligned
from .constants import ALIGNMENT
from .cubins import FOLDER, Variant, kernel_files
from .driver import Cubin

# For each annotation: Triton's type, the letter of `struct`, and what divides every value.
NUMBERS = (
    (tl.int32, "i32", "i", 1),
    (tl.int64, "i64", "q", 1),
    (tl.float32, "fp32", "f", 1),
    (aligned.int32, "i32", "i", ALIGNMENT),
    (aligned.int64, "i64", "q", ALIGNMENT),
)


@cache
def source_of(kernel: str) -> Any:
    """Finds a kernel's Triton function by its name."""
    names = (".".join(path.relative_to(FOLDER).with_suffix("").parts) for path in kernel_files())
    modules = (vars(import_module(f".{name}", __package__)) for name in names)
    return next(module[kernel] for module in modules if kernel in module)


def compiled(variant: Variant, arch: int) -> Cubin:
    """Compiles for the types that the kernel declares, so that no length needs a new cubin."""
    function = source_of(variant.kernel)
    pointers, constants = iter(variant.pointers), iter(variant.constants)
    types, fixed, hints, letters = {}, {}, {}, ""
    for place, (name, declared) in enumerate(inspect.signature(function.fn).parameters.items()):
        if declared.annotation is tl.constexpr:
            types[name], fixed[name] = "constexpr", next(constants)
            continue
        number = next((x[1:] for x in NUMBERS if x[0] is declared.annotation), None)
        types[name], letter, divisor = number or (f"*{next(pointers)}", "P", 16)
        hints[place,] = [["tt.divisibility", divisor]] if divisor > 1 else []
        letters += letter
    options = {
        "num_warps": variant.warps,
        "num_stages": variant.stages,
        "maxnreg": variant.registers or None,
        "enable_fp_fusion": True,  # the default up to Triton 3.9
    }
    source = ASTSource(function, types, fixed, hints)
    kernel = triton.compile(source, GPUTarget("cuda", arch, 32), options)
    if kernel.metadata.global_scratch_size:
        raise RuntimeError(f"{variant.kernel} asks for scratch memory, which no launch gives it")
    return Cubin(kernel.asm["cubin"], letters, kernel.metadata.num_warps, kernel.metadata.shared)
