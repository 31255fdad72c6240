"""Dense kernels as plain functions of a Call, with no router."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from common import DEVICE, natively, pack, samples
from torch import Tensor

fp8_summed_in_tensor_cores = importlib.import_module("support.fp8_fault").attend
Runs = dict[str, Callable[[Any], Tensor]]
_hardware = pack.module("runtime.calls.hardware").Hardware()
_builds = pack.module("runtime.guards.fingerprint").Builds(
    pack.module("runtime.system.findings").Findings()
)


def _run(kernel: Any, call: Any) -> Tensor:
    out: Tensor = kernel.prepare(_hardware.signature_of(call))(call)
    return out


def dense_kernels(head_dim: int) -> Runs:
    """Those that this machine has."""
    shape = samples.Shape("", 1, 2, 2, 256, 256, head_dim)
    signature, runs = _hardware.signature_of(samples.random_call(shape, DEVICE)), {}
    for kernel in pack.module("kernels.registry").all_kernels():
        if kernel.quality != "sparse" and not kernel.variants:
            if not (
                _builds.device_refusals(kernel, signature.device) or kernel.refusals(signature)
            ):
                runs[kernel.name] = partial(_run, kernel)
    return {"sdpa": natively, **runs}
