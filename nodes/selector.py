"""Attention Backend Select. It only passes its value on: the router follows its wire."""

from __future__ import annotations

from typing import Any

from ..runtime.calls.choice import LEAST_BUDGET, LEVELS, USUAL_OPTIONS
from ..runtime.system.settings import BACKENDS, ON_UNSUPPORTED, SELECTOR_ID, SELECTOR_TITLE
from .base import io
from .plain_selector import check_and_note

VALUE_TIP = "Usually a model, but also a guider, CLIP, VAE or image. It comes out unchanged."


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
    """Chooses the backend for the nodes that it feeds."""

    @classmethod
    def define_schema(cls) -> Any:
        budgets = {name: level.error_budget for name, level in LEVELS.items()}
        value_in, value_out = _any_type_sockets()
        return io.Schema(
            node_id=SELECTOR_ID,
            display_name=SELECTOR_TITLE,
            category="attention router",
            not_idempotent=True,  # so its id is in the cache key, and what we remember names it
            description="Gives one model its own kind of attention. You do not need it for speed.",
            inputs=[
                value_in,
                io.Combo.Input(
                    "backend",
                    options=list(BACKENDS),
                    default="auto",
                    tooltip="auto suits nearly everyone. Try fastest for a little more speed, and "
                    "sparse for long video. sdpa is exact. Right-click to list every backend.",
                ),
                io.Combo.Input(
                    "on_unsupported",
                    options=list(ON_UNSUPPORTED),
                    default="fallback",
                    tooltip="Where the backend cannot be used: keep going with exact "
                    "attention, or stop and say why.",
                ),
                _percent(
                    "start_percent",
                    0.0,
                    "Steps before this point stay exact. 0.2 is the first fifth.",
                ),
                _percent(
                    "end_percent",
                    1.0,
                    "Steps from this point on stay exact. 0.8 is the last fifth.",
                ),
                _percent(
                    "error_budget",
                    USUAL_OPTIONS.error_budget,
                    "For sparse: higher is quicker. {careful} is careful, {balanced} balanced and "
                    "{fast} fast. Lower it if the picture suffers.".format(**budgets),
                    LEAST_BUDGET,
                ),
                _percent(
                    "keep",
                    USUAL_OPTIONS.keep,
                    "For sparse: leave it at 0, or give a fixed share of the work to do.",
                ),
                _percent(
                    "dense_percent",
                    USUAL_OPTIONS.dense_percent,
                    "For sparse: nothing is skipped in this first share of the steps. Even at 0, "
                    "they get a tighter error_budget. 0.2 is careful.",
                ),
            ],
            outputs=[value_out],
        )

    @classmethod
    def execute(cls, value: Any, **given: Any) -> Any:
        check_and_note(given)
        return io.NodeOutput(value)
