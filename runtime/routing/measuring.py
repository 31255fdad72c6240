"""Meets the policy's need for timings: races the contenders, and deals with those that fail."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ...kernels.backends import sdpa
from ...kernels.call import Call, Runner
from ..calls.errors import RestartNeeded, is_out_of_memory, is_sticky
from ..guards.guard import BadResult
from ..guards.watch import Watch
from ..system import retries
from ..system.findings import Finding, brief, log
from . import unmasking
from .ledger import Count
from .request import split_contender
from .tuner import Contender, Race, Result

if TYPE_CHECKING:
    from .planner import Planner


class Trouble(NamedTuple):
    reason: str
    retry_at: float


def _unmasked(attend: Runner, last: unmasking.LastMask, call: Call) -> Tensor:
    return unmasking.attend_visible(attend, call, unmasking.visible_keys(call, last) or [], None)


def _contender(planner: Planner, contender: str) -> Contender:
    name, unmasked = split_contender(contender)
    if unmasked:
        inner = _contender(replace(planner, signature=planner.signature.without_mask()), name)
        return replace(inner, run=partial(_unmasked, inner.run, unmasking.LastMask()))
    if name == "sdpa":
        return Contender(sdpa.prepare(planner.signature, planner.layout))
    guard = planner.guard(planner.router.kernels[name], Count())
    return Contender(partial(guard.compute, watch=Watch()), is_checked=guard.scans)


def _passing_errors(planner: Planner, result: Result) -> list[Exception]:
    """Demotes the kernels whose errors would come again."""
    safety, passing = planner.router.safety, []
    for contender, error in result.errors.items():
        name, unmasked = split_contender(contender)
        signature = planner.signature.without_mask() if unmasked else planner.signature
        kernel = planner.router.kernels.get(name)
        if is_sticky(error):  # the first in order is the cause, since each run ends with a wait
            crashes = safety.crashes
            told = crashes.blame(kernel, signature, error) if kernel else crashes.suspect([], error)
            raise RestartNeeded(told) from error
        if kernel is None or is_out_of_memory(error) or isinstance(error, BadResult):
            passing.append(error)
        else:
            safety.demotions.add(kernel, signature, f"it raised {brief(error)}")
    return passing


def measure(planner: Planner, call: Call, contenders: tuple[str, ...]) -> Trouble | None:
    """Afterwards each contender has a time or a demotion, unless there was trouble."""
    router, signature = planner.router, planner.signature
    key, finding = signature.shape_class, f"not-timed:{signature}"
    if not retries.has_come(due := router.timing_retries.due_at(key)):
        return Trouble("timing failed a moment ago, and will be retried", due)
    with router.timing_lock:  # two races at once would time each other
        router.timings.store.read_again()
        known = router.timings.of(signature)
        missing = [name for name in contenders if name not in known]
        if not missing:
            return None
        anchors = sorted((name for name in contenders if name in known), key=known.__getitem__)
        entrants = {name: _contender(planner, name) for name in (*anchors[:1], *missing)}
        device = call.q.device if call.q.is_cuda else -1
        with router.host.unrecorded(), torch.cuda.device(device):
            result = Race(router.host, signature, entrants).run(call)
        passing = _passing_errors(planner, result)
        if next(iter(entrants)) in result.ms:  # without the anchor, the rest cannot be compared
            router.timings.add(signature, result.ms)
            log.debug("Attention Router: milliseconds on a sample of %s: %s", signature, result.ms)
    if not passing:
        router.findings.withdraw(finding)
        return None
    router.timing_retries.failed(key)
    cause = "the GPU was out of memory" if is_out_of_memory(passing[0]) else brief(passing[0])
    summary = f"Not every backend could be timed on {signature}: {cause}."
    router.findings.note(Finding(finding, "warning", summary, "It is tried again by itself."))
    return Trouble(f"it could not be timed ({cause})", router.timing_retries.due_at(key))
