"""A real fault of FP8 attention on sm89 and sm90: one long sum, left to the tensor cores."""

import torch
import triton
import triton.language as tl

from . import faulty

FP8, ROWS, KEYS = torch.float8_e4m3fn, 64, 64


@triton.jit
def _product(left, right, out, keys, WIDTH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr):
    rows, channels = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)
    sums = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(0, keys, KEYS):
        at = first + tl.arange(0, KEYS)
        weights = tl.load(left + rows.to(tl.int64) * keys + at[None, :])
        sums = tl.dot(weights, tl.load(right + channels[None, :] * keys + at[:, None]), sums)
    tl.store(out + rows * WIDTH + channels[None, :], sums)


def _imitated(left, right):
    """Each term is cut to 14 bits below the sum's highest."""
    sums = torch.zeros(len(left), len(right))
    for weights, values in zip(left.float().split(32, 1), right.float().split(32, 1), strict=True):
        unit = torch.exp2(sums.abs().clamp_min(1e-9).log2().floor() - 13)
        sums += (weights[:, None] * values / unit[..., None]).trunc().sum(2) * unit
    return sums


def _summed_in_tensor_cores(left, right):
    if not left.is_cuda:
        return _imitated(left, right)
    sums = torch.empty(len(left), len(right), device=left.device)
    _product[len(left) // ROWS,](left, right, sums, left.shape[1], len(right), ROWS, KEYS)
    return sums


def attend(call, is_faulty=True, centres=False):
    """All else is exact. Lengths are multiples of 64. Centring V hides part of the fault."""
    out = torch.empty_like(call.q)
    for head in range(call.q.shape[1]):
        q, k, v = (x[0, head].float() for x in call.qkv)
        weights = (q @ k.T).mul_(q.shape[1] ** -0.5)
        weights = weights.sub_(weights.amax(1, keepdim=True)).exp_().mul_(448)
        mean = v.mean(0) * centres
        step = (v - mean).abs().amax(0) / 448
        left, right = weights.to(FP8), ((v - mean) / step).T.contiguous().to(FP8)
        sums = _summed_in_tensor_cores(left, right) if is_faulty else left.float() @ right.float().T
        out[0, head] = sums * step / weights.sum(1, keepdim=True) + mean
    return out


class SumsInTensorCores(faulty.Lossy):
    is_faulty = True

    def run(self, call):
        is_plain = not (call.mask.key() or call.gqa) and len(call.q) == 1
        if is_plain and not call.q.shape[2] % ROWS and not call.k.shape[2] % KEYS:
            return attend(call, self.is_faulty, centres=True)
        return super().run(call)


class SumsInFloat32(SumsInTensorCores):
    is_faulty = False
