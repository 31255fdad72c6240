"""Has SageAttention 2's interface and its habits, runs on a CPU, and fails when told to."""

from .core import (  # noqa: F401
    sageattn,
    sageattn_qk_int8_pv_fp8_cuda,
    sageattn_qk_int8_pv_fp16_cuda,
    sageattn_varlen,
)
