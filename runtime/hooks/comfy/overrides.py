"""A model's own attention function: a node's override, or a checkpoint's preferred_attention."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from typing import Any

from torch import Tensor

from ....messages.message import Message, Text, say
from ...calls.choice import CHOSEN, NESTED, OVERRIDDEN, Overridden, nested
from ...calls.origin import Origin, Runs
from ...guards.outcomes import Verbatim
from ...routing.router import Router
from ...system.findings import Finding
from ...system.host import Host
from ..packs import authors
from . import core_sparse
from .host_call import HOST_RUNS, HostAttention

OVERRIDE, PREFERENCE = "optimized_attention_override", "preferred_attention"
SPARSE_METHOD, SPARSE_FUNCTION = "comfy_kitchen_sol", "attention_comfy_kitchen_sol"
CORES_OVERRIDE = "ModelPatcher.set_model_optimized_attention."
CORES_SPARSE = say("kinds.cores_node")


def override_in(kwargs: dict[str, Any]) -> Any:
    options = kwargs.get("transformer_options")
    return options[OVERRIDE] if options is not None and OVERRIDE in options else None


def preference_in(kwargs: dict[str, Any]) -> Any:
    """Newer ComfyUI passes a preference with every call, and most name no function."""
    return getattr(kwargs[PREFERENCE], "function", None) if PREFERENCE in kwargs else None


def prefers_sparse(module: Any, kwargs: dict[str, Any]) -> bool:
    """Its function is a `partial` of ComfyUI's, which a pack may have wrapped."""
    if getattr(kwargs[PREFERENCE], "method", None) == SPARSE_METHOD:
        return True
    function = getattr(preference_in(kwargs), "func", None)
    return function is not None and function is getattr(module, SPARSE_FUNCTION, None)


def _what_it_runs(module: Any, function: Any) -> Runs:
    """Only ComfyUI's own functions are known, and its own node's wrapper of one."""
    if getattr(function, "__qualname__", "").startswith(CORES_OVERRIDE) and function.__closure__:
        function = function.__closure__[0].cell_contents
    for name, runs in HOST_RUNS.items():
        if getattr(module, name, None) is function:
            return runs
    return "other"


@lru_cache(maxsize=256)
def _of_unknown_node(pack: str | None) -> Message:
    return say("who.override_of_pack", pack=pack) if pack else say("who.override")


def _label(host: Host, override: Any) -> Text:
    with suppress(TypeError):  # it cannot be referred to weakly
        if label := host.override_nodes.get(override):
            return label
    if core_sparse.is_its(override):  # it sets a new one as sampling starts, over a later node's
        return CORES_SPARSE
    code = getattr(getattr(override, "func", override), "__code__", None)
    pack = authors.pack_holding(getattr(code, "co_filename", None))
    return _of_unknown_node(pack)


def with_models_function(origin: Origin, module: Any, host: Host, kwargs: dict[str, Any]) -> Origin:
    if (override := override_in(kwargs)) is None:
        is_sparse = prefers_sparse(module, kwargs)
        runs = "sparse" if is_sparse else _what_it_runs(module, preference_in(kwargs))
        return origin.but(has_preference=True, model_runs=runs)
    return origin.but(override=_label(host, override), model_runs=_what_it_runs(module, override))


def warn_if_sparsity_is_lost(router: Router, module: Any, node: Text, kwargs: Any) -> None:
    """ComfyUI itself lets a node's override replace the checkpoint's sparse attention."""
    if node and node != CORES_SPARSE and PREFERENCE in kwargs and prefers_sparse(module, kwargs):
        summary = say("run.sparsity_dropped", node=router.scope.label)
        name, fix = f"sparsity-dropped:{router.scope.node_id}", say("offer.bypass", node=node)
        router.ledger.note(Finding(name, "warning", summary, fix))


def run_as_asked(label: Text, wrapped: HostAttention, args: Any, kwargs: Any) -> Verbatim:
    """`wrapped` is under ComfyUI's wrap_attn, which calls the model's function."""
    overridden = Overridden(label, CHOSEN.get())
    token = OVERRIDDEN.set(overridden)
    try:
        out = nested(NESTED, wrapped, *args, **kwargs)
    finally:
        OVERRIDDEN.reset(token)
    return Verbatim(out, overridden.recorded_inside)


def take_back(call: Overridden, attend: HostAttention, *args: Any, **kwargs: Any) -> Tensor:
    """For an override that hands the call back to the function that it was given."""
    call.recorded_inside = True
    tokens = CHOSEN.set(call.outer_choice), OVERRIDDEN.set(None)
    try:
        return attend(*args, **kwargs)
    finally:
        CHOSEN.reset(tokens[0])
        OVERRIDDEN.reset(tokens[1])
