"""The selector in ComfyUI's first node API, so that workflows run if the present one changes."""

from __future__ import annotations

from typing import Any

from ..runtime import api
from ..runtime.calls.choice import selector_source
from ..runtime.comfy import selectors
from ..runtime.system.settings import BACKENDS, ON_UNSUPPORTED


def check_and_note(widgets: dict[str, Any]) -> None:
    """Does a selector's work. A bad value fails here, and not in the node that it governs."""
    selectors.parse_choice(widgets, selector_source(""))
    nodes = api.current().hooks.nodes
    nodes.patches.safely(nodes.note_widgets, widgets)


class PlainSelector:
    """Has the selector's inputs, without their help."""

    RETURN_TYPES, FUNCTION, CATEGORY, NOT_IDEMPOTENT = ("*",), "run", "attention router", True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        """Describes its inputs to ComfyUI."""
        combos = {"backend": (list(BACKENDS),), "on_unsupported": (list(ON_UNSUPPORTED),)}
        shares = {
            name: ("FLOAT", {"default": usual, "min": 0.0, "max": 1.0, "step": 0.01})
            for name, usual in selectors.WIDGETS.items()
            if name not in combos
        }
        return {"required": {"value": ("*",), **combos}, "optional": shares}

    def run(self, value: Any, **widgets: Any) -> tuple[Any]:
        """Passes its value on."""
        check_and_note(widgets)
        return (value,)
