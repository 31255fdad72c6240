"""Self-tests every backend for the doctor command, which keeps torch out of its own process."""

from __future__ import annotations

from typing import Any

from ..lifecycle import Hooks
from ..routing.router import Router
from ..system.home import Home
from ..system.process import answer
from .live_report import Reporter


def main(_job: dict[str, Any]) -> None:
    reporter = Reporter(Hooks(Router(Home(read_only=True))))
    reporter.self_test_all(lambda text: answer({"progress": text}))
    answer(reporter.live_part(wait_for_gpu=False))
