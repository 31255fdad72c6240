"""What the nodes have in common: ComfyUI's node API, its progress bar, and showing a report."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from ..messages.message import in_every_language, in_words
from ..runtime.calls.hardware import main_torch_device
from ..runtime.comfy import host

try:
    from comfy_api.latest import io
except ImportError:  # the numbered name of the same API
    from comfy_api.v0_0_2 import io


def torch_device() -> Any:
    """Returns the device that ComfyUI computes on."""
    return host.TORCH_DEVICE.find(main_torch_device)()


def progress_bar() -> Callable[[int, int], None]:
    """Returns a function that shows how much of the running node's work is done, and of what."""
    bar, show = host.PROGRESS_BAR.find(), host.SHOW_PROGRESS.find()
    return partial(show, bar(1)) if bar and show else lambda *_: None


class ReportingNode(io.ComfyNode):
    """A node that shows a report."""

    @staticmethod
    def schema(node_id: str, title: str, description: str, *inputs: Any) -> Any:
        """Describes such a node, with any inputs of its own."""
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
    def output(markdown: str, content: dict[str, Any]) -> Any:
        """Returns the node's result."""
        ui = {"text": [markdown], "attention_router": [in_every_language({"content": content})]}
        return io.NodeOutput(markdown, json.dumps(in_words(content), indent=2), ui=ui)
