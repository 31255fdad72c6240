"""Dense and sparse kernels as plain functions of a Call, with no router."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from common import DEVICE, natively, pack, samples
from torch import Tensor

fp8_summed_in_tensor_cores = importlib.import_module("support.fp8_fault").attend
Sparsity = pack.module("kernels.call").Sparsity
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


def kitchen_sparse(call: Any, keep: float, grouped: bool) -> Tensor:
    sol_attn = importlib.import_module("comfy_kitchen").sol_attn
    q, k, v = (tensor.transpose(1, 2) for tensor in call.qkv)
    out: Tensor = sol_attn(q, k, v, topk_ratio=keep, key_order_from=0 if grouped else None)
    return out.transpose(1, 2)


def kitchen_sparse_kernels(keeps: Iterable[float]) -> Runs:
    try:
        if not importlib.import_module("comfy_kitchen").sol_attn_is_available(DEVICE):
            return {}
    except (ImportError, AttributeError):
        return {}
    return {
        f"kitchen's sparse, {way}, {keep:g}": partial(kitchen_sparse, keep=keep, grouped=grouped)
        for way, grouped in (("in order", False), ("grouped", True))
        for keep in keeps
    }


def sparse_kernels(keeps: list[float]) -> Runs:
    """Ours with the least exact variant that this GPU has."""
    dense = dense_kernels(head_dim=64)
    variant = next((name for name in ("fp8", "int8") if f"int8_pv_{name}" in dense), None)
    ours: Runs = {}
    for keep in keeps if variant else ():
        attend = pack.module("kernels.triton_kernels.sparse").attend
        ours[f"sparse, {keep:g}"] = partial(attend, sparsity=Sparsity(keep, variant))
    return ours | kitchen_sparse_kernels(keeps)
