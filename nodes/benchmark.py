"""The node Attention Benchmark."""

from __future__ import annotations

from typing import Any

from ..runtime import api, tools
from ..runtime.comfy import host
from ..runtime.reporting import rendering
from .base import ReportingNode, io, progress_bar, torch_device

LAST_WORKFLOW, BUILT_IN = "last workflow", "built-in"


class AttentionBenchmark(ReportingNode):
    """Measures every backend on this GPU."""

    @classmethod
    def define_schema(cls) -> Any:
        shapes = io.Combo.Input(
            "shapes",
            options=[LAST_WORKFLOW, BUILT_IN],
            default=LAST_WORKFLOW,
            optional=True,
            tooltip="The sizes that your last workflow ran, or popular models' (takes minutes).",
        )
        description = "Measures the time, error and memory of every attention backend on your GPU."
        return cls.schema("AttentionBenchmark", "Attention Benchmark", description, shapes)

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> float:
        return float("nan")  # the last workflow is not among its inputs

    @classmethod
    def execute(cls, after: Any = None, shapes: str = LAST_WORKFLOW) -> Any:
        router, device = api.current().router, torch_device()
        chosen = router.last_run.shapes() if shapes == LAST_WORKFLOW else []
        chosen = chosen or tools.built_in(device)
        largest = max(s.batch * s.heads * max(s.q_len, s.kv_len) * s.head_dim for s in chosen)
        if free_memory := host.FREE_MEMORY.find():
            free_memory(largest * 2 * 8, device)  # the inputs, copies and scratch, at two bytes
        content = tools.benchmark(router, chosen, device, progress_bar())
        return cls.output(rendering.benchmark(content, rendering.Markdown()), content)
