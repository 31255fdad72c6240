"""Saves a failing call as a .safetensors file that anyone can replay."""

from __future__ import annotations

import json
from datetime import datetime
from pathlib import Path

import torch
from torch import Tensor

from ...kernels.base import Kernel
from ...kernels.layout import unbroadcast
from ..calls.describe import Arguments, describe
from ..system import paths as folders
from ..system import settings
from ..system.findings import Finding, brief, note
from ..system.storage import FORMAT, write_atomically

MOST_FILES = 8
MOST_BYTES = 2049 * 2**20  # the largest capture_max_mb, and room for the header
HEADER_ROOM = 4096


def _tensors(call: Arguments) -> dict[str, Tensor]:
    tensors = {"q": call.q, "k": call.k, "v": call.v}
    return tensors if call.mask is None else {**tensors, "mask": unbroadcast(call.mask)}


def _size(call: Arguments) -> int:
    return HEADER_ROOM + sum(t.numel() * t.element_size() for t in _tensors(call).values())


def _worst_head(kernel: Kernel, call: Arguments, exact: Tensor) -> Arguments:
    """The batch item and key head on which the kernel is furthest from the exact result."""
    group, item, head = call.q.shape[1] // call.k.shape[1], 0, 0
    try:
        out = kernel.run(call.q, call.k.clone(), call.v, call.mask, call.causal, call.scale)
        missed = torch.linalg.vector_norm(out - exact, dim=(2, 3), dtype=torch.float32)
        item, head = divmod(int(missed.nan_to_num(float("inf")).argmax()), call.q.shape[1])
    except Exception:  # a kernel that raises is as likely to on any head
        item = head = 0
    items, kv = slice(item, item + 1), slice(head // group, head // group + 1)
    heads = slice(kv.start * group, kv.stop * group)
    mask = None if call.mask is None else unbroadcast(call.mask)
    if mask is not None:
        mask = mask[
            items if mask.shape[0] > 1 else slice(1), heads if mask.shape[1] > 1 else slice(1)
        ]
    return call._replace(
        q=call.q[items, heads], k=call.k[items, kv], v=call.v[items, kv], mask=mask
    )


def _write(kernel: Kernel, call: Arguments, reason: str, exact: Tensor) -> Path:
    from safetensors.torch import save as serialise

    folder, limit = folders.home() / "captures", settings.current().capture_max_mb
    if len(list(folder.glob("*.safetensors"))) >= MOST_FILES:
        raise ValueError(f"{folder} already holds {MOST_FILES} captures")
    whole = describe(call)
    if _size(call) > limit * 2**20:
        call = _worst_head(kernel, call, exact)
    if _size(call) > limit * 2**20:
        raise ValueError(f"even one head of it is over capture_max_mb ({limit})")
    metadata = {
        "format": str(FORMAT),
        "options": json.dumps({"causal": call.causal, "scale": call.scale}),
        "backend": f"{kernel.name} {kernel.load()}",
        "reason": reason,
        "call": str(whole),
        "gpu": whole.device.name,
        "torch": str(torch.__version__),
    }
    tensors = {name: t.to("cpu", copy=True).contiguous() for name, t in _tensors(call).items()}
    path = folder / f"{kernel.name}-{datetime.now():%Y%m%d-%H%M%S-%f}.safetensors"
    write_atomically(path, serialise(tensors, metadata))
    return path


def save(kernel: Kernel, call: Arguments, reason: str, exact: Tensor) -> None:
    try:
        path = _write(kernel, call, reason, exact)
    except Exception as error:  # the user's result matters more than its record
        note(Finding("capture-failed", "warning", f"A failing call was not saved: {brief(error)}."))
    else:
        summary = f"A call that {kernel.name} failed on was saved as {path}."
        note(Finding(f"captured:{path.name}", "info", summary, "Attach it to your bug report."))


def load(path: Path, device: torch.device) -> tuple[Arguments, dict[str, str]]:
    """Raises ValueError with the cause where the file is not a captured call."""
    from safetensors import SafetensorError, safe_open

    try:
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"it is larger than the limit of {MOST_BYTES // 2**20} MiB")
        with safe_open(str(path), framework="pt") as file:
            metadata, names = file.metadata() or {}, set(file.keys())
            if "options" not in metadata or not {"q", "k", "v"} <= names:
                raise ValueError("it holds no captured attention call")
            if metadata.get("format") != str(FORMAT):
                raise ValueError(f"its format is {metadata.get('format')!r:.40}, not {FORMAT}")
            q, k, v = (file.get_tensor(name).to(device) for name in "qkv")
            mask = file.get_tensor("mask").to(device) if "mask" in names else None
        options = json.loads(metadata["options"])
        call = Arguments(
            q, k, v, mask, 0.0, options["causal"], options["scale"], q.shape[1] != k.shape[1]
        )
        if problems := describe(call).irregular or (
            () if q.is_floating_point() else ("q holds integers",)
        ):
            raise ValueError("; ".join(problems))
    except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
        raise ValueError(f"{path} cannot be replayed: {error}") from error
    return call, metadata
