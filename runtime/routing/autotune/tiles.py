"""Lets this card choose among each own kernel's candidate tiles, while ComfyUI is idle.

A child times them, and ends as soon as a prompt starts. What it has not reached waits
for the next start.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....kernels.call import Call, Runner
from ....kernels.contract import Kernel
from ....kernels.signature import Device
from ....kernels.tile_picks import CANDIDATES, HEAD_DIM, UNTIMED_ARCH, picks
from ...calls.hardware import Hardware
from ...calls.samples import Shape, random_call
from ...guards.fingerprint import digest
from ...guards.self_test_cache import TIME_LIMIT
from ...system import process
from ...system.host import Host
from ..request import Candidate
from ..state import State
from .timer import Autotuner, TimedCandidate

SAMPLE = Shape("", 1, 8, 8, 16384, 16384, HEAD_DIM, "bfloat16")
CLEARLY_QUICKER = 1.03  # than the first, which is the best that is known


def with_pick(job: str, pick: int, run: Runner, call: Call) -> Tensor:
    """Runs a call on one of a kernel's candidate tiles."""
    picks[job, call.q.get_device()] = pick
    return run(call)


def times_of(job: str, run: Runner, call: Call) -> dict[int, float] | None:
    """Returns the milliseconds of each candidate that fits, or None if the GPU was busy or full."""
    runs = {Candidate(str(n)): partial(with_pick, job, n, run) for n in range(CANDIDATES)}
    contenders = {name: TimedCandidate(each) for name, each in runs.items()}
    result = Autotuner(Host(), Hardware().signature_of(call), contenders).run(call)
    return None if result.is_doubtful else {int(x.kernel): ms for x, ms in result.ms.items()}


def gives_the_same_bits(job: str, pick: int, run: Runner, device: torch.device) -> bool:
    """Says whether a pick keeps a seed's picture."""
    calls = (random_call(replace(SAMPLE, dtype=x), device) for x in ("bfloat16", "float16"))
    return all(torch.equal(*(with_pick(job, n, run, x) for n in (0, pick))) for x in calls)


def quickest(job: str, run: Runner, device: torch.device) -> int | None:
    """Returns the candidate that a job is to use."""
    if (ms := times_of(job, run, random_call(SAMPLE, device))) is None:
        return None
    quicker = [n for n in sorted(ms, key=ms.__getitem__) if ms[n] * CLEARLY_QUICKER < ms.get(0, 0)]
    return next((n for n in quicker if gives_the_same_bits(job, n, run, device)), 0)


@torch.inference_mode()
def main(order: dict[str, Any]) -> None:
    """Runs the child's job, and answers with each pick."""
    device = torch.device(order["device"])
    with torch.cuda.device(device if device.type == "cuda" else -1):
        described = Hardware().signature_of(random_call(SAMPLE, device)).device
        for job, (module, adapter) in order["jobs"].items():
            process.answer({"started": job})
            run = getattr(importlib.import_module(module), adapter)().tile_jobs(described)[job]
            process.answer({"job": job, "pick": quickest(job, run, device)})


class TileTuner:
    """Applies the stored picks, and has a child time the others."""

    def __init__(self, state: State, device: Device) -> None:
        self._store, self._verdicts = state.timings.store, state.self_tests
        self._device, self._jobs = device, self._jobs_of(state.allowed_kernels(), device)

    def _jobs_of(self, kernels: Iterable[Kernel], device: Device) -> dict[str, Kernel]:
        if not device.is_nvidia or device.arch == UNTIMED_ARCH:
            return {}
        own = (k for k in kernels if k.is_own and self._verdicts.is_testable(k, device))
        verdicts = ((kernel, self._verdicts.known(kernel, device)) for kernel in own)
        working = (kernel for kernel, verdict in verdicts if verdict and verdict.state == "working")
        return {job: kernel for kernel in working for job in kernel.tile_jobs(device)}

    def _key(self, job: str) -> str:
        return digest(self._verdicts.key(self._jobs[job], self._device), job)

    def _note(self, job: str, pick: int) -> None:
        self._store.put(self._key(job), {"gpu": self._device.name, "tiles_of": job, "pick": pick})
        picks[job, self._device.index] = pick

    def use_stored(self) -> list[str]:
        """Applies the stored picks, and returns the jobs that have none."""
        missing = []
        for job in self._jobs:
            entry = self._store.entries().get(self._key(job))
            pick = entry.get("pick") if isinstance(entry, dict) else None
            if type(pick) is int and 0 <= pick < CANDIDATES:
                picks[job, self._device.index] = pick
            else:
                missing.append(job)
        return missing

    def time_the_rest(self) -> None:
        """Times those jobs in a child, until a prompt needs the GPU."""

        def listen(answers: list[dict[str, Any]]) -> None:
            for answer in answers:
                if answer.get("pick") is not None:
                    self._note(answer["job"], answer["pick"])
            if not self._verdicts.may_precompile:
                raise process.Stop

        types = {job: type(self._jobs[job]) for job in self.use_stored()}
        if not types or not self._verdicts.may_precompile:
            return
        order = {
            "jobs": {job: (each.__module__, each.__name__) for job, each in types.items()},
            "device": f"cuda:{self._device.index}" if torch.cuda.is_available() else "cpu",
        }
        outcome = process.run_job("tiles", order, TIME_LIMIT, listener=listen)
        unfinished = outcome.answers[-1].get("started") if outcome.answers else None
        if unfinished and self._verdicts.may_precompile:  # it would crash or hang at each start
            self._note(unfinished, 0)
