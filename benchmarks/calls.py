"""Single calls under `fastest` and `triton`, guards on, against their peers in the same run."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import json
import statistics
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import (
    CUDNN,
    DEVICE,
    EFFICIENT,
    FLASH,
    MATH,
    NATIVE,
    STOCK_ORDER,
    hardware,
    in_order,
    natively,
    pack,
    race,
    reference,
    samples,
    table,
    timing,
)
from torch import Tensor

ROUTED = ("fastest", "triton")
LOSSY_PEERS = ("Sage 1", "Sage 2", "kitchen")
ROUTER = pack.module("runtime.api").current().router
Run = Callable[[], Tensor]


def _expanded(call: Any) -> Tensor:
    k, v = (x.repeat_interleave(call.q.shape[1] // x.shape[1], 1) for x in (call.k, call.v))
    return in_order([FLASH, EFFICIENT, MATH], call.replace(k=k, v=v, gqa=False))


def _chunked_matmul(call: Any) -> Tensor:
    scaled, keys = call.q * call.q.shape[3] ** -0.5, call.k.mT
    return torch.cat([(rows @ keys).softmax(-1) @ call.v for rows in scaled.split(4096, 2)], 2)


def _sage(module: Any, call: Any) -> Run:
    # Sage 1 centres K in place, so it gets a K of its own, made outside the timing.
    q, k, v = (x.transpose(1, 2) for x in (call.q, call.k.clone(), call.v))
    return lambda: module.sageattn(q, k, v, tensor_layout="NHD").transpose(1, 2)


def _libraries(second_sage: Path | None) -> dict[str, Any]:
    modules = []
    with suppress(ImportError):
        modules.append(importlib.import_module("sageattention"))
    if second_sage:
        spec: Any = importlib.util.spec_from_file_location(
            "other_sage", second_sage / "__init__.py"
        )
        modules.append(sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec)))
        spec.loader.exec_module(modules[-1])
    found = {f"Sage {1 + hasattr(m, 'sageattn_qk_int8_pv_fp16_cuda')}": m for m in modules}
    with suppress(ImportError):
        found["kitchen"] = importlib.import_module("comfy_kitchen")
    return found


def _peers(call: Any, libraries: dict[str, Any]) -> dict[str, Run]:
    peers: dict[str, Run] = {
        "ComfyUI order": partial(in_order, STOCK_ORDER, call),
        "no cuDNN": partial(in_order, [FLASH, EFFICIENT, MATH], call),
        "cuDNN": partial(in_order, [CUDNN], call),
        "bare SDPA": partial(natively, call),
    }
    if call.gqa:
        peers["KV expanded"] = partial(_expanded, call)
        peers["math"] = partial(in_order, [MATH], call)
    if call.q.shape[3] > 256:
        peers["chunked matmul"] = partial(_chunked_matmul, call)
    for name, module in libraries.items():
        if name == "kitchen":
            peers[name] = partial(module.int8_attention, *call.qkv, attn_mask=call.mask.tensor)
        elif call.mask.tensor is None:
            peers[name] = _sage(module, call)
    return peers


def _routed(backend: str, call: Any) -> Run:
    """As under a selector, which sets its choice once for the node."""
    scope = pack.module("runtime.calls.choice")
    choice = scope.Choice(backend, pack.module("messages.message").say("who.benchmark"))

    def run() -> Tensor:
        ROUTER.scope.choice = choice
        return torch.nn.functional.scaled_dot_product_attention(
            call.q, call.k, call.v, call.mask.tensor, enable_gqa=call.gqa
        )

    return run


def _measure(shape: Any, libraries: dict[str, Any]) -> dict[str, Any]:
    call, ledger = samples.random_call(shape, DEVICE), ROUTER.ledger
    rows = reference.spread_rows(call.q, 64)
    exact = reference.in_float64(call, rows)
    runs, errors, ran = {}, {}, {}
    ledger.begin(None)
    for name, run in {**_peers(call, libraries), **{b: _routed(b, call) for b in ROUTED}}.items():
        try:
            errors[name] = reference.relative_error(run()[:, :, rows], exact)
        except Exception:  # a peer that refuses the shape
            if name in ROUTED:
                raise
            continue
        if errors[name] < 0.1:
            runs[name] = run
    for name in ROUTED:  # past the dense checks of a shape's first calls
        for _ in range(3 if shape.q_len > 20000 else 20):
            runs[name]()
    times = race(runs, 0.1 if shape.q_len == shape.kv_len > 20000 else 0.03)
    for row in ledger.current.rows():
        ran[row.route.requested] = row.route.backend
    scratch = {name: timing.scratch_mib(run, DEVICE, may_reset=True) for name, run in runs.items()}
    return {"name": shape.name, "ms": times, "error": errors, "scratch_mib": scratch, "ran": ran}


def _rival(row: dict[str, Any]) -> str:
    """The quickest correct peer that is as exact as what `fastest` ran, or more so."""
    lossy = getattr(ROUTER.kernels.get(row["ran"]["fastest"]), "lossy", False)
    peers = [
        name for name in row["ms"] if name not in ROUTED and (lossy or name not in LOSSY_PEERS)
    ]
    return str(min(peers, key=row["ms"].get))


def _speed_ups(rows: list[dict[str, Any]]) -> dict[str, float]:
    """Geometric means over ComfyUI's order, which stands in where a peer refuses a row."""
    base = [row["ms"] for row in rows if row["ms"]["ComfyUI order"] >= 0.1] or [rows[0]["ms"]]
    names = dict.fromkeys(name for ms in base for name in ms)
    gains = {
        n: [ms["ComfyUI order"] / ms.get(n, ms["ComfyUI order"]) for ms in base] for n in names
    }
    return {
        "rows": len(base),
        **{n: round(statistics.geometric_mean(g), 2) for n, g in gains.items()},
    }


def _print(rows: list[dict[str, Any]]) -> None:
    lines = []
    for row in rows:
        ms, rival = row["ms"], _rival(row)
        times = [f"{ms[name]:.4g}" for name in ("ComfyUI order", "triton", "fastest")]
        ratio = f"{ms['fastest'] / ms[rival]:.2f}"
        lines.append([row["name"], *times, row["ran"]["fastest"], rival, f"{ms[rival]:.4g}", ratio])
    print(
        table(
            ("Shape", "ComfyUI", "triton", "fastest", "on", "Best peer", "ms", "Ratio"),
            lines,
        )
    )
    print("Speed-up over ComfyUI's order:", _speed_ups(rows), flush=True)


def _overhead() -> dict[str, float]:
    """Microseconds for a call so small that only the host's work counts."""
    q = torch.ones(1, 1, 16, 128, dtype=torch.float16, device=DEVICE)
    ROUTER.scope.choice = None
    functions = {"native": NATIVE, "routed": torch.nn.functional.scaled_dot_product_attention}
    rounds = [race({name: partial(f, q, q, q) for name, f in functions.items()}) for _ in range(10)]
    return {name: statistics.median(times[name] for times in rounds) * 1e3 for name in functions}


def _nearby(shape: Any) -> Any:
    """A tenth shorter, on lengths that no tile divides."""
    q_len, kv_len = (n if n <= 512 else int(n * 0.9) | 1 for n in (shape.q_len, shape.kv_len))
    return replace(shape, name=f"near {shape.name}", q_len=q_len, kv_len=kv_len)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help="default: all the built-in shapes")
    parser.add_argument("--other-sage", type=Path, help="the package folder of a second Sage")
    parser.add_argument("--nearby", action="store_true", help="also shapes near the built-in ones")
    parser.add_argument("--json", type=Path, help="where to write every figure")
    arguments = parser.parse_args()
    pack.load().install()
    libraries, bench = _libraries(arguments.other_sage), pack.module("runtime.tools.bench")
    shapes = [s for s in bench.built_in(DEVICE) if s.name in (arguments.shapes or [s.name])]
    results: dict[str, Any] = {"hardware": hardware()}
    groups = {"built-in": shapes, "nearby": list(map(_nearby, shapes)) if arguments.nearby else []}
    with torch.inference_mode():
        for group, members in groups.items():
            if members:
                results[group] = [_measure(shape, libraries) for shape in members]
                _print(results[group])
                results["overhead_us"] = _overhead()
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))
    print(results["hardware"], "- microseconds for a tiny call:", results["overhead_us"])


if __name__ == "__main__":
    main()
