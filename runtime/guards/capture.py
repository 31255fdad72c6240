"""Saves a failing call as a .safetensors file that anyone can replay."""

from __future__ import annotations

import json
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.call import Call
from ...kernels.contract import Kernel
from ...kernels.layout import unbroadcast
from ...kernels.segments import Cuts, Segments, segments_of
from ...kernels.signature import Device, Signature
from ...kernels.slicing import part_of
from ...messages.message import Text, say
from ..calls.describe import describe
from ..system.findings import Finding, brief
from ..system.storage import FORMAT, Home, write_atomically

MOST_FILES = 8
MOST_BYTES = 2049 * 2**20  # the largest capture_max_mb, and room for the header
HEADER_ROOM = 4096
OFFSETS = ("cu_seqlens_q", "cu_seqlens_k")


class FailedCall(NamedTuple):
    """A call that a kernel got wrong, with the result that replaced it."""

    kernel: Kernel
    signature: Signature
    call: Call
    reason: Text
    exact: Tensor


def _tensors(call: Call) -> dict[str, Tensor]:
    tensors, bias = {"q": call.q, "k": call.k, "v": call.v}, call.mask.tensor
    if segments := segments_of(call):
        return tensors | dict(zip(OFFSETS, (segments.q.offsets, segments.k.offsets), strict=True))
    return tensors if bias is None else {**tensors, "mask": unbroadcast(bias)}


def _size(call: Call) -> int:
    return HEADER_ROOM + sum(each.nbytes for each in _tensors(call).values())


def _worst_head(failure: FailedCall) -> Call:
    """Cuts out the batch item and key head on which the kernel is furthest from exact."""
    kernel, signature, call, _, exact = failure
    try:
        out = kernel.prepare(signature)(call.replace(k=call.k.clone()))
        missed = torch.linalg.vector_norm(out - exact, dim=(2, 3), dtype=torch.float32)
        item, head = divmod(int(missed.nan_to_num(float("inf")).argmax()), signature.heads)
    except Exception:  # a kernel that raises is as likely to on any head
        item = head = 0
    kv_head = head // (signature.heads // signature.kv_heads)
    return part_of(call, slice(item, item + 1), slice(kv_head, kv_head + 1))


def _write(failure: FailedCall, folder: Path, limit: int) -> Path:
    from safetensors.torch import save as serialise

    kernel, whole, call, reason, _ = failure
    if len(list(folder.glob("*.safetensors"))) >= MOST_FILES:
        raise ValueError(say("guard.captures_full", folder=folder, most=MOST_FILES))
    if _size(call) > limit * 2**20:
        call = _worst_head(failure)
    if _size(call) > limit * 2**20:
        raise ValueError(say("guard.capture_too_large", limit=limit))
    options = {"causal": call.mask.causal, "scale": call.scale}
    metadata = {
        "format": str(FORMAT),
        "options": json.dumps(options | {"from_end": True} if whole.from_end else options),
        "backend": f"{kernel.name} {kernel.load()}",
        "reason": str(reason),
        "call": str(whole),
        "gpu": whole.device.name,
        "torch": str(torch.__version__),
    }
    tensors = {name: t.to("cpu", copy=True).contiguous() for name, t in _tensors(call).items()}
    path = folder / f"{kernel.name}-{datetime.now():%Y%m%d-%H%M%S-%f}.safetensors"
    write_atomically(path, serialise(tensors, metadata))
    return path


def save(failure: FailedCall, home: Home, most_mb: int) -> None:
    """Writes the call, or its worst head, to the captures folder."""
    try:
        path = _write(failure, home.folder / "captures", most_mb)
        name = failure.kernel.name
        found = Finding.of("guard.captured", "info", "captured", path.name, backend=name, path=path)
    except Exception as error:  # the user's result matters more than its record
        found = Finding.of("guard.capture_failed", "warning", "capture-failed", error=brief(error))
    home.findings.note(found)


def _segments(call: Call, offsets: list[Tensor], from_end: bool) -> Segments:
    if len(call.q) != 1 or not all(x.ndim == 1 and len(x) == len(offsets[0]) > 1 for x in offsets):
        raise ValueError("its offsets do not fit its inputs")
    offsets = [each.int() for each in offsets]
    if torch.equal(*offsets):
        offsets = [offsets[0]] * 2
    q, k = (
        Cuts(side, each, tensor.shape[2], max(1, int(each.diff().max())))
        for side, each, tensor in zip("qk", offsets, call.qkv, strict=False)
    )
    segments = Segments(q, k, call.mask.causal, from_end)
    segments.bounds()
    return segments


def load(path: Path, device: torch.device) -> tuple[Call, dict[str, str]]:
    """Reads a captured call, or raises ValueError with the cause."""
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
            offsets = [file.get_tensor(name).to(device) for name in OFFSETS if name in names]
        options = json.loads(metadata["options"])
        causal, grouped = options["causal"], q.shape[1] != k.shape[1]
        call = Call(q, k, v, mask, 0.0, causal, scale=options["scale"], enable_gqa=grouped)
        if problems := describe(call, Device(device.type)).irregular:
            raise ValueError("; ".join(map(str, problems)))
        if len(offsets) == 2:
            call = call.replace(mask=_segments(call, offsets, options.get("from_end") is True))
        if q.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise ValueError(f"q holds {q.dtype}, which attention does not take")
    except (OSError, ValueError, LookupError, TypeError, RecursionError, SafetensorError) as error:
        raise ValueError(f"{path} cannot be replayed: {error}") from error
    return call, metadata
