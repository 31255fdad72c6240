"""Makes one call of xformers in a child process, since on the wrong GPU it ends the process."""

from __future__ import annotations

import importlib
from typing import Any

from ....messages.message import Text
from ...system import process
from ...system.findings import brief, lines
from . import shortage

TIME_LIMIT = 120.0


def main(_job: dict[str, Any]) -> None:
    import torch

    try:
        attend = importlib.import_module("xformers.ops").memory_efficient_attention
        tokens = torch.ones(1, 256, 2, 128, dtype=torch.float16, device="cuda")
        attend(tokens, tokens, tokens).sum().item()
        process.answer({"error": ""})
    except Exception as error:
        process.answer({"error": brief(error)})


def run() -> Text | None:
    """How it failed: empty where it did not, and None where memory or time ran out."""
    outcome = process.run_job("xformers", {}, TIME_LIMIT)
    ending = lines(outcome.output[-300:], outcome.said_of("Python"))
    error: Text = outcome.answers[0]["error"] if outcome.answers else ending
    return None if error and shortage.explains(outcome, error) else error
