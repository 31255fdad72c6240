"""Device functions that the kernels share."""

import triton
import triton.language as tl

from . import constants

LOG2_E = tl.constexpr(1.4426950408889634)
ERROR, NON_FINITE = tl.constexpr(constants.ERROR), tl.constexpr(constants.NON_FINITE)
UPSTREAM, VERDICTS = tl.constexpr(constants.UPSTREAM), tl.constexpr(constants.VERDICTS)
NOT_CAUSAL, FROM_END = tl.constexpr(constants.NOT_CAUSAL), tl.constexpr(constants.FROM_END)


@triton.jit
def diagonal_of(causal: tl.tensor, q_len: tl.tensor, kv_len: tl.tensor) -> tl.tensor:
    """Returns the last key that the first query sees. Each later query sees one more."""
    return tl.where(causal == NOT_CAUSAL, kv_len, tl.where(causal == FROM_END, kv_len - q_len, 0))


@triton.jit
def halves_of(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Splits fp32 into two bf16 numbers, whose sum keeps 16 bits of its mantissa."""
    high = x.to(tl.bfloat16)
    return high, (x - high.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def product_with_halves(
    a: tl.tensor, b_high: tl.tensor, b_low: tl.tensor, acc: tl.tensor
) -> tl.tensor:
    """Adds to acc the product of an fp32 tile and one that is given in bf16 halves."""
    a_high, a_low = halves_of(a)
    part = tl.dot(a_high, b_low, tl.dot(a_low, b_high))
    # Tensor cores truncate as they add, which over thousands of keys would double the error.
    return acc + tl.dot(a_high, b_high, part)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """acc + a @ b, on tensor cores. In fp32 it takes three bf16 products."""
    if a.dtype == tl.float32:
        b_high, b_low = halves_of(b)
        acc = product_with_halves(a, b_high, b_low, acc)
    else:
        acc = tl.dot(a, b, acc)
    return acc


@triton.jit
def as_bias(mask: tl.tensor) -> tl.tensor:
    """Converts a tile of any mask into a bias."""
    if mask.dtype == tl.uint8:
        bias = tl.where(mask != 0, 0.0, float("-inf"))
    else:
        bias = mask.to(tl.float32)
    return bias


@triton.jit
def finite_or_zero(peak: tl.tensor) -> tl.tensor:
    """Replaces the peak of a row with no visible key, since subtracting -inf would give NaN."""
    return tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit
def normalised(acc: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Divides by the softmax's total. Fully masked rows give zeros, as in SDPA."""
    return acc * (1.0 / tl.where(total == 0.0, 1.0, total))[:, None]


@triton.jit
def has_non_finite(tile: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(tl.abs(tile.to(tl.float32)) < float("inf"), 0, 1)) > 0


@triton.jit
def note_repair(faults: tl.tensor, was_spoilt: tl.tensor, result: tl.tensor) -> None:
    """Records a repair's cause. If exact attention is not finite either, the inputs are why."""
    tl.store(faults + NON_FINITE, 1, was_spoilt)
    tl.store(faults + UPSTREAM, 1, has_non_finite(result))


@triton.jit
def load_tile(
    pointers: tl.tensor,
    row_ok: tl.tensor,
    column_ok: tl.tensor,
    CHECK_ROWS: tl.constexpr,
    CHECK_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Loads a tile. Bounds cost speed, so each is checked only where it can be exceeded."""
    if CHECK_ROWS:
        tile = tl.load(pointers, mask=row_ok[:, None] & column_ok[None, :], other=0.0)
    elif CHECK_COLUMNS:
        tile = tl.load(pointers, mask=column_ok[None, :], other=0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def segment_span(
    offsets: tl.tensor, segment: tl.tensor, tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a segment's first token and length, within the tensor whatever the offsets hold."""
    first = tl.minimum(tl.maximum(tl.load(offsets + segment), 0), tokens)
    end = tl.minimum(tl.maximum(tl.load(offsets + segment + 1), first), tokens)
    return first.to(tl.int64), end - first


@triton.jit
def clear_tail(
    out: tl.tensor,
    token_stride: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    head_dim: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Zeroes the tokens after the last segment, in the last program of a head."""
    if tl.program_id(0) == tl.num_programs(0) - 1:
        channels = tl.arange(0, WIDTH)[None, :]
        for start in range(first.to(tl.int32), end, ROWS):
            tokens = start + tl.arange(0, ROWS).to(tl.int64)[:, None]
            zeros = tl.zeros([ROWS, WIDTH], out.dtype.element_ty)
            tl.store(
                out + tokens * token_stride + channels,
                zeros,
                (tokens < end) & (channels < head_dim),
            )
