"""The smallest kernel that shows Triton compiling and launching."""

import triton
import triton.language as tl


@triton.jit
def count_up(out: tl.tensor) -> None:
    index = tl.arange(0, 16)
    tl.store(out + index, index)
