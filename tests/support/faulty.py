"""Backends that really raise, abort, hang or return garbage. They take Sage's place."""

import os
import time

import torch

from . import pack

contract = pack.module("kernels.contract")
sdpa = pack.module("kernels.backends.sdpa")


class Lossy(contract.Kernel):
    """Right to within 1%, and never bit for bit."""

    name = "sage"
    packages = ("torch",)
    support = contract.Support(causal=True, gqa=True, custom_scale=True)
    quality = "quantised"
    bits = 8
    tolerance = contract.EIGHT_BIT_TOLERANCE
    calls = 0

    def load(self):
        return type(self).__name__

    def device_refusals(self, device):
        return []

    def prepare(self, signature):
        return self.run

    def run(self, call):
        self.calls += 1
        self.context = call.context
        return self.spoil(sdpa.as_given(call) * 1.01, *call.qkv)

    def spoil(self, out, q, k, v):
        return out


class Unwritten(Lossy):
    def spoil(self, out, q, k, v):
        return torch.full_like(out, 0.37)


class Aborts(Lossy):
    def spoil(self, out, q, k, v):
        os.abort()


class Hangs(Lossy):
    def spoil(self, out, q, k, v):
        time.sleep(3600)


class Raises(Lossy):
    def __init__(self, error=None):
        self.error = error or RuntimeError("no kernel image is available")

    def spoil(self, out, q, k, v):
        raise self.error


class CentresKInPlace(Lossy):
    def spoil(self, out, q, k, v):
        k -= k.mean(2, keepdim=True)
        return out


class WrongTail(Lossy):
    """Past the self-test's lengths, as a 32-bit offset would be."""

    def spoil(self, out, q, k, v):
        if q.shape[2] > 256:
            out[:, :, -1] = 1
        return out


class DividesByChannelPeak(Lossy):
    """As fp8 kernels do: a V channel of zeros gives NaN."""

    def spoil(self, out, q, k, v):
        peak = v.abs().amax(2, keepdim=True).repeat_interleave(q.shape[1] // v.shape[1], 1)
        return out * (peak / peak)


class SumsInHalf(Lossy):
    def spoil(self, out, q, k, v):
        return out + (v.half() * 0).to(out.dtype).sum((1, 2), keepdim=True)


class Timed(Lossy):
    """Exact, but declared with a chosen precision and with a time for tests to inject."""

    def __init__(self, name="sage", seconds=0.0, bits=8, **attributes):
        self.name, self.seconds, self.bits = name, seconds, bits
        self.quality = "exact" if bits == 16 else "quantised"
        vars(self).update(attributes)

    def run(self, call):
        self.calls += 1
        return self.spoil(sdpa.as_given(call), *call.qkv)


class WrongOnMarkedData(Lossy):
    """As on a difficult layer: five times too large, or NaN, where V starts with a mark."""

    def spoil(self, out, q, k, v):
        return out * {7: 5, 9: float("nan")}.get(float(v[0, 0, 0, 0]), 1)


class Second(Lossy):
    name = "triton"


class Third(Lossy):
    name = "kitchen"


class Poisons(Lossy):
    """Passes, and leaves its process such that the next kernel dies."""

    def spoil(self, out, q, k, v):
        Second.spoil = Aborts.spoil
        return out


class StarvedWhileFlagged(Lossy):
    """Also in a child process: out of memory for as long as the file in FULL_GPU exists."""

    def spoil(self, out, q, k, v):
        if os.path.exists(os.environ["FULL_GPU"]):
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        return out


def fp8_summed_in_tensor_cores(call, in_tensor_cores=True):
    """A real fault of sm89 and later, with all else exact. On the CPU their rounding is imitated."""
    out, fp8, one = torch.empty_like(call.q), torch.float8_e4m3fn, call.q.new_ones(()).float()
    for head in range(call.q.shape[1]):
        q, k, v = (x[0, head] for x in call.qkv)
        weights = (q @ k.T).float().mul_(q.shape[1] ** -0.5)
        weights = weights.sub_(weights.amax(1, keepdim=True)).exp_().mul_(448)
        step = v.abs().amax(0).float() / 448
        left, right = weights.to(fp8), (v / step).to(fp8).T.contiguous().T
        if not in_tensor_cores:
            sums = left.float() @ right.float()
        elif q.is_cuda:
            sums = torch._scaled_mm(left, right, one, one, None, None, torch.float32, True)
        else:
            sums = torch.zeros(q.shape)
            for first in range(0, len(k), 32):
                terms = (
                    left[:, first : first + 32, None].float() * right[first : first + 32].float()
                )
                unit = torch.exp2(sums.abs().clamp_min(1e-9).log2().floor() - 13)
                sums += (terms / unit[:, None]).trunc().sum(1) * unit
        out[0, head] = sums * step / weights.sum(1, keepdim=True)
    return out
