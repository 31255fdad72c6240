"""Flags that the repair kernel raises, in pinned memory so that no call waits for the GPU."""

from __future__ import annotations

import threading
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.base import Kernel
from ...kernels.signature import Signature
from ..system.findings import Finding, note
from . import demotions

SLOTS = 512
NON_FINITE = "it made a NaN or an infinity from finite inputs"


class _Slot(NamedTuple):
    kernel: Kernel
    call: Signature
    flags: Tensor


# One table for the life of the process: a captured CUDA graph keeps writing to its slot.
_table: Tensor | None = None
_slots: dict[tuple[object, ...], _Slot] = {}
_lock = threading.Lock()


def slot_for(kernel: Kernel, call: Signature) -> Tensor | None:
    global _table
    key = (kernel.name, call.shape_class)
    with _lock:
        if key not in _slots:
            if len(_slots) == SLOTS or (_table is None and call.capturing):
                return None
            with torch.inference_mode(False):
                if _table is None:
                    pinned = torch.cuda.is_available()
                    _table = torch.zeros(
                        SLOTS, 4, dtype=torch.int32, device="cpu", pin_memory=pinned
                    )
                _slots[key] = _Slot(kernel, call, _table[len(_slots)])
        return _slots[key].flags


def blame_upstream(call: Signature) -> None:
    summary = (
        f"Attention received inputs that already give NaN or infinity ({call}). The fault is "
        "upstream of attention, so no backend was demoted. Expect a black or noisy result."
    )
    fix = "Check the model file and LoRAs, and try bf16 or fp32 in place of fp16 or fp8."
    note(Finding("non-finite-inputs", "warning", summary, fix))


def collect(device_index: int | None = None) -> None:
    """Act on raised flags. Waiting for the GPU first makes the moment of demotion repeatable."""
    slots = [
        slot for slot in list(_slots.values()) if device_index in (None, slot.call.device.index)
    ]
    if slots and torch.cuda.is_initialized():
        if torch.cuda.is_current_stream_capturing():
            return
        for index in {slot.call.device.index for slot in slots}:
            torch.cuda.current_stream(index).synchronize()
    for kernel, call, flags in slots:
        repaired, upstream, *_ = flags.tolist()
        if upstream:
            blame_upstream(call)
        elif repaired:
            demotions.demote(kernel, call, NON_FINITE, by_data=True)
        if repaired or upstream:
            flags.zero_()
