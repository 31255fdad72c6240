"""Self-tests every backend for the doctor command, which keeps torch out of its own process."""

from __future__ import annotations

from typing import Any

from ..calls.describe import describe_device, main_device
from ..guards import verdicts as backends
from ..system.process import answer
from ..system.storage import Cache
from . import live_report


def main(_job: dict[str, Any]) -> None:
    Cache.read_only = True
    backends.self_test_all(describe_device(main_device()))
    answer(live_report.collect(wait_for_gpu=False))
