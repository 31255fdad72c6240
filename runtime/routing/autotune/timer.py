"""The timing loop. It times candidates in turns, on a random sample shaped like part of a call."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....kernels.call import Call
from ....kernels.layout import empty_output
from ....kernels.signature import Signature
from ....kernels.slicing import MIB, part_of, rows_of
from ....messages.message import say
from ...calls import timing
from ...calls.errors import is_out_of_memory
from ...guards.outcomes import Failure
from ...system.host import Host, is_cancellation
from ..request import SDPA, Candidate

# A sample this large fills every processor many times over, so it ranks kernels as the call would.
FLOPS_PER_PROCESSOR = 4.5e10
FEWEST_ROWS = 16384
BYTES_PER_QUERY_BYTE = 9  # the sample, a result, and the hungriest kernel's scratch
LEAST_MEMORY = 256 * MIB  # a sample that needs less leaves most of a GPU idle
AMPLE_MEMORY = 448 * MIB
WITHIN_THE_PEAK = 0.15  # of a call: it fits in the room that the result and its slices will take
MOST_SHRINKS = 3
TIME_LIMIT = 3.0  # seconds, after which each has only its fewest batches
FEWEST_BATCHES, CLOSE_BATCHES, MOST_BATCHES = 4, 6, 10
BATCH_SECONDS = 0.004
CLOSE = 1.25  # to the quickest
AGREEMENT = 1.1  # of a contender's two best batches
MOST_LAUNCH_SECONDS = 5e-4  # more than this means that the call waits for the GPU


class NonFiniteSample(Exception):
    """A kernel's result on the random sample was not finite, which says nothing of its speed."""


@dataclass(frozen=True)
class TimedCandidate:
    """A candidate, ready to run on the sample."""

    run: Callable[[Call], Any]
    is_checked: bool = False  # so it has many launches, which a busy host cannot hide


@dataclass
class Result:
    """What one timing found. Times are in milliseconds, for the whole call."""

    ms: dict[Candidate, float] = field(default_factory=dict)
    launch_ms: dict[Candidate, float] = field(default_factory=dict)
    errors: dict[Candidate, Exception] = field(default_factory=dict)
    is_doubtful: bool = False  # memory was short or the GPU was busy, so it is not to be stored

    def hit_oom(self) -> bool:
        return any(map(is_out_of_memory, self.errors.values()))

    def charged(self) -> dict[Candidate, float]:
        """Returns the times with the cost of each one's launches added."""
        return {each: ms + self.launch_ms.get(each, 0.0) for each, ms in self.ms.items()}


def timed_share(signature: Signature) -> float:
    """Returns the share of a call that is timed, where memory allows."""
    return min(1.0, FLOPS_PER_PROCESSOR * signature.device.processors / max(signature.flops, 1))


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return float("inf")
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def part_for_timing(call: Call, signature: Signature, share: float) -> Call:
    """Returns views of about that share: fewer items, then fewer heads, then fewer rows."""
    items = max(1, int(call.q.shape[0] * share))
    share *= call.q.shape[0] / items
    kv_heads = max(1, min(signature.kv_heads, int(signature.kv_heads * share)))
    share *= signature.kv_heads / kv_heads
    part = part_of(call, slice(0, items), slice(0, kv_heads))
    if signature.causal or signature.varlen:
        return part
    return rows_of(part, slice(0, max(FEWEST_ROWS, int(signature.q_len * share))))


def _with_random_inputs(call: Call) -> Call:
    """Replaces the user's values, which could hold a NaN or defeat a kernel."""
    generator = torch.Generator(call.q.device).manual_seed(0)

    def like(tensor: Tensor) -> Tensor:
        return empty_output(tensor).normal_(generator=generator)

    return call.replace(q=like(call.q), k=like(call.k), v=like(call.v))


def _launch_seconds(run: Callable[[], object], device: torch.device) -> float:
    """Returns the host's work, which a batch hides but a model with a busy host does not."""
    return min(MOST_LAUNCH_SECONDS, *(timing.launch_seconds(run, device) for _ in range(3)))


def _is_settled(batches: list[float]) -> bool:
    best, second = sorted(batches)[:2]
    return second <= best * AGREEMENT


def _run(contender: TimedCandidate, sample: Call) -> None:
    if type(out := contender.run(sample)) is Failure:
        raise NonFiniteSample(out.reason)


class Autotuner:
    """Times candidates. A stall only ever adds time, so each gets that of its best batch."""

    def __init__(
        self, host: Host, signature: Signature, contenders: Mapping[Candidate, TimedCandidate]
    ) -> None:
        self.host, self.signature, self.contenders = host, signature, contenders

    def _share_that_fits(self, call: Call) -> tuple[float, bool]:
        """Returns the share to time, and whether memory is too short to trust it.

        Windows raises no error on a full card, but spills to system memory. Dynamic VRAM keeps the
        card full, and makes room on demand.
        """
        whole = max(call.q.nbytes, call.k.nbytes) * BYTES_PER_QUERY_BYTE
        share = min(timed_share(self.signature), max(WITHIN_THE_PEAK, AMPLE_MEMORY / whole))
        if self.host.makes_room():
            return share, False
        free = _free_bytes(call.q.device)
        share = min(share, max(free, LEAST_MEMORY) / whole)
        return share, free < min(LEAST_MEMORY, share * whole)

    def run(self, call: Call) -> Result:
        """Times them, on a smaller sample if memory runs out. It raises only a cancellation."""
        share, is_doubtful = self._share_that_fits(call)
        timing.wait_for(call.q.device)
        try:
            for _ in range(MOST_SHRINKS + 1):
                self.result = Result(is_doubtful=is_doubtful)
                self._attempt(SDPA, partial(self._on_sample, call, share))
                if not self.result.hit_oom():
                    break
                share, is_doubtful = share / 3, True
            return self.result
        finally:
            self.host.show_progress("")

    def _attempt(self, candidate: Candidate, action: Callable[[], float | None]) -> float | None:
        self.host.raise_if_cancelled()
        try:
            return action()
        except Exception as error:
            if is_cancellation(error):
                raise
            # Its traceback would keep the sample and the kernel's scratch memory.
            self.result.errors.setdefault(candidate, error.with_traceback(None))
            return None

    def _on_sample(self, call: Call, share: float) -> None:
        sample = _with_random_inputs(part_for_timing(call, self.signature, share))
        runs = {name: partial(_run, each, sample) for name, each in self.contenders.items()}
        for number, (name, run) in enumerate(runs.items(), 1):
            text = say(
                "progress.timing",
                backend=name.as_text(),
                number=number,
                total=len(runs),
                call=self.signature.as_message(),
            )
            self.host.show_progress(text)
            self._seconds(name, run, sample, 1)  # compiling and setting up happen here
        result, whole = self.result, call.q.numel() / sample.q.numel()
        for name, batches in self._in_turns(runs, sample).items():
            result.ms[name] = min(batches) * whole * 1e3
            result.is_doubtful |= not _is_settled(batches)
            if self.contenders[name].is_checked:
                result.launch_ms[name] = _launch_seconds(runs[name], sample.q.device) * 1e3

    def _seconds(
        self, name: Candidate, run: Callable[[], object], sample: Call, repeats: int
    ) -> float:
        measure = partial(timing.seconds_per_call, run, sample.q.device, repeats)
        return self._attempt(name, measure) or float("inf")

    def _in_turns(
        self, runs: Mapping[Candidate, Callable[[], object]], sample: Call
    ) -> dict[Candidate, list[float]]:
        """Returns a call's seconds in each batch, for those that raised no error."""
        deadline, errors = time.monotonic() + TIME_LIMIT, self.result.errors
        seen: dict[Candidate, list[float]] = {name: [] for name in runs if name not in errors}
        racing = list(seen)
        for done in range(1, MOST_BATCHES + 1):
            for name in racing:
                repeats = timing.repeats_for(min(seen[name], default=1.0), BATCH_SECONDS)
                seen[name].append(self._seconds(name, runs[name], sample, repeats))
            seen = {name: batches for name, batches in seen.items() if name not in errors}
            racing = list(seen)
            if seen and done >= FEWEST_BATCHES:
                best = min(map(min, seen.values()))
                close = [name for name in seen if min(seen[name]) <= best * CLOSE]
                undecided = close if len(close) > 1 and done < CLOSE_BATCHES else []
                racing = [name for name in seen if name in undecided or not _is_settled(seen[name])]
                if not racing or time.monotonic() > deadline:
                    break
        return seen
