"""Races candidates, stores their times, and deals with those that fail."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from ....kernels.call import Call
from ....kernels.segments import segments_of
from ....messages.message import Text, say
from ...calls.errors import RestartNeeded, is_out_of_memory, is_sticky
from ...guards.outcomes import raised
from ...system import retries
from ...system.findings import Finding, brief, log
from ..assembly import Assembly
from ..request import Candidate
from .race import Race, Result, SpoiltSample


class Trouble(NamedTuple):
    reason: Text
    retry_at: float


def race(assembly: Assembly, call: Call, candidates: Iterable[Candidate]) -> Result:
    """It bars the kernels whose errors would come again. The errors that remain may pass."""
    state, signature = assembly.state, assembly.signature
    safety, contenders = state.safety, {each: assembly.contender(each) for each in candidates}
    if segments := segments_of(call):
        segments.bounds()  # bad offsets would time an empty call
    is_shared = safety.verdicts.is_testing()  # that child runs kernels on this GPU too
    with state.host.unrecorded(), torch.cuda.device(call.q.device if call.q.is_cuda else -1):
        result = Race(state.host, signature, contenders).run(call)
    result.is_doubtful |= is_shared or safety.verdicts.is_testing()
    for candidate, error in list(result.errors.items()):
        kernel = state.kernels.get(candidate.kernel)
        if is_sticky(error):  # the first in order is the cause, since each run ends with a wait
            crashes = safety.crashes
            told = crashes.blame(kernel, signature, error) if kernel else crashes.suspect([], error)
            raise RestartNeeded(told) from error
        if kernel and not (is_out_of_memory(error) or isinstance(error, SpoiltSample)):
            safety.demotions.bar(kernel, signature, raised(error))
            del result.errors[candidate]
    log.debug("Attention Router: milliseconds for %s: %s", signature, result.ms)
    return result


def measure(assembly: Assembly, call: Call, candidates: tuple[Candidate, ...]) -> Trouble | None:
    """Afterwards each candidate has a time or a demotion, unless there was trouble."""
    state, timings, signature = assembly.state, assembly.state.timings, assembly.signature
    key, finding = signature.shape_class, f"not-timed:{signature}"
    if not retries.has_come(due := timings.retries.due_at(key)):
        return Trouble(say("timing.resting"), due)
    with timings.lock:
        timings.store.read_again()
        known = timings.of(signature)
        missing = [each for each in candidates if each not in known]
        if not missing:
            return None
        anchors = sorted((each for each in candidates if each in known), key=known.__getitem__)
        entrants = [*anchors[:1], *missing]
        result = race(assembly, call, entrants)
        if entrants[0] in result.ms:  # without the anchor, the rest cannot be compared
            timings.add(signature, result.charged(), result.is_doubtful)
    if not result.errors:
        state.findings.withdraw(finding)
        return None
    timings.retries.failed(key)
    error = next(iter(result.errors.values()))
    cause = say("timing.out_of_memory") if is_out_of_memory(error) else brief(error)
    summary = say("timing.incomplete", call=signature.as_message(), cause=cause)
    state.findings.note(Finding(finding, "warning", summary, say("timing.incomplete_fix")))
    return Trouble(say("timing.failed", cause=cause), timings.retries.due_at(key))
