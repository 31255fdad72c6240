"""The malloc graph, on a stand-in. The real one is in gpu/test_malloc_graph.py."""

import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from attention_router.runtime.calls.scope import Scope
from attention_router.runtime.comfy import failures, memory
from attention_router.runtime.comfy.graph import Graph
from support import calls


@pytest.mark.parametrize(("earlier", "bounds"), [(256, (1280, 1280)), (2000, (1280, 2000))])
def test_the_peak_includes_the_graphs_memory_also_once_the_graph_is_gone(
    monkeypatch, earlier, bounds
):
    graphs = {threading.get_ident(): SimpleNamespace(peak_used=1024)}
    monkeypatch.setitem(sys.modules, "comfy.model_prefetch", SimpleNamespace(MALLOC_GRAPHS=graphs))
    peak = memory.PeakVram(SimpleNamespace(peak_vram=lambda: earlier, allocated_vram=lambda: 256))
    peak.read()
    graphs.clear()
    peak.read()
    assert (peak.least, peak.most) == bounds


@pytest.mark.parametrize("behind", [None, torch.cuda.OutOfMemoryError("CUDA out of memory")])
def test_the_graphs_error_gets_the_flag_that_turns_it_off(behind):
    error = RuntimeError("aimdo memory compile error")
    error.__context__ = behind
    graph = Graph({"3": {"class_type": "Sampler", "inputs": {"length": 81}}}, {})
    finding = failures.explain(calls.router(), Scope("3", "Sampler"), graph, error)
    assert finding.severity == "error"
    assert "--disable-comfy-compiler" in str(finding.fix) and "length" in str(finding.fix)
