"""comfy-kitchen's INT8 attention, dense and sparse, which ships with ComfyUI."""

from __future__ import annotations

import importlib
from dataclasses import replace
from functools import cache, partial
from importlib import metadata
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from ...messages.message import Text, say
from .. import installed
from ..call import Call, Runner, Sparsity, unrouted
from ..contract import EIGHT_BIT_TOLERANCE, HALF, Kernel, Quality, Support
from ..layout import INT32_SPAN, aligned, unbroadcast
from ..signature import Device, Signature
from ..slicing import MIB, Slicing, in_head_slices
from ..sparse import on_kitchen
from . import sdpa

# ComfyUI frees Q, K and V once they are quantised, and so peaks at 4.5 times Q. The guards still
# need them. In slices, the peak is near that, and under it from a Q of 120 MiB.
SLICING = Slicing(1.5, 1.0, from_bytes=64 * MIB, smallest_budget=60 * MIB)
WHEELS_CUDA, WHEELS_DRIVER = 13, 580


@cache
def _library() -> Any:
    return importlib.import_module("comfy_kitchen")


@cache
def _is_own_build() -> bool:
    """One that came from no index may have been built with an older CUDA."""
    found = metadata.distributions(name="comfy_kitchen")
    return any(each.read_text("direct_url.json") for each in found)


def _attend(call: Call) -> Tensor:
    bias = None if call.mask.tensor is None else unbroadcast(call.mask.tensor)
    q, k, v = map(aligned, call.qkv)
    if bias is not None and (bias.data_ptr() % 16 or bias.stride(3) != 1):
        bias = bias.clone(memory_format=torch.contiguous_format)
    out: Tensor = unrouted(_library().int8_attention, q, k, v, scale=call.scale, attn_mask=bias)
    return out


class Kitchen(Kernel):
    """comfy-kitchen's dense 8-bit kernel."""

    name = "kitchen"
    about = say("about.kitchen")
    packages = ("comfy_kitchen",)
    support = Support(
        vendors=("nvidia", "rocm"),
        dtypes=(*HALF, "float32"),
        head_dims=range(1, 257),
        min_arch=75,
        bfloat16_from=75,  # it only reads and writes bf16, and multiplies in 8 bits
        masks=True,
        gqa=True,
        custom_scale=True,
    )
    quality: Quality = "quantised"
    bits = 8
    tolerance = EIGHT_BIT_TOLERANCE
    run_on = "H100"

    def load(self) -> str:
        _library()
        return installed.version("comfy_kitchen")

    def device_refusals(self, device: Device) -> list[Text]:
        return (
            super().device_refusals(device)
            or self.driver_refusals(device)
            or self.library_refusals(device)
        )

    def driver_refusals(self, device: Device) -> list[Text]:
        """Refuses an old driver, which its own check overlooks until the first launch fails."""
        is_old = device.is_nvidia and (device.driver_cuda or WHEELS_CUDA) < WHEELS_CUDA
        if is_old and not _is_own_build():
            return [say("refusal.kitchen_driver", driver=WHEELS_DRIVER)]
        return []

    def library_refusals(self, device: Device) -> list[Text]:
        """Asks the installed comfy-kitchen whether it has this kernel for this GPU."""
        if not hasattr(_library(), "int8_attention"):
            return [say("refusal.kitchen_old", version=self.load())]
        if _library().int8_attention_is_available(torch.device("cuda", device.index)):
            return []
        if device.is_nvidia:
            return [say("refusal.kitchen_no_extension", version=self.load())]
        return [say("refusal.kitchen_amd", version=self.load())]

    def prepare(self, signature: Signature) -> Runner:
        # With few keys, the rounded Q is all its scratch. Slices would save nothing, and the
        # host could not launch them as fast as the GPU runs them.
        elements = signature.batch * signature.heads * signature.q_len * signature.head_dim
        if signature.kv_len * 16 <= signature.q_len and elements < INT32_SPAN:
            return _attend
        return partial(in_head_slices, _attend, SLICING)


HEAD_DIMS = (64, 96, 128, 256)  # each build has some of them
OLDEST = Version("0.2.43")  # before it, the kernel took no more keys than queries


def _has(device: Device, head_dim: int) -> bool:
    is_available = _library().sol_attn_is_available
    return bool(is_available(torch.device("cuda", device.index), head_dim))


def _is_switched_off() -> bool:
    backends = _library().list_backends()
    return bool(backends.get("cuda", {}).get("disabled"))


def _attend_sparsely(exact: Runner, call: Call) -> Tensor:
    """Runs the kernel. With no share given, as in the self-test, it computes every block."""
    sparsity = call.context.sparsity or Sparsity(keep=1.0, values="")
    sol_attn = _library().sol_attn
    return on_kitchen.attend(sol_attn, exact, call, sparsity)


class SparseKitchen(Kitchen):
    """What `sparse` runs on where the pack's own kernel cannot, or is slower."""

    name = "sparse_kitchen"
    about = say("about.sparse_kitchen")
    support = replace(Kitchen.support, dtypes=HALF, head_dims=HEAD_DIMS, masks=False, gqa=False)
    quality = "sparse"

    def support_on(self, device: Device) -> Support:
        if self._is_old():
            return self.support
        return replace(
            self.support, head_dims=[n for n in HEAD_DIMS if _has(device, n)] or HEAD_DIMS
        )

    def _is_old(self) -> bool:
        return Version(self.load()) < OLDEST

    def library_refusals(self, device: Device) -> list[Text]:
        if self._is_old():
            return [say("refusal.kitchen_no_sparse", version=self.load())]
        if any(_has(device, head_dim) for head_dim in HEAD_DIMS):
            return []
        cuda = torch.version.cuda
        if device.is_nvidia and cuda and Version(cuda).major < WHEELS_CUDA and _is_switched_off():
            return [say("refusal.kitchen_switched_off", cuda=cuda)]
        return super().library_refusals(device) or [
            say("refusal.kitchen_sparse_unbuilt", version=self.load())
        ]

    def prepare(self, signature: Signature) -> Runner:
        return partial(_attend_sparsely, sdpa.prepare(signature))
