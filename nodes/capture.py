"""The node that takes the place of a workflow's outputs in a trial. Users never add it."""

from __future__ import annotations

from typing import Any

from ..runtime import api
from ..runtime.system.settings import CAPTURE_ID
from ..runtime.trials import frame_store
from .base import io, progress_bar, torch_device

LAZY = ("picture", "sound", "fps")


class AttentionTrialCapture(io.ComfyNode):
    """Hands one output of a trial to the search that is running."""

    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id=CAPTURE_ID,
            display_name="Attention Trial Capture",
            category="attention router",
            description="Find the fastest setting uses this. It does nothing in a workflow.",
            inputs=[
                io.String.Input("token"),
                io.Int.Input("number"),
                *(io.AnyType.Input(name, optional=True, lazy=True) for name in LAZY),
            ],
            outputs=[io.String.Output("same_token")],
            is_input_list=True,
            is_output_node=True,
            is_deprecated=True,  # which hides it from the lists of nodes, in every release
        )

    @classmethod
    def check_lazy_status(cls, **given: Any) -> list[str]:
        """Asks for the outputs. ComfyUI calls it once the gate has given the token."""
        return [name for name in LAZY if name in given]

    @classmethod
    def execute(
        cls, token: Any, number: Any, picture: Any = (), sound: Any = (), fps: Any = ()
    ) -> Any:
        clip = frame_store.clip_of(picture, sound, next(iter(fps), None))
        runner = api.current().finder.runner_of(token[0], number[0])
        runner.capture(str(number[0]), clip, torch_device(), progress_bar())
        return io.NodeOutput(token[0])
