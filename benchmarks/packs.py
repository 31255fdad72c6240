"""What packs call themselves, with and without the router: SeedVR2's windows, and Sage."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from common import DEVICE, hardware, pack, race, reference, samples, table
from installs import INSTALLS, api, router_for, set_platform

ON_GPU = DEVICE.type == "cuda"  # the CPU only precompiles
HEADS, HEAD_DIM, TEXT_TOKENS = 20 if ON_GPU else 1, 128, 58
PATCHES = (68, 120) if ON_GPU else (8, 8)  # of a 1920x1080 frame
LAYERS = 8
ROUTED = ("as Windows, no Sage", "as Windows, no Sage or Triton")
segments, unrouted = pack.module("kernels.segments"), pack.module("kernels.call").unrouted
VARLEN = pack.module("runtime.calls.caller").VARLEN
varlen_call = pack.module("runtime.calls.describe").varlen_call
Runs = Mapping[str, Callable[[], Any]]


def _seedvr2(checkout: Path, name: str) -> Any:
    for package, folder in (("seedvr2", "src"), ("seedvr2.models.dit_3b", "src/models/dit_3b")):
        sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(checkout / folder)]
    return importlib.import_module(f"seedvr2.models.dit_3b.{name}")


def _lengths(windows: Any, frames: int, method: str) -> list[int]:
    found = windows.get_window_op(method)((1 + (frames - 1) // 4, *PATCHES), (4, 3, 3))
    sizes = (torch.Size(axis.stop - axis.start for axis in window) for window in found)
    return [size.numel() + TEXT_TOKENS for size in sizes]


def _on(windows: bool, run: Callable[..., Any], *arguments: Any) -> Any:
    set_platform(windows)
    return run(*arguments)


class _Layers(torch.nn.Module):
    """As in a model, where a layer's check is not read until its next step."""

    def __init__(self, run: Callable[[], Any]) -> None:
        super().__init__()
        self.run = run

    def forward(self) -> None:
        for _ in range(LAYERS):
            self.run()


def _rows(case: str, runs: Runs, error_of: Callable[[Any], float]) -> list[tuple[str, ...]]:
    """Speeds are against the first."""
    errors = {name: error_of(run()) for name, run in runs.items()}
    layers = {name: _Layers(run) for name, run in runs.items()}
    times = {name: ms / LAYERS for name, ms in race(layers).items()}
    first = next(iter(times.values()))
    return [
        (case, name, f"{ms:.3f}", f"{first / ms:.2f}", f"{errors[name]:.1e}")
        for name, ms in times.items()
    ]


def _windows(routed_loop: Any, bare_loop: Any, lengths: list[int]) -> list[tuple[str, ...]]:
    shape = samples.Shape("", 1, HEADS, HEADS, 0, 0, HEAD_DIM, "bfloat16")
    call = samples.random_varlen(shape, lengths, DEVICE)
    inputs, cuts = tuple(map(segments.packed, call.qkv)), call.mask.q.offsets
    sizes = cuts, cuts.clone(), max(lengths), max(lengths)

    def varlen(router: Any) -> Any:
        return router.run_varlen(varlen_call(inputs, sizes, False, None), VARLEN)

    runs: dict[str, Callable[[], Any]] = {
        "its sdpa loop, Linux": partial(_on, False, bare_loop, *inputs, *sizes),
        "its sdpa loop, as Windows": partial(_on, True, bare_loop, *inputs, *sizes),
        "its sdpa mode, routed, as Windows": partial(_on, True, routed_loop, *inputs, *sizes),
    }
    for name in ROUTED:
        run = partial(_on, INSTALLS[name].windows, varlen, router_for(name))
        runs[f"attention_varlen, {name}"] = run
    if ON_GPU:
        sage = importlib.import_module("sageattention").sageattn_varlen
        runs["sageattn_varlen"] = partial(unrouted, sage, *inputs, *sizes)
        runs["sageattn_varlen, routed"] = partial(sage, *inputs, *sizes)
    case = f"{len(lengths)} windows of up to {max(lengths)}"
    return _rows(
        case, runs, lambda out: reference.error_against_float64(segments.as_one_item(out), call)
    )


def _dense_sage(shape: Any) -> list[tuple[str, ...]]:
    call, sage = samples.random_call(shape, DEVICE), importlib.import_module("sageattention")
    run = partial(sage.sageattn, *(x.transpose(1, 2) for x in call.qkv), tensor_layout="NHD")
    runs: Runs = {"sageattn": partial(unrouted, run), "sageattn, routed": run}
    return _rows(
        shape.name, runs, lambda out: reference.error_against_float64(out.transpose(1, 2), call)
    )


def _nan_checks() -> list[tuple[str, ...]]:
    """Once for each node that gives such a result."""
    check = pack.module("runtime.comfy.failures").non_finite_among
    results = {
        "Flux latent": {"samples": torch.rand(1, 16, 128, 128)},
        "Flux image": torch.rand(1, 1024, 1024, 3),
        "Wan 480p latent": {"samples": torch.rand(1, 16, 21, 60, 104)},
        "Wan 480p video": torch.rand(81, 480, 832, 3),
    }
    times = race({name: partial(check, [value]) for name, value in results.items()})
    return [(name, "the check for NaN", f"{ms:.3f}", "", "") for name, ms in times.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seedvr2", type=Path, help="a checkout of ComfyUI-SeedVR2_VideoUpscaler")
    arguments = parser.parse_args()
    attention, windows = (_seedvr2(arguments.seedvr2, name) for name in ("attention", "window"))
    loop = attention.pytorch_varlen_attention
    bare_loop = pack.module("runtime.patches.patch").copy_of(loop)
    api.start_over(router_for("as Windows, Sage")).hooks.install()
    torch.nn.functional.scaled_dot_product_attention = torch._C._nn.scaled_dot_product_attention
    torch.backends.cuda.enable_cudnn_sdp(True)  # the loop gets what it would have had
    rows = []
    with torch.inference_mode():
        for frames in (5, 29):
            for method in ("720pwin_by_size_bysize", "720pswin_by_size_bysize"):
                rows += _windows(loop, bare_loop, _lengths(windows, frames, method))
        for shape in samples.TYPICAL if ON_GPU else ():
            if shape.name in ("sdxl-self-1024", "flux-1024px", "wan-480p-self"):
                rows += _dense_sage(shape)
    print(table(("Case", "Way", "ms", "Speed", "Error"), rows + _nan_checks()))
    print(hardware())


if __name__ == "__main__":
    main()
