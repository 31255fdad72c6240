"""Self-tests every backend for the doctor command, which keeps torch out of its own process."""

from __future__ import annotations

from typing import Any

from . import backends, live_report
from .doctor.process import answer
from .signature import describe_device, main_device
from .storage import Cache


def main(_job: dict[str, Any]) -> None:
    Cache.read_only = True
    backends.self_test_all(describe_device(main_device()))
    answer(live_report.collect(wait_for_gpu=False))
