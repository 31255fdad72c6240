"""What kind of device a tensor lies on. Tests subclass this to describe GPUs that we lack."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch

from ...kernels.call import Call
from ...kernels.signature import Device, Signature
from ..system import driver
from .describe import describe


def _prefers_cudnn(device: torch.device) -> bool:
    """torch ranks its kernels for the GPU when it first has to choose one."""
    with contextlib.suppress(AttributeError, RuntimeError):
        x = torch.empty(1, 1, 8, 8, dtype=torch.float16, device=device)
        torch._fused_sdp_choice(x, x, x)
        first = torch._C._get_sdp_priority_order()[0]
        return bool(first == torch.nn.attention.SDPBackend.CUDNN_ATTENTION.value)
    return False


class Vram(NamedTuple):
    """In bytes."""

    total: int
    outside_torch: int  # other programs, the desktop, and weights under ComfyUI's dynamic VRAM


def _gpu_in_use() -> Any:
    """torch's module for it. Asking must not be what starts the GPU."""
    return next((module for module in (torch.cuda, torch.xpu) if module.is_initialized()), None)


class Hardware:
    def __init__(self) -> None:
        self._devices: dict[torch.device, Device] = {}

    def _examine(self, device: torch.device) -> Device:
        if device.type != "cuda":
            return Device(device.type)
        properties = torch.cuda.get_device_properties(device)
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
        """The most bytes in torch's tensors since anyone reset the counter, if it counts."""
        with contextlib.suppress(AttributeError, RuntimeError):
            return int(_gpu_in_use().max_memory_allocated())
        return None

    def vram(self) -> Vram | None:
        with contextlib.suppress(AttributeError, RuntimeError):
            free, total = _gpu_in_use().mem_get_info()
            return Vram(total, total - free - _gpu_in_use().memory_reserved())
        return None


def main_torch_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
