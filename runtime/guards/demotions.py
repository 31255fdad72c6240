"""Pairings of a backend and a class of shape that went wrong, and are not tried again."""

from __future__ import annotations

from dataclasses import dataclass

from ...kernels.base import Kernel
from ...kernels.signature import Signature
from ..system import plans
from ..system.findings import Finding, brief, log, note, withdraw
from ..system.storage import Cache
from . import fingerprint as identity

MOST_DEMOTIONS = 512
CRASHES = Cache("crashes.json")


@dataclass(frozen=True)
class Demotion:
    backend: str
    call: str
    reason: str
    by_data: bool = False  # the kernel ran, but these values defeated it


_demoted: dict[tuple[object, ...], Demotion] = {}


def _crash_key(kernel: Kernel, call: Signature) -> str:
    return identity.digest(identity.of(kernel, call.device), call.shape_class)


def _crash(entry: object) -> Demotion | None:
    if not isinstance(entry, dict):
        return None
    return Demotion(str(entry.get("backend")), str(entry.get("call")), str(entry.get("reason")))


def find(kernel: Kernel, call: Signature) -> Demotion | None:
    known = _demoted.get((kernel.name, call.shape_class))
    if known or not CRASHES.entries():
        return known
    return _crash(CRASHES.entries().get(_crash_key(kernel, call)))


def demote(kernel: Kernel, call: Signature, reason: str, by_data: bool) -> None:
    key = (kernel.name, call.shape_class)
    if key not in _demoted:
        if len(_demoted) >= MOST_DEMOTIONS:
            _demoted.pop(next(iter(_demoted)), None)
        _demoted[key] = Demotion(kernel.name, str(call), reason, by_data)
        log.warning("Attention Router: %s no longer runs %s: %s", kernel.name, call, reason)
    plans.forget()


def remember_crash(kernel: Kernel, call: Signature, error: BaseException) -> str:
    """Keeps the pairing out of later starts, and returns what to tell the user."""
    reason = f"it ran last before CUDA crashed ({brief(error)})"
    CRASHES.put(
        _crash_key(kernel, call), {"backend": kernel.name, "call": str(call), "reason": reason}
    )
    plans.forget()
    summary = f"CUDA crashed after {kernel.name} ran {call}, and cannot recover in this process."
    fix = f"Restart ComfyUI. From then on {kernel.name} does not get calls of this shape."
    note(Finding("restart-needed", "error", summary, fix, detail=brief(error)))
    return f"{summary} {fix}"


def listed() -> list[Demotion]:
    crashes = (_crash(entry) for entry in list(CRASHES.entries().values()))
    return [*_demoted.values(), *filter(None, crashes)]


def clear() -> None:
    _demoted.clear()
    CRASHES.clear()
    withdraw("non-finite-inputs")
    plans.forget()
