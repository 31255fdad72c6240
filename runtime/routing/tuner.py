"""Times contenders on a random sample that is shaped like part of a call."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ...kernels.call import Bias, Call, Runner
from ...kernels.layout import empty_output
from ...kernels.signature import Signature
from ...kernels.slicing import part_of
from ..calls import timing
from ..calls.errors import is_out_of_memory
from ..guards.sampled_check import SampledCheck
from ..guards.watch import SHARE_CHECKED
from ..system.host import Host, is_cancellation

# A sample this large fills every processor many times over, so it ranks kernels as the call would.
FLOPS_PER_PROCESSOR = 4.5e10
FEWEST_ROWS = 16384
BYTES_PER_QUERY_BYTE = 9  # the sample, a result, and the hungriest kernel's scratch
MOST_SHRINKS = 3
TIME_LIMIT = 3.0  # seconds of timing after which no further round starts
ROUNDS = 5
BATCH_SECONDS = 0.004
HOPELESS = 1.25
MOST_LAUNCH_SECONDS = 5e-4  # more than this means that the call waits for the GPU


@dataclass(frozen=True)
class Contender:
    run: Runner
    is_checked: bool = False  # each layer's sampled checks are part of its cost


@dataclass
class Result:
    ms: dict[str, float] = field(default_factory=dict)
    errors: dict[str, Exception] = field(default_factory=dict)

    def starved(self) -> bool:
        return any(map(is_out_of_memory, self.errors.values()))


def timed_share(signature: Signature) -> float:
    """Of a call, where memory allows."""
    return min(1.0, FLOPS_PER_PROCESSOR * signature.device.processors / signature.flops)


def _share_that_fits(call: Call, signature: Signature) -> float:
    share = timed_share(signature)
    if not call.q.is_cuda:
        return share
    # Windows raises no error on a full card, but spills to system memory and spoils the times.
    device = call.q.device
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + cached
    size = max(call.q.numel(), call.k.numel()) * call.q.element_size()
    return min(share, free / (size * BYTES_PER_QUERY_BYTE))


def part_for_timing(call: Call, signature: Signature, share: float) -> Call:
    """Views of about that share of the call: fewer items, then fewer heads, then fewer rows."""
    items = max(1, int(call.q.shape[0] * share))
    share *= call.q.shape[0] / items
    kv_heads = max(1, min(signature.kv_heads, int(signature.kv_heads * share)))
    share *= signature.kv_heads / kv_heads
    part = part_of(call, slice(0, items), slice(0, kv_heads))
    if signature.causal or signature.varlen:
        return part
    rows, bias = max(FEWEST_ROWS, int(signature.q_len * share)), part.mask.tensor
    mask = part.mask if bias is None else Bias(bias[:, :, :rows])
    return part.replace(q=part.q[:, :, :rows], mask=mask)


def _with_random_inputs(call: Call) -> Call:
    """The user's values could hold a NaN, or defeat a kernel, and neither says how quick it is."""
    generator = torch.Generator(call.q.device).manual_seed(0)

    def like(tensor: Tensor) -> Tensor:
        return empty_output(tensor).normal_(generator=generator)

    return call.replace(q=like(call.q), k=like(call.k), v=like(call.v))


def _launch_seconds(run: Callable[[], object], device: torch.device) -> float:
    """Back-to-back calls hide the host's work, but a model that keeps the host busy does not."""
    return min(MOST_LAUNCH_SECONDS, *(timing.launch_seconds(run, device) for _ in range(3)))


class Race:
    def __init__(
        self, host: Host, signature: Signature, contenders: Mapping[str, Contender]
    ) -> None:
        self.host, self.signature, self.contenders = host, signature, contenders

    def run(self, call: Call) -> Result:
        """Raises only a cancellation. Out of memory, it tries again on a smaller sample."""
        share = _share_that_fits(call, self.signature)
        timing.wait_for(call.q.device)
        try:
            for _ in range(MOST_SHRINKS + 1):
                self.result = Result()
                self._attempt("sdpa", partial(self._on_sample, call, share))
                if not self.result.starved():
                    break
                share /= 3
            return self.result
        finally:
            self.host.show_progress("")

    def _attempt(self, name: str, action: Callable[[], float | None]) -> float | None:
        self.host.raise_if_cancelled()
        try:
            return action()
        except Exception as error:
            if is_cancellation(error):
                raise
            # Its traceback would keep the sample and the kernel's scratch memory.
            self.result.errors.setdefault(name, error.with_traceback(None))
            return None

    def _on_sample(self, call: Call, share: float) -> None:
        sample = _with_random_inputs(part_for_timing(call, self.signature, share))
        runs = {name: partial(each.run, sample) for name, each in self.contenders.items()}
        for number, (name, run) in enumerate(runs.items(), 1):
            text = f"Timing {name} ({number} of {len(runs)}) on {self.signature}, once for this GPU"
            self.host.show_progress(text)
            self._seconds(name, run, sample, 1)  # compiling and setting up happen here
        sound = {name: run for name, run in runs.items() if name not in self.result.errors}
        seconds = self._in_turns(sound, sample)
        if checked := [name for name in seconds if self.contenders[name].is_checked]:
            # A check's time hardly depends on the heads, so the sample bears only its share.
            check = partial(SampledCheck(self.signature).start, sample.q, sample, 0)
            once = min(timing.seconds_per_call(check, sample.q.device, 2) for _ in range(3))
            for name in checked:
                extra = once * SHARE_CHECKED + _launch_seconds(runs[name], sample.q.device)
                seconds[name] += extra * sample.q.numel() / call.q.numel()
        self.result.ms = {name: value * 1e3 for name, value in seconds.items()}

    def _seconds(self, name: str, run: Callable[[], object], sample: Call, repeats: int) -> float:
        measure = partial(timing.seconds_per_call, run, sample.q.device, repeats)
        return self._attempt(name, measure) or float("inf")

    def _in_turns(self, runs: Mapping[str, Callable[[], object]], sample: Call) -> dict[str, float]:
        deadline = time.monotonic() + TIME_LIMIT
        seen = {name: [self._seconds(name, run, sample, 1)] for name, run in runs.items()}
        racing = list(runs)
        for round_ in range(ROUNDS):
            racing = [name for name in racing if name not in self.result.errors]
            if time.monotonic() > deadline or len(racing) < 1 + bool(round_):
                break
            for name in racing:
                repeats = timing.repeats_for(min(seen[name]), BATCH_SECONDS)
                seen[name].append(self._seconds(name, runs[name], sample, repeats))
            best = min(min(seen[name]) for name in racing)
            racing = [name for name in racing if min(seen[name]) <= best * HOPELESS]
        sound = {name: times for name, times in seen.items() if name not in self.result.errors}
        return {name: statistics.median(times[1:] or times) for name, times in sound.items()}
