"""Knows ComfyUI's own Model Sparse Attention node by what it leaves in a model's options."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

FILE = "nodes_sparse_attention.py"


def is_its(function: Any) -> bool:
    return str(getattr(getattr(function, "__code__", None), "co_filename", "")).endswith(FILE)


def runs_past_the_router(transformer_options: Mapping[str, Any]) -> bool:
    """These two go from a block's projections to the kernel, with no attention function between."""
    blocks = transformer_options.get("patches_replace", {}).get("dit", {})
    patches = transformer_options.get("chunked_attention_override"), *blocks.values()
    return any(map(is_its, patches))
