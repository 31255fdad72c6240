"""Each backend's error on a trained video transformer: by head, and at the model's output.

It downloads V-JEPA 2 (1.3 GB) from Hugging Face, and needs transformers and PyAV.
"""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import vjepa
from common import DEVICE, NATIVE, hardware, pack, reference, table
from contenders import dense_kernels, fp8_summed_in_tensor_cores
from installs import api, router_for
from torch import Tensor

Call = pack.module("kernels.call").Call
sampled_check = pack.module("runtime.guards.result_check")
signature_of = pack.module("runtime.calls.hardware").Hardware().signature_of
TURNS = range(8)
Runs = dict[str, Callable[[Any], Tensor]]


def _exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with torch.autocast(DEVICE.type, enabled=False):
        return NATIVE(q.float(), k.float(), v.float())


def _by_head(encoder: vjepa.Encoder, clip: Tensor, runs: Runs) -> tuple[Tensor, dict[str, Any]]:
    """Gives every backend the exact model's activations. Returns its output, and their errors."""
    found: dict[str, Any] = defaultdict(lambda: {"heads": [], "checks": []})

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        call, exact = Call(q, k, v), _exact(q, k, v)
        check = sampled_check.SampledCheck(signature_of(call))
        for name, run in runs.items():
            with torch.autocast(DEVICE.type, enabled=False):
                out = run(call)
            errors = (out - exact)[0].norm(dim=(1, 2)) / exact[0].norm(dim=(1, 2))
            found[name]["heads"].append(errors.tolist())
            readings = (sampled_check.relative_errors(check.measure(out, call, n)) for n in TURNS)
            found[name]["checks"] += [float(reading.max()) for reading in readings]
        return exact

    return encoder(clip, attend), found


def _output_with(encoder: vjepa.Encoder, clip: Tensor, run: Callable[[Any], Tensor]) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with torch.autocast(DEVICE.type, enabled=False):
            return run(Call(q, k, v))

    return encoder(clip, attend)


def _under_budgets(
    encoder: vjepa.Encoder, clip: Tensor, exact: Tensor, budgets: list[float]
) -> str:
    """Runs `sparse` through the router, and tabulates the error that all the rows really have."""
    rows = []
    for budget in budgets:
        router = api.start_over(router_for("as Windows, no Sage")).router
        errors: list[float] = []
        router.begin_prompt(str(budget))

        def attend(q: Tensor, k: Tensor, v: Tensor, errors: list[float] = errors) -> Tensor:
            out: Tensor = api.attention(q, k, v)
            errors.append(reference.relative_error(out, _exact(q, k, v)))
            return out

        with api.use("sparse", error_budget=budget):
            at_output = reference.relative_error(encoder(clip, attend), exact)
        layers = [layer.as_dict() for layer in router.ledger.current.sparse_layers.values()]
        shares = torch.tensor([layer["share"] for layer in layers] or [1.0])
        figures = shares.min(), shares.mean(), shares.max(), torch.tensor(errors).median()
        rows.append([budget, *(f"{x:.3f}" for x in (*figures, max(errors), at_output))])
    titles = "Budget", "Least share", "Mean", "Most", "Median layer's error", "Worst", "At output"
    return str(table(titles, [list(map(str, row)) for row in rows]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=Path, help="a video file")
    parser.add_argument("--frames", type=int, default=96)
    parser.add_argument("--side", type=int, default=384, help="in pixels, a multiple of 16")
    parser.add_argument("--model", default=vjepa.MODEL, help="a name, or a folder")
    parser.add_argument("--budgets", type=float, nargs="*", default=[0.04, 0.08, 0.12])
    parser.add_argument("--json", type=Path, help="where to write every head's error")
    arguments = parser.parse_args()
    clip = vjepa.read_clip(arguments.clip, arguments.frames, arguments.side)
    encoder = vjepa.Encoder(arguments.model, arguments.side, DEVICE)
    runs = dense_kernels(head_dim=64)
    if DEVICE.type == "cuda" and torch.cuda.get_device_capability() >= (8, 9):
        runs["a fault: FP8 summed in tensor cores"] = fp8_summed_in_tensor_cores
    rows = []
    with torch.inference_mode():
        exact, found = _by_head(encoder, clip, runs)
        for name, run in runs.items():
            heads, checks = torch.tensor(found[name]["heads"]), torch.tensor(found[name]["checks"])
            found[name]["output"] = reference.relative_error(
                _output_with(encoder, clip, run), exact
            )
            figures = (
                heads.median(),
                heads.quantile(0.9),
                heads.max(),
                checks.median(),
                checks.max(),
            )
            rows.append([name, *(f"{x:.4f}" for x in (*figures, found[name]["output"]))])
        titles = (
            "Backend",
            "Median head",
            "90%",
            "Worst",
            "Median check",
            "Worst check",
            "At output",
        )
        print(table(titles, rows), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(found))
        if arguments.budgets:
            print(_under_budgets(encoder, clip, exact, arguments.budgets))
    print(f"{exact.shape[1]} tokens. {hardware()}")


if __name__ == "__main__":
    main()
