"""Prints the support table of docs/routing.md from the backends' own declarations."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
pack: Any = importlib.import_module("support.pack")
HEADER = (
    "Backend",
    "Precision",
    "Tolerance",
    "GPU",
    "dtypes",
    "head_dim",
    "Mask",
    "Causal",
    "GQA",
    "Varlen",
    "Run on",
)


def row(kernel: Any) -> list[str]:
    support = kernel.support
    return [
        f"`{kernel.name}`",
        f"{kernel.bits}-bit" if kernel.lossy else "exact",
        "the budget" if kernel.quality == "sparse" else f"{kernel.tolerance:g}",
        ", ".join(f"sm{arch}" for arch in support.archs) or f"sm{support.min_arch}+",
        ", ".join(name.replace("bfloat", "bf").replace("float", "fp") for name in support.dtypes),
        str(pack.module("kernels.contract").describe_values(support.head_dims)),
        ("yes" if support.dense_masks else "by key") if support.masks else "no",
        "yes" if support.causal_unequal else "equal lengths" if support.causal else "no",
        "yes" if support.gqa else "no",
        "yes" if support.varlen_up_to else "no",
        kernel.run_on or "no real hardware",
    ]


if __name__ == "__main__":
    kernels = pack.module("kernels.registry").all_kernels()
    for cells in (HEADER, ["---"] * len(HEADER), *map(row, kernels)):
        print(f"| {' | '.join(cells)} |")
