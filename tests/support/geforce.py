"""The policy's harness: the real router on a described machine, with injected timings."""

from dataclasses import replace

import torch
from attention_router.kernels.backends import sage
from attention_router.kernels.call import Call
from attention_router.kernels.registry import all_kernels
from attention_router.runtime.calls.choice import Choice
from attention_router.runtime.calls.samples import TYPICAL
from attention_router.runtime.routing.autotune import timer as racing

from . import callers, described, faulty
from .reasons import SELECTOR

SHAPES = {shape.name: shape for shape in TYPICAL}
WAN, FLUX, PADDED = SHAPES["wan-480p-self"], SHAPES["flux-1024px"], SHAPES["qwen-image-padded"]
PREFILL = SHAPES["qwen3-vl-prefill"]
SAMPLER, VAE, TEXT_ENCODER = callers.SAMPLER, callers.VAE, callers.TEXT_ENCODER
ORDER = ("flash", "cudnn", "efficient", "math")
PORTABLE, WITH_TRITON = ("kitchen", "cudnn"), ("kitchen", "cudnn", "triton")
WITH_SAGE = (*WITH_TRITON, "sage")
# Made-up times that rank the kernels differently on each card. No decision may assume a ranking.
CARDS = {
    "RTX 2060": (75, {"sdpa": 10, "kitchen": 6, "sage": 7}),
    "RTX 3060": (86, {"sdpa": 10, "cudnn": 8, "triton": 8.2, "kitchen": 5, "sage": 4.5}),
    "RTX 4090": (89, {"sdpa": 10, "cudnn": 6, "triton": 6.2, "kitchen": 3.5, "sage": 3}),
    "RTX 5090": (120, {"sdpa": 10, "cudnn": 5, "triton": 6, "kitchen": 3, "sage": 2.5}),
}


class Machine:
    """The real backends' declarations, on calls whose tensors hold no data."""

    def __init__(self, monkeypatch, card, installed, windows=True, kind="nvidia", **times):
        arch, usual = CARDS[card]
        self.times, self.raced = {**usual, **times}, []
        monkeypatch.setattr(sage, "installed_build", lambda: sage.Build("2.2.0", 2, fork=True))
        monkeypatch.setattr(racing.Autotuner, "run", lambda race, call: self.race(race))
        monkeypatch.setattr(
            "attention_router.kernels.backends.cudnn.torch.__version__",
            type(torch.__version__)("2.9.0"),
        )
        kernels = [kernel for kernel in all_kernels() if kernel.name in installed]
        for kernel in kernels:
            kernel.packages, kernel.load = ("torch",), str
            kernel.prepare = lambda signature: None
            if not kernel.name.startswith(("sage", "cudnn", "xformers")):
                # Without asking the library that is here.
                kernel.device_refusals = faulty.contract.Kernel.device_refusals.__get__(kernel)
        self.router = described.start(
            kernels, kind=kind, arch=arch, has_flash=not windows, name=card
        )
        self.router.host.sdpa_order = ORDER
        described.trust(self.router, kernels)

    def refuse(self, *backends, reason="no"):
        for name in backends:
            self.router.kernels[name].refusals = lambda *_: [reason]

    def race(self, race):
        self.raced += map(str, race.contenders)
        whole = 1 / racing.timed_share(race.signature)  # the times are of the sample
        return racing.Result({each: self.times[each.kernel] * whole for each in race.contenders})

    def plan(self, shape, caller=SAMPLER, choice=None, **changes):
        shape = replace(shape, **changes)
        dtype = getattr(torch, shape.dtype)

        def tensor(*sizes):
            return torch.empty(sizes, dtype=dtype, device="meta")

        q = tensor(shape.batch, shape.heads, shape.q_len, shape.head_dim)
        k = tensor(shape.batch, shape.kv_heads, shape.kv_len, shape.head_dim)
        rows = {"key_padding": 1, "causal_additive": shape.q_len}.get(shape.mask)
        mask = rows and tensor(1, 1, rows, shape.kv_len)
        grouped = shape.heads != shape.kv_heads
        call = Call(q, k, k, mask, is_causal=shape.mask == "causal", enable_gqa=grouped)
        self.router.scope.choice = Choice(choice, SELECTOR) if isinstance(choice, str) else choice
        return self.router.plan_for(call, caller)

    def route(self, *args, **kwargs):
        return self.plan(*args, **kwargs).route

    def candidates(self, *args, **kwargs):
        """All but the retries on torch, which every plan has."""
        routes = (step.route for step in self.plan(*args, **kwargs).steps)
        return [str(route.candidate) for route in routes if not route.retries]

    def runs_if_mask_stays(self, *args, **kwargs):
        routes = (step.route for step in self.plan(*args, **kwargs).steps)
        return next(route.backend for route in routes if not route.drops_mask)

    def runs(self, *args, **kwargs):
        return str(self.route(*args, **kwargs).candidate)
