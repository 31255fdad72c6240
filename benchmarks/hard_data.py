"""Counts the wrong results that reach the caller when a layer's Q and K suddenly grow."""

from __future__ import annotations

import argparse
from dataclasses import replace
from typing import Any

import torch
from common import DEVICE, hardware, natively, pack, samples, table
from contenders import dense_kernels
from installs import api, router_for
from torch import Tensor

WAYS = {
    "sage": "as Windows, Sage",
    "int8": "as Windows, no Sage",
    "kitchen": "as Windows, comfy-kitchen's kernels",
}
TOKENS = 32760 if DEVICE.type == "cuda" else 256
SHAPE = samples.Shape("", 1, 12, 12, TOKENS, TOKENS, 128, "bfloat16")
WRONG, TOLERANCE = 0.09, pack.module("kernels.contract").EIGHT_BIT_TOLERANCE
sampling = pack.module("kernels.sampling")
relative_errors = pack.module("runtime.guards.result_check").relative_errors


class Layer(torch.nn.Module):
    def forward(self, call: Any) -> Tensor:
        out: Tensor = api.attention(*call.qkv)
        return out


def _worst_heads(backend: str, heads: slice, growth: float, start: int, calls: int) -> list[float]:
    """Of each call on grown inputs, in a new layer that has had `start` easy ones."""
    layer, errors = Layer(), []
    api.current().router.health.clear_demotions()
    for number in range(start + calls):
        call = samples.random_call(SHAPE, DEVICE, seed=100 * start + number)
        for tensor in (call.q, call.k) if number >= start else ():
            tensor[:, heads] *= growth
        with api.use(backend):
            out = layer(call)
        if number >= start:
            exact = natively(call).float()
            errors.append(float(((out - exact).norm(dim=(2, 3)) / exact.norm(dim=(2, 3))).max()))
    return errors


def _chance_of_a_miss(tokens: int, growth: float, turns: int = 1000) -> list[str]:
    """How often one sample passes a head of int8_pv_fp8, beside the error of all its rows."""
    call = samples.random_call(replace(SHAPE, q_len=tokens, kv_len=tokens), DEVICE)
    call = call.replace(q=call.q * growth, k=call.k * growth)
    exact, out = natively(call).float(), dense_kernels(128)["int8_pv_fp8"](call)
    norms = torch.stack((out - exact, exact), 3).norm(dim=4)[0]
    rows = sampling.rows_for(tokens, torch.arange(turns)[:, None])
    passes = relative_errors(norms[:, rows.to(DEVICE)]) <= TOLERANCE
    error = float((norms[..., 0].norm(dim=1) / norms[..., 1].norm(dim=1)).mean())
    return [
        f"{tokens:,}",
        f"{growth:g}",
        f"{error:.3f}",
        f"{int(passes.sum())} of {passes.numel()}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--growth", type=float, default=8)
    parser.add_argument("--starts", type=int, default=12, help="it grows from each of these calls")
    parser.add_argument("--calls", type=int, default=6, help="on grown inputs, for each start")
    arguments, rows = parser.parse_args(), []
    for backend, install in WAYS.items():
        api.start_over(router_for(install))
        for where, heads in ("all heads", slice(None)), ("one head", slice(5, 6)):
            with torch.inference_mode():
                errors = [
                    error
                    for start in range(arguments.starts)
                    for error in _worst_heads(
                        backend, heads, arguments.growth, start, arguments.calls
                    )
                ]
            wrong = sum(not error <= WRONG for error in errors)
            rows.append([backend, where, f"{wrong} of {len(errors)}", f"{max(errors):.3f}"])
    print(table(("Backend", "Grown in", f"Calls with a head over {WRONG}", "Worst head"), rows))
    if DEVICE.type == "cuda":
        misses = [_chance_of_a_miss(n, x) for n in (512, 1024, 4608, 32760) for x in (5, 8)]
        print(table(("Tokens", "Growth", "True error", "Samples that pass a head"), misses))
    print(hardware())


if __name__ == "__main__":
    main()
