"""Each node's peak VRAM in a run."""

from __future__ import annotations

from typing import Any

from ...kernels.signature import Device
from ...messages.message import say
from ..routing.ledger.run import Run
from ..system.findings import size_text


def of_run(run: Run, device: Device) -> dict[str, Any]:
    """In bytes, the highest first. It asks the GPU nothing, since a prompt may be using it."""
    peaks = {name: node.peak_vram for name, node in list(run.nodes.items()) if node.peak_vram}
    nodes = [
        {"node_id": name, "node": run.label_of(name), "peak": peak, "size": size_text(peak)}
        for name, peak in sorted(peaks.items(), key=lambda each: -each[1])
    ]
    summary = nodes and say("memory.peak", size=nodes[0]["size"], node=nodes[0]["node"])
    return {"summary": summary or "", "total": device.memory or None, "nodes": nodes}
