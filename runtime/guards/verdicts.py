"""Each backend's state: whether it loads, and what its self-test found."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any

import torch

from ...kernels import installed
from ...kernels.base import Kernel, Traits
from ...kernels.registry import KERNELS
from ...kernels.signature import Device
from ..system import plans, process
from ..system.findings import brief, log
from ..system.host import HOST
from ..system.storage import Cache
from . import fingerprint as identity

TIME_LIMIT = 180.0  # a first Triton compile under a virus scanner can take minutes
VERDICTS = Cache("self-tests.json")


@dataclass(frozen=True)
class Verdict:
    state: str  # "working", "broken" or "unverified"
    detail: str
    traits: Traits = field(default_factory=Traits)


_running: dict[str, threading.Thread] = {}
_lock = threading.Lock()
# Each child holds a CUDA context of its own, so only a few run at once.
_children = threading.Semaphore(max(1, min(4, (os.cpu_count() or 1) // 4)))


def is_installed(kernel: Kernel) -> bool:
    return any(installed.location(package) for package in kernel.packages)


@cache
def load_problem(kernel: Kernel) -> str | None:
    if not is_installed(kernel):
        return f"{kernel.packages[0]} is not installed"
    try:
        kernel.load()
    except Exception as error:
        return f"{kernel.packages[0]} does not load ({brief(error)})"
    return None


def _stored(key: str) -> Verdict | None:
    entry = VERDICTS.entries().get(key)
    try:
        return (
            entry and Verdict(str(entry["state"]), str(entry["detail"]), Traits(**entry["traits"]))
        ) or None
    except (KeyError, TypeError):
        return None


def _run_child(kernel: Kernel, device: Device) -> tuple[Verdict, bool]:
    """The verdict, and whether it holds for later starts."""
    job = {
        # ComfyUI names the pack after its path, so the child finds our own modules relatively.
        "module": type(kernel).__module__.replace(
            Kernel.__module__.removesuffix("base"), "...kernels."
        ),
        "class": type(kernel).__name__,
        "device": f"cuda:{device.index}" if torch.cuda.is_available() else "cpu",
    }
    with _children:
        outcome = process.run_job("self-test", job, TIME_LIMIT)
    answer = outcome.answers[-1] if outcome.answers else {}
    if "verdict" not in answer:
        # A child that died before it reached the kernel says nothing about the kernel.
        reached = bool(answer)
        return Verdict(
            "broken" if reached else "unverified", f"its process {outcome.ending}"
        ), reached
    found = answer["verdict"]
    return Verdict(found["state"], found["detail"], Traits(**found["traits"])), answer["lasting"]


def _self_test(kernel: Kernel, device: Device, key: str) -> None:
    try:
        result, lasting = _run_child(kernel, device)
    except Exception as error:
        result, lasting = Verdict("unverified", brief(error)), False
    VERDICTS.put(key, asdict(result), keep=lasting)
    if result.state != "working":
        log.warning("Attention Router: %s is not used: %s", kernel.name, result.detail)


def _start(kernel: Kernel, device: Device) -> tuple[str, threading.Thread | None]:
    key = identity.of(kernel, device)
    with _lock:
        if _stored(key):
            return key, None
        if key not in _running or not _running[key].is_alive():
            _running[key] = threading.Thread(
                target=_self_test, args=(kernel, device, key), daemon=True
            )
            _running[key].start()
        return key, _running[key]


def testable(kernel: Kernel, device: Device) -> bool:
    return device.is_nvidia and not load_problem(kernel) and not kernel.device_refusals(device)


def start_self_tests(kernels: Iterable[Kernel], device: Device) -> None:
    for kernel in kernels:
        if testable(kernel, device):
            _start(kernel, device)


def verdict(kernel: Kernel, device: Device, wait: bool) -> Verdict | None:
    """Waiting, rather than routing elsewhere meanwhile, gives the same pixels cached or not."""
    known = _stored(identity.of(kernel, device))
    if known or not wait:
        return known
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # the child needs room on the same GPU
    key, thread = _start(kernel, device)
    HOST.show_progress(f"Self-testing {kernel.name} (once for this install)")
    while thread and thread.is_alive():
        HOST.raise_if_cancelled()
        thread.join(0.05)
    return _stored(key) or verdict(kernel, device, wait)


def self_test_all(device: Device) -> None:
    start_self_tests(KERNELS.values(), device)
    for kernel in list(KERNELS.values()):
        if testable(kernel, device):
            verdict(kernel, device, wait=True)


def forget_verdicts() -> None:
    VERDICTS.clear()
    load_problem.cache_clear()
    plans.forget()


def _state(kernel: Kernel, device: Device) -> tuple[str, str]:
    if problem := load_problem(kernel):
        return "broken" if is_installed(kernel) else "absent", problem
    if not device.is_nvidia:
        return "unverified", "installed, but there is no NVIDIA GPU"
    if reasons := kernel.device_refusals(device):
        return "absent", "; ".join(reasons)
    if known := verdict(kernel, device, wait=False):
        return known.state, f"{kernel.load()}; {known.detail}"
    return "unverified", f"{kernel.load()}; it is self-tested before its first use"


def states(device: Device) -> list[dict[str, Any]]:
    native = {
        "name": "sdpa",
        "state": "working",
        "detail": f"torch {torch.__version__}",
        "usable": True,
    }
    rows = [native]
    for kernel in list(KERNELS.values()):
        state, detail = _state(kernel, device)
        usable = device.is_nvidia and state in ("working", "unverified")
        rows.append({"name": kernel.name, "state": state, "detail": detail, "usable": usable})
    return rows
