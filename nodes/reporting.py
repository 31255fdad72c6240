"""What the two nodes that show a report have in common."""

from __future__ import annotations

import json
from typing import Any

from comfy_api.latest import io

from ..messages.message import in_words


class ReportingNode(io.ComfyNode):
    @staticmethod
    def schema(node_id: str, title: str, description: str, *inputs: Any) -> Any:
        after = "Wire in a late output, such as the decoded image, so that this node runs after it."
        return io.Schema(
            node_id=node_id,
            display_name=title,
            category="attention router",
            description=description,
            inputs=[io.AnyType.Input("after", optional=True, tooltip=after), *inputs],
            outputs=[
                io.String.Output(
                    "report", display_name="report", tooltip="The report as Markdown."
                ),
                io.String.Output("json", display_name="json", tooltip="The report as JSON."),
            ],
            is_output_node=True,
        )

    @staticmethod
    def output(markdown: str, content: dict[str, Any], for_page: dict[str, Any]) -> Any:
        ui = {"text": [markdown], "attention_router": [for_page]}
        return io.NodeOutput(markdown, json.dumps(in_words(content), indent=2), ui=ui)
