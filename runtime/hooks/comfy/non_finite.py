"""Finds the node that first made a latent or an image NaN, and says whether attention did it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...calls.reference import all_finite
from ...routing.ledger.rows import Ledger
from ...system.findings import Finding
from .graph import Graph

PREFIX = "non-finite-output:"
MOST_VALUES = 2**18  # of an image. Black frames are black throughout, so some rows will do.
_NOT_ATTENTION = (
    "Check the model file, LoRAs and VAE, and try bf16 or fp32 in place of fp16 or fp8."
)


class Attention(NamedTuple):
    """In the node that just ran."""

    was_given_nan: bool
    unchecked: Mapping[str, Tensor | None]


def _samples(value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, dict) and (samples := value.get("samples")) is not None:
        parts = [samples] if type(samples) is Tensor else getattr(samples, "tensors", ())
        yield from (("a latent", part) for part in parts if type(part) is Tensor)
    elif type(value) is Tensor and value.ndim == 4 and value.shape[3] in (1, 3, 4):
        yield "an image", value[:, :: -(-value.numel() // MOST_VALUES) or 1]


def spoilt_among(values: Sequence[Any], passed_on: Collection[int] = ()) -> str:
    """What holds a NaN or an infinity, if anything does."""
    for value in values:
        for what, tensor in () if id(value) in passed_on else _samples(value):
            is_readable = tensor.layout == torch.strided and not tensor.is_meta
            if is_readable and tensor.is_floating_point() and tensor.element_size() > 1:
                if not all_finite(tensor.detach()):
                    return what
    return ""


def _cause(attention: Attention, has_run: bool) -> tuple[str, str]:
    sums = attention.unchecked.items()
    if guilty := [name for name, total in sums if total is not None and not math.isfinite(total)]:
        fix = "Switch that pack's attention option to sdpa, and run it again."
        return f"Attention is the likely cause: {guilty[0]}, gave NaN.", fix
    if unknown := [name for name, total in sums if total is None]:
        fix = "Turn the guards on, choose sdpa in that node or in a selector, and run it again."
        return f"Attention may be the cause: nothing checked {' or '.join(unknown)}.", fix
    if attention.was_given_nan:
        return "Attention is not the cause: its inputs already held NaN.", _NOT_ATTENTION
    if has_run:
        return "Attention is not the cause: each call was exact, or was checked.", _NOT_ATTENTION
    return "Attention is not the cause: the router saw none in that node.", _NOT_ATTENTION


def report(
    ledger: Ledger,
    graph: Graph,
    node_id: str,
    inputs: Mapping[str, Sequence[Any]],
    outputs: Sequence[Sequence[Any]],
    attention: Attention,
) -> None:
    given = {id(value) for values in inputs.values() for value in values}
    if not (what := spoilt_among([value for values in outputs for value in values], given)):
        return
    source = next(
        (name for name in graph.links(node_id) if spoilt_among(inputs.get(name, ()))), None
    )
    if source is None:
        cause, fix = _cause(attention, ledger.current.has_calls_in(node_id))
        summary = (
            f"{graph.label(node_id)} was the first to make {what} with NaN or infinity, "
            f"which comes out black or as noise. {cause}"
        )
        ledger.note(Finding(f"{PREFIX}{node_id}", "error", summary, fix))
    elif not any(each.id.startswith(PREFIX) for each in ledger.current.findings.listed()):
        earlier = graph.links(node_id)[source][0]
        summary = (
            f"{graph.label(node_id)} was given NaN or infinity by {graph.label(earlier)}, "
            "whose making the router did not see in this prompt. It may have been cached."
        )
        fix = "Change the seed, so that the nodes before it run again and the cause shows."
        ledger.note(Finding(f"{PREFIX}{earlier}", "error", summary, fix))
