"""A described RTX 4090 on Windows, whose kernels take set times on a clock that only they move."""

from dataclasses import asdict, replace

from attention_router.kernels.registry import all_kernels
from attention_router.messages.message import say
from attention_router.runtime.comfy import host
from attention_router.runtime.doctor import examination
from attention_router.runtime.routing import ranking
from attention_router.runtime.routing.autotune import timings
from attention_router.runtime.routing.ledger import rows
from attention_router.runtime.routing.ledger.run import Run

from . import calls, described, faulty, machines

ABOUT = {kernel.name: kernel.about for kernel in all_kernels()}
REST_OF_THE_RUN = 0.5  # seconds, for each second of attention
now = [0.0]


class Clocked(faulty.Timed):
    def __init__(self):
        super().__init__(self.name, self.seconds, self.bits, about=ABOUT[self.name])

    def run(self, call):
        now[0] += self.seconds
        return super().run(call)


class Sage(Clocked):
    name, seconds = "sage", 2.0


class Kitchen(Clocked):
    name, seconds = "kitchen", 1.25


class Cudnn(Clocked):
    name, seconds, bits, switch = "cudnn", 3.5, 16, "allow_cudnn"


class Sparse(Clocked):
    name, seconds = "sparse", 0.5

    def __init__(self):
        super().__init__()
        self.quality = "sparse"


class Int8(Clocked):
    name, seconds, values = "int8", 2.0, "fp16"


class Broken(faulty.Unwritten):
    name, about = "xformers", ABOUT["xformers"]


def start(monkeypatch, *kinds, broken=False, arch=89):
    kernels = [kind() for kind in kinds or (Sage, Kitchen, Cudnn)]
    gpu = {"arch": arch, "has_flash": False, "name": "Described RTX 4090"}
    # On the CPU, ComfyUI takes another function than on an NVIDIA card.
    monkeypatch.setitem(host.RUNS, "attention_sub_quad", "sdpa")
    router = described.start([*kernels, *[Broken()] * broken], **gpu)
    router.host.sdpa_order = ("flash", "cudnn", "efficient", "math")
    described.trust(router, kernels)
    if broken:
        why = say("self_test.too_wrong", error=4.1, sample="bfloat16", tolerance=0.06)
        verdict = described.Verdict("broken", why)
        key = router.self_tests.key(router.kernels["xformers"], router.hardware.main_device())
        router.self_tests.store.put(key, asdict(verdict))
    described.inject_times(monkeypatch, sdpa_seconds=6.0)
    monkeypatch.setattr(timings, "SMALLEST_TIMED_FLOPS", 1)
    # So that `auto` stays on Sage, and `fastest` has something to offer.
    monkeypatch.setattr(ranking.Ranking, "_quicker_than", lambda *_: None)
    monkeypatch.setattr(rows, "perf_counter", lambda: now[0])
    monkeypatch.setattr(Run, "note_progress", _note_progress)
    calls.configure(sage_min_tokens=0)
    return router


def _note_progress(run):
    run.seconds = sum(row.meter.seconds() or 0 for row in run.rows()) * (1 + REST_OF_THE_RUN)


def without_sage_or_triton():
    """The doctor then sees a stock portable build."""
    reporter = described.api.current().reporter
    machine = machines.windows(packages={})
    evidence = machines.evidence(machine)
    found = examination.advise(machine, evidence)
    here = reporter.examination()
    reporter._examination = replace(here, machine=machine, findings=found, evidence=evidence)
