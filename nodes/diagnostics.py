"""The node Attention Diagnostics."""

from __future__ import annotations

from typing import Any

from ..runtime import api
from ..runtime.reporting import rendering
from .base import ReportingNode


class AttentionDiagnostics(ReportingNode):
    """Shows the report on a node."""

    @classmethod
    def define_schema(cls) -> Any:
        description = (
            "Shows what is wrong with this install and its fix, and which attention ran and why."
        )
        return cls.schema("AttentionDiagnostics", "Attention Diagnostics", description)

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> float:
        return float("nan")  # never cached

    @classmethod
    def execute(cls, after: Any = None) -> Any:
        content = api.current().reporter.report(wait_for_gpu=True)
        return cls.output(rendering.report(content, rendering.Markdown()), content)
