"""What kind of device a tensor lies on. Tests subclass this to describe GPUs that we lack."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch

from ...kernels import torch_compat
from ...kernels.call import Call
from ...kernels.signature import Device, Signature
from ..system import driver
from .describe import describe


def _prefers_cudnn(device: torch.device) -> bool:
    """Says whether torch puts cuDNN first. It ranks its kernels when it first must choose."""
    with contextlib.suppress(IndexError, RuntimeError):
        x = torch.empty(1, 1, 8, 8, dtype=torch.float16, device=device)
        torch_compat.fused_sdp_choice(x, x, x)
        first = torch_compat.sdp_priority_order()[0]
        return bool(first == torch.nn.attention.SDPBackend.CUDNN_ATTENTION.value)
    return False


class Vram(NamedTuple):
    """A GPU's memory, in bytes."""

    total: int
    outside_torch: int  # other programs, the desktop, and weights under ComfyUI's dynamic VRAM


def _gpu_in_use() -> Any:
    """Returns torch's module for the GPU in use. Asking must not be what starts it."""
    return next((module for module in (torch.cuda, torch.xpu) if module.is_initialized()), None)


class Hardware:
    """Describes each device once."""

    def __init__(self) -> None:
        self._devices: dict[torch.device, Device] = {}

    def _examine(self, device: torch.device) -> Device:
        if device.type != "cuda":
            return Device(device.type)
        properties = torch.cuda.get_device_properties(device)
        torch_compat.bind_cuda(device.index or 0)
        arch = properties.major * 10 + properties.minor
        built = getattr(torch.backends.cuda, "is_flash_attention_available", lambda: False)()
        memory = properties.total_memory
        if torch.version.hip:
            return Device("rocm", device.index, properties.name, has_flash=built, memory=memory)
        return Device(
            "nvidia",
            device.index,
            properties.name,
            arch,
            has_flash=built and arch >= 80,
            prefers_cudnn=arch // 10 in (9, 10) and _prefers_cudnn(device),
            processors=properties.multi_processor_count,
            is_cuda=True,
            driver_cuda=(driver.newest_cuda() or [None])[0],
            memory=memory,
        )

    def device(self, device: torch.device) -> Device:
        if device not in self._devices:
            self._devices[device] = self._examine(device)
        return self._devices[device]

    def main_device(self) -> Device:
        return self.device(main_torch_device())

    def signature_of(self, call: Call) -> Signature:
        return describe(call, self.device(call.q.device))

    def peak_vram(self) -> int | None:
        """Returns the most bytes in torch's tensors since anyone reset the counter."""
        with contextlib.suppress(AttributeError, RuntimeError):
            return int(_gpu_in_use().max_memory_allocated())
        return None

    def allocated_vram(self) -> int:
        """Returns the bytes that are in torch's tensors now."""
        with contextlib.suppress(AttributeError, RuntimeError):
            return int(_gpu_in_use().memory_allocated())
        return 0

    def vram(self) -> Vram | None:
        """Returns the size of the GPU in use, and how much of it is not torch's."""
        with contextlib.suppress(AttributeError, RuntimeError):
            free, total = _gpu_in_use().mem_get_info()
            return Vram(total, total - free - _gpu_in_use().memory_reserved())
        return None


def main_torch_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
