"""Times `sparse` over a run of steps, with every repeat and check, and finds its true errors.

V-JEPA 2 on a clip under falling noise stands in for a video model. Each head's channels are doubled
and the heads repeated, which gives Wan's shape and leaves the scores as they are.
"""

from __future__ import annotations

import argparse
import importlib
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import mma_sync
import torch
import vjepa
from common import DEVICE, NATIVE, hardware, pack, table, timing
from installs import api, router_for
from torch import Tensor

scopes, controller = map(pack.module, ("runtime.calls.scope", "runtime.routing.sparse.controller"))
INSTALLS = "as Windows, comfy-kitchen's kernels", "as Windows, no Sage"
SHIFT = 5.0  # Wan's schedule
TITLES = (
    *("Tokens", "Steps", "Install", "Ran", "Setting", "ms", "Times kitchen's dense"),
    *("At the full budget, ms", "Times", "Share", "Repeats", "Median head", "90%", "Worst layer"),
)


class _Enough(Exception):
    """Ends the model's pass after the last layer that is wanted."""


class _Layer(torch.nn.Module):
    """Stands for one layer, since the router tells layers apart by their modules."""

    def forward(self, router: Any, *qkv: Tensor) -> Any:
        return router.attend(api.DIRECT, None, *qkv)


def _timed(run: Callable[[], Any]) -> tuple[Any, float]:
    timing.wait_for(DEVICE)
    start, out = time.perf_counter(), run()
    timing.wait_for(DEVICE)
    return out, time.perf_counter() - start


def _counts(ledger: Any) -> Counter[str]:
    return Counter(row.route.backend for row in ledger.current.rows() for _ in range(row.count))


def _totals(ledger: Any) -> tuple[float, float]:
    """Returns the calls that were repeated so far, and the sum of the sparse calls' shares."""
    layers = ledger.current.sparse_layers.values()
    return sum(x.repeated_calls for x in layers), sum(x.share_total for x in layers)


@dataclass
class Way:
    """One run of a sampler."""

    install: str
    options: dict[str, float]
    scope: Any = field(default_factory=lambda: scopes.Scope("1", "KSampler"))
    seconds: list[float] = field(default_factory=list)
    later_seconds: list[float] = field(default_factory=list)  # after the opening
    heads: list[Tensor] = field(default_factory=list)  # their errors, after the opening
    layers: list[float] = field(default_factory=list)
    repeats: int = 0
    shares: float = 0.0  # the sum over calls, in which a repeat counts as the run that followed it
    ran: Counter[str] = field(default_factory=Counter)

    def __call__(self, layer: _Layer, qkv: list[Tensor], exact: Tensor, step: Any) -> None:
        # With no cuDNN, the dense kernel to beat is an 8-bit one, as on a GeForce card.
        router = router_for(self.install, allow_cudnn=False)
        ledger = router.ledger
        token = scopes.INSIDE_NODE.set(self.scope)
        self.scope.move_to(step)
        before, (repeats, shares) = _counts(ledger), _totals(ledger)
        with api.use("sparse", **self.options):
            out, seconds = _timed(partial(layer, router, *qkv))
        scopes.INSIDE_NODE.reset(token)
        repeated, share = (a - b for a, b in zip(_totals(ledger), (repeats, shares), strict=True))
        self.repeats += int(repeated)
        self.shares += share * (1 + repeated) or 1.0
        self.ran += _counts(ledger) - before
        missed = (out[:, : exact.shape[1], :, : exact.shape[3]].float() - exact)[0].norm(dim=(1, 2))
        sizes = exact[0].float().norm(dim=(1, 2))
        self.seconds.append(seconds)
        if step is None or step.index / step.count >= controller.OPENING:
            self.later_seconds.append(seconds)
            self.heads.append(missed / sizes)
        self.layers.append(float(missed.norm() / sizes.norm()))

    def row(self, dense_seconds: float) -> list[str]:
        heads, means = torch.cat(self.heads), map(fmean, (self.seconds, self.later_seconds))
        name = ", ".join(f"{key} {value:g}" for key, value in self.options.items())
        errors = heads.median(), heads.quantile(0.9), max(self.layers)
        return [
            self.install,
            ", ".join(self.ran),
            name,
            *(x for mean in means for x in (f"{mean * 1e3:.1f}", f"{dense_seconds / mean:.2f}")),
            f"{self.shares / len(self.seconds):.3f}",
            f"{self.repeats} of {len(self.seconds)}",
            *(f"{each:.3f}" for each in errors),
        ]


def _like_wans(x: Tensor, heads: int) -> Tensor:
    wide = x.transpose(1, 2).repeat(1, 1, -(-heads // x.shape[1]), 2)
    return (
        wide[:, :, :heads].to(torch.bfloat16, memory_format=torch.contiguous_format).transpose(1, 2)
    )


def _activations(encoder: vjepa.Encoder, clip: Tensor, layers: list[int], heads: int) -> list[Any]:
    """Returns each layer's Q, K and V at Wan's shape, and its exact result in the model's own."""
    found: list[Any] = []

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        exact = NATIVE(q, k, v)
        found.append(None)
        if len(found) - 1 in layers:
            qkv = [_like_wans(x, heads) for x in (q * 0.5**0.5, k, v)]
            found[-1] = qkv, exact[:, :heads]
        if len(found) > max(layers):
            raise _Enough
        return exact

    with suppress(_Enough):
        encoder(clip, attend)
    return list(filter(None, found))


def _dense_seconds(qkv: list[Tensor]) -> float:
    dense = importlib.import_module("comfy_kitchen").int8_attention if qkv[0].is_cuda else NATIVE
    return min(_timed(partial(dense, *qkv))[1] for _ in range(2))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=Path, help="a video file")
    parser.add_argument("--frames", type=int, default=96)
    parser.add_argument("--sides", type=int, nargs="+", default=[416, 640], help="480p and 720p")
    parser.add_argument("--model", default=vjepa.MODEL, help="a name, or a folder")
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 8, 14, 20])
    parser.add_argument("--heads", type=int, default=40)
    parser.add_argument("--steps", type=int, nargs="*", default=[20, 4])
    parser.add_argument("--budgets", type=float, nargs="*", default=[0.08])
    parser.add_argument("--keep", type=float, nargs="*", default=[], help="for one call")
    parser.add_argument("--mma-sync", action="store_true", help="as on a GeForce card")
    given = parser.parse_args()
    if given.mma_sync:
        mma_sync.switch_on()
    for side in given.sides:
        print(table(TITLES, _rows(given, side)), flush=True)
    print(hardware())


def _rows(given: argparse.Namespace, side: int) -> list[list[str]]:
    clip = vjepa.read_clip(given.clip, given.frames, side).to(DEVICE)
    noise = torch.randn(clip.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    encoder = vjepa.Encoder(given.model, side, DEVICE)
    layers, rows = [_Layer() for _ in given.layers], []
    clean = _activations(encoder, clip, given.layers, given.heads)
    dense, tokens = _dense_seconds(clean[0][0]), str(clean[0][1].shape[2])
    for way in (Way(install, {"keep": keep}) for install in INSTALLS for keep in given.keep):
        _plan(way, layers[0], clean[0])
        for layer, (qkv, exact) in zip(layers, clean, strict=True):
            way(layer, qkv, exact, None)
        rows.append([tokens, "One call", *way.row(dense)])
    for count in given.steps:
        ways = [Way(each, {"error_budget": x}) for each in INSTALLS for x in given.budgets]
        for way in ways:
            _plan(way, layers[0], clean[0])
        for index in range(count):
            left = 1 - index / count
            level = SHIFT * left / (1 + (SHIFT - 1) * left)
            found = _activations(encoder, clip.lerp(noise, level), given.layers, given.heads)
            for layer, (qkv, exact) in zip(layers, found, strict=True):
                for way in ways:
                    way(layer, qkv, exact, SimpleNamespace(index=index, count=count))
        rows += ([tokens, str(count), *way.row(dense)] for way in ways)
    return rows


def _plan(way: Way, layer: _Layer, sample: Any) -> None:
    """Has the router compile and time its kernels, which happens once on a machine."""
    scope = way.scope if "keep" in way.options else scopes.Scope("2", "KSampler")
    Way(way.install, way.options, scope=scope)(layer, sample[0], sample[1], None)


if __name__ == "__main__":
    main()
