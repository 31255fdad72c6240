"""Attention Backend Select. It only passes its value on: the router follows its wire."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..runtime import api
from ..runtime.calls.sparse_options import LEAST_BUDGET, USUAL_OPTIONS
from ..runtime.hooks.comfy import widgets
from ..runtime.system.names import BACKENDS, ON_UNSUPPORTED, SELECTOR_ID

VALUE_TIP = "Anything: a model, CLIP, VAE or image. It comes out unchanged."


def _any_type_sockets() -> tuple[Any, Any]:
    try:
        template = io.MatchType.Template("value")
        sockets = (
            io.MatchType.Input("value", template=template, tooltip=VALUE_TIP),
            io.MatchType.Output(template=template, display_name="value", tooltip=VALUE_TIP),
        )
        sockets[0].as_dict()
    except (AttributeError, TypeError):  # older releases have an unfinished MatchType
        return io.AnyType.Input("value", tooltip=VALUE_TIP), io.AnyType.Output(display_name="value")
    return sockets


def _percent(name: str, default: float, tooltip: str, least: float = 0.0) -> Any:
    return io.Float.Input(
        name, default=default, min=least, max=1.0, step=0.01, optional=True, tooltip=tooltip
    )


class AttentionBackendSelect(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        value_in, value_out = _any_type_sockets()
        return io.Schema(
            node_id=SELECTOR_ID,
            display_name="Attention Backend Select",
            category="attention router",
            not_idempotent=True,  # so its id is in the cache key, and what we remember names it
            description="Chooses the attention backend for the nodes that it feeds.",
            inputs=[
                value_in,
                io.Combo.Input(
                    "backend",
                    options=list(BACKENDS),
                    default="auto",
                    tooltip="auto: an 8-bit kernel such as Sage where it is safe and quick. "
                    "fastest: measured on your GPU. sparse: quicker on long video, and less exact. "
                    "sdpa: PyTorch's exact attention. comfy: ComfyUI's own choice.",
                ),
                io.Combo.Input(
                    "on_unsupported",
                    options=list(ON_UNSUPPORTED),
                    default="fallback",
                    tooltip="Where the backend cannot run a call: fall back to exact "
                    "attention, or stop and say why.",
                ),
                _percent(
                    "start_percent", 0.0, "Sampling steps before this share of the run are exact."
                ),
                _percent(
                    "end_percent", 1.0, "Sampling steps from this share of the run on are exact."
                ),
                _percent(
                    "error_budget",
                    USUAL_OPTIONS.error_budget,
                    "For sparse: the error that each layer may have. More is quicker.",
                    LEAST_BUDGET,
                ),
                _percent(
                    "keep",
                    USUAL_OPTIONS.keep,
                    "For sparse: a fixed share of the work to do. With 0, error_budget decides.",
                ),
                _percent(
                    "dense_percent",
                    USUAL_OPTIONS.dense_percent,
                    "For sparse: this first share of the steps runs as under auto.",
                ),
            ],
            outputs=[value_out],
        )

    @classmethod
    def execute(cls, value: Any, **given: Any) -> Any:
        widgets.parse_choice(given, "")  # a bad value fails here, not in the node that it governs
        nodes = api.current().hooks.nodes
        nodes.reporting_faults(nodes.note_widgets, given)
        return io.NodeOutput(value)
