"""The smallest kernel that shows Triton compiling and launching."""

import triton
import triton.language as tl


@triton.jit
def count_up(out: tl.tensor) -> None:
    """Writes the numbers 0 to 15."""
    index = tl.arange(0, 16)
    tl.store(out + index, index)
