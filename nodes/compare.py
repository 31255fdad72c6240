"""The node Attention Compare."""

from __future__ import annotations

import json
from typing import Any

from ..messages.message import Text, in_every_language, said_by
from ..runtime import api
from ..runtime.comfy import host
from ..runtime.system.settings import COMPARE_ID
from ..runtime.trials import metrics
from .base import io, progress_bar, torch_device


def _show_failure(cause: Text) -> None:
    """Replaces the figures on the node, since one that fails has no result to show."""
    router, shown = api.current().router, {"content": {"has_failed": True}, "sentence": cause}
    place = {"prompt_id": router.ledger.current.prompt_id, "node": router.scope.node_id}
    output = {"attention_router": [in_every_language(shown)]}
    host.send("attention_router.failed", {**place, "output": output})


class AttentionCompare(io.ComfyNode):
    """Measures a picture or a video against a reference."""

    @classmethod
    def define_schema(cls) -> Any:
        sound_tip = "Wire in both sounds, or neither."
        return io.Schema(
            node_id=COMPARE_ID,
            display_name="Attention Compare",
            category="attention router",
            description="Shows how close two pictures or videos are, and where they differ.",
            inputs=[
                io.Image.Input("reference", tooltip="Made with exact attention."),
                io.Image.Input(
                    "candidate", tooltip="The same seed, with the setting to be judged."
                ),
                io.Audio.Input("reference_audio", optional=True, tooltip=sound_tip),
                io.Audio.Input("candidate_audio", optional=True, tooltip=sound_tip),
            ],
            outputs=[
                io.Image.Output(
                    "images", display_name="images", tooltip="The two beside their difference."
                ),
                io.String.Output("report", display_name="report", tooltip="The result in words."),
                io.String.Output("json", display_name="json", tooltip="The result as JSON."),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls,
        reference: Any,
        candidate: Any,
        reference_audio: Any = None,
        candidate_audio: Any = None,
    ) -> Any:
        images, sounds = (reference, candidate), (reference_audio, candidate_audio)
        try:
            sheet, found, sentence = metrics.compare(images, sounds, torch_device(), progress_bar())
        except Exception as error:
            _show_failure(said_by(error))
            raise
        picture = metrics.thumbnail(sheet[found["worst_frame"]])
        for_page = in_every_language({"content": found, "sentence": sentence, "picture": picture})
        ui = {"text": [str(sentence)], "attention_router": [for_page]}
        return io.NodeOutput(sheet, str(sentence), json.dumps(found, indent=2), ui=ui)
