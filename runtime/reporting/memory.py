"""Each node's peak VRAM in a run."""

from __future__ import annotations

from typing import Any

from ...kernels.signature import Device
from ...messages.message import Text, say
from ..routing.ledger.run import Bound, Run
from ..system.findings import size_text


def _size(peak: int, bound: Bound) -> Text:
    if bound == "at most":
        return say("memory.at_most", size=size_text(peak))
    return say("memory.at_least", size=size_text(peak)) if bound == "at least" else size_text(peak)


def of_run(run: Run, device: Device) -> dict[str, Any]:
    """In bytes, the highest first. It asks the GPU nothing, since a prompt may be using it.

    A node that stayed under an earlier peak is left out: only that earlier peak is known.
    """
    names = list(run.nodes)
    nodes: list[dict[str, Any]] = []
    for name in names:
        peak, bound = run.peak_vram([name])
        if peak and bound != "at most":
            figures = {"peak": peak, "bound": bound, "size": _size(peak, bound)}
            nodes.append({"node_id": name, "node": run.label_of(name), **figures})
    nodes.sort(key=lambda node: -node["peak"])
    peak, bound = run.peak_vram(names)
    summary: Text = ""
    if peak and nodes and nodes[0]["peak"] == peak:
        summary = say("memory.peak", size=_size(peak, bound), node=nodes[0]["node"])
    elif peak:
        summary = say("memory.peak_of_run", size=_size(peak, bound))
    return {"summary": summary, "total": device.memory or None, "nodes": nodes}
