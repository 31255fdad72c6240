"""comfy-kitchen's sparse kernel on tokens that the pack has grouped."""

from __future__ import annotations

import importlib
from dataclasses import replace
from functools import partial

import torch
from packaging.version import Version
from torch import Tensor

from ...messages.message import Text, say
from ..call import Call, Runner, Sparsity
from ..contract import HALF, Support
from ..signature import Device, Signature
from ..sparse import on_kitchen
from . import sdpa
from .kitchen import WHEELS_CUDA, Kitchen

HEAD_DIMS = (64, 96, 128, 256)  # each build has some of them
OLDEST = Version("0.2.43")  # before it, the kernel took no more keys than queries


def _has(device: Device, head_dim: int) -> bool:
    is_available = importlib.import_module("comfy_kitchen").sol_attn_is_available
    return bool(is_available(torch.device("cuda", device.index), head_dim))


def _is_switched_off() -> bool:
    backends = importlib.import_module("comfy_kitchen").list_backends()
    return bool(backends.get("cuda", {}).get("disabled"))


def _attend(exact: Runner, call: Call) -> Tensor:
    """Runs the kernel. With no share given, as in the self-test, it computes every block."""
    sparsity = call.context.sparsity or Sparsity(keep=1.0, values="")
    sol_attn = importlib.import_module("comfy_kitchen").sol_attn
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
        return partial(_attend, sdpa.prepare(signature))
