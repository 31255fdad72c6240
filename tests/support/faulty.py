"""Backends that really raise, abort, hang or return garbage. They take Sage's place."""

import os
import sys
import time
from functools import partial

import torch

from . import gpu_errors, pack

contract = pack.module("kernels.contract")
sdpa = pack.module("kernels.backends.sdpa")
shares_by_slice = pack.module("kernels.sparse.budget").shares_by_slice
JOB_FLAG = pack.module("runtime.system.process").JOB_FLAG


def uniform_shares(call, sparsity):
    """Each item's share, where all its heads are one slice."""
    return shares_by_slice(call, sparsity, call.q.shape[1])[1][:, 0].tolist()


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
        self.error = error or gpu_errors.of_torch("NoKernelImageForDevice")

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
        if call.context and call.context.sparsity:  # a sparse kernel forecasts its error
            uniform_shares(call, call.context.sparsity)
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
            raise gpu_errors.full_gpu()
        return out


class Tiled(Lossy):
    """In each job one candidate is quicker than the others."""

    name, is_own = "tiled", True

    def _run(self, job, quickest, call):
        pick = pack.module("kernels.tile_picks").picks[job, call.q.get_device()]
        if job == "crashing":
            os._exit(3)
        time.sleep(0.02 if pick == quickest else 0.06)
        return torch.tensor(pick == 2)

    def tile_jobs(self, device):
        if JOB_FLAG in sys.argv:  # in the child
            tiles = pack.module("runtime.routing.autotune.tiles")
            tiles.SAMPLE = tiles.Shape("", 1, 1, 1, 8, 8, 8)
            pack.module("runtime.routing.autotune.timer").AGREEMENT = 100  # the machine may be busy
        jobs = {"second": 1, "third, with other bits": 2, "crashing": 0}
        return {job: partial(self._run, job, quickest) for job, quickest in jobs.items()}
