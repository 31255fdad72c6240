"""What kind of device a tensor lies on. Tests subclass this to describe GPUs that we lack."""

from __future__ import annotations

import contextlib

import torch

from ...kernels.call import Call
from ...kernels.signature import Device, Signature
from .describe import describe


def _prefers_cudnn(device: torch.device) -> bool:
    """torch ranks its kernels for the GPU when it first has to choose one."""
    with contextlib.suppress(AttributeError, RuntimeError):
        x = torch.empty(1, 1, 8, 8, dtype=torch.float16, device=device)
        torch._fused_sdp_choice(x, x, x)
        first = torch._C._get_sdp_priority_order()[0]
        return bool(first == torch.nn.attention.SDPBackend.CUDNN_ATTENTION.value)
    return False


class Hardware:
    def __init__(self) -> None:
        self._devices: dict[torch.device, Device] = {}

    def _examine(self, device: torch.device) -> Device:
        if device.type != "cuda":
            return Device(device.type)
        properties = torch.cuda.get_device_properties(device)
        arch = properties.major * 10 + properties.minor
        built = getattr(torch.backends.cuda, "is_flash_attention_available", lambda: False)()
        if torch.version.hip:
            return Device("rocm", device.index, properties.name, has_flash=built)
        return Device(
            "nvidia",
            device.index,
            properties.name,
            arch,
            has_flash=built and arch >= 80,
            prefers_cudnn=arch // 10 in (9, 10) and _prefers_cudnn(device),
            processors=properties.multi_processor_count,
            is_cuda=True,
        )

    def device(self, device: torch.device) -> Device:
        if device not in self._devices:
            self._devices[device] = self._examine(device)
        return self._devices[device]

    def main_device(self) -> Device:
        return self.device(main_torch_device())

    def signature_of(self, call: Call) -> Signature:
        return describe(call, self.device(call.q.device))


def main_torch_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
