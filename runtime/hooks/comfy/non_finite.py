"""Finds the node that first made a latent or an image NaN, and says whether attention did it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....messages.message import Text, say
from ...calls.reference import all_finite
from ...routing.ledger.ledger import Ledger
from ...system.findings import Finding
from . import pack_options
from .graph import Graph

PREFIX = "non-finite-output:"
MOST_VALUES = 2**18  # of an image. Black frames are black throughout, so some rows will do.
_LATENT, _IMAGE = say("nan.latent"), say("nan.image")


class Attention(NamedTuple):
    """In the node that just ran."""

    was_given_nan: bool
    unchecked: Mapping[Text, Tensor | None]


def _samples(value: Any) -> Iterator[tuple[Text, Tensor]]:
    if isinstance(value, dict) and (samples := value.get("samples")) is not None:
        parts = [samples] if type(samples) is Tensor else getattr(samples, "tensors", ())
        yield from ((_LATENT, part) for part in parts if type(part) is Tensor)
    elif type(value) is Tensor and value.ndim == 4 and value.shape[3] in (1, 3, 4):
        yield _IMAGE, value[:, :: -(-value.numel() // MOST_VALUES) or 1]


def spoilt_among(values: Sequence[Any], passed_on: Collection[int] = ()) -> Text:
    """What holds a NaN or an infinity, if anything does."""
    for value in values:
        for what, tensor in () if id(value) in passed_on else _samples(value):
            is_readable = tensor.layout == torch.strided and not tensor.is_meta
            if is_readable and tensor.is_floating_point() and tensor.element_size() > 1:
                if not all_finite(tensor.detach()):
                    return what
    return ""


def _cause(attention: Attention, has_run: bool, graph: Graph, node_id: str) -> tuple[Text, Text]:
    """With its fix."""
    sums, elsewhere = attention.unchecked.items(), say("nan.elsewhere.fix")
    if guilty := [name for name, total in sums if total is not None and not math.isfinite(total)]:
        return say("nan.likely", what=guilty[0]), pack_options.how_to_turn_off(graph, node_id)
    if unknown := [name for name, total in sums if total is None]:
        return say("nan.unchecked", what=unknown), say("nan.unchecked.fix")
    if attention.was_given_nan:
        return say("nan.inputs"), elsewhere
    return say("nan.checked") if has_run else say("nan.no_attention"), elsewhere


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
        cause, fix = _cause(attention, ledger.current.has_calls_in(node_id), graph, node_id)
        summary = say("nan.first", node=graph.label(node_id), what=what, cause=cause)
        ledger.note(Finding(f"{PREFIX}{node_id}", "error", summary, fix))
    elif not any(each.id.startswith(PREFIX) for each in ledger.current.findings.listed()):
        earlier = graph.links(node_id)[source][0]
        summary = say("nan.given", node=graph.label(node_id), earlier=graph.label(earlier))
        ledger.note(Finding(f"{PREFIX}{earlier}", "error", summary, say("nan.given.fix")))
