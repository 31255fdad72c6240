"""Calls ComfyUI's attention functions, and a model's own: a node's override, or a preference."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from ...kernels.backends.kitchen import SLICING
from ...kernels.call import Call, within
from ...kernels.slicing import in_head_slices
from ...messages.message import Message, Text, say
from ..calls.caller import Function
from ..calls.choice import CHOSEN, NESTED, OVERRIDDEN, Overridden, nested
from ..guards.outcomes import Passthrough
from ..patches import other_packs
from ..routing.router import Router
from ..system.findings import Finding, size_text
from . import host
from .host import OPTIONS, OVERRIDE, PREFERENCE

HostAttention = Callable[..., Tensor]
CORES_SPARSE = say("kinds.cores_node")


def is_cores_sparse(function: Any) -> bool:
    """Says whether a function is one that Model Sparse Attention gives a model."""
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    return str(file).endswith(host.SPARSE_NODE_FILE)


def may_free_inputs(function: Any) -> bool:
    """Says whether it takes containers. ComfyUI holds the inputs of any other."""
    return getattr(function, host.CONTAINER_FUNCTION, None) is not None


def note_held_inputs(router: Router, holder: Text, *inputs: Tensor) -> None:
    """Reports what it costs to keep Q, K and V from a function that would have freed them."""
    scope, storages = router.scope, (tensor.untyped_storage() for tensor in inputs)
    held = sum({each.data_ptr(): each.nbytes() for each in storages}.values())
    if held > scope.held_inputs.get(holder, 0):
        scope.held_inputs[holder] = held
        summary = say("memory.held", node=scope.label, function=holder, size=size_text(held))
        fix = say("memory.held.fix")
        router.ledger.note(Finding("held-inputs", "info", summary, fix, subject=scope.node_id))


def as_sdpa(
    q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None, skip_reshape: bool, gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Reshapes the tensors of ComfyUI's functions as SDPA takes them."""
    if not skip_reshape:
        batch, width = q.shape[0], q.shape[-1] // heads
        kv_heads = k.shape[-1] // width if gqa else heads
        q = q.reshape(batch, -1, heads, width).transpose(1, 2)
        k = k.reshape(batch, -1, kv_heads, width).transpose(1, 2)
        v = v.reshape(batch, -1, kv_heads, width).transpose(1, 2)
    if mask is not None and mask.ndim in (2, 3):  # ComfyUI's 3-D masks are per batch item
        mask = mask[None, None] if mask.ndim == 2 else mask[:, None]
    return q, k, v, mask


def hosts_result(function: HostAttention, args: Any, kwargs: Any, *_: object) -> Passthrough:
    """Runs a call as it was made. With three arguments bound, this is a call's `own`."""
    return Passthrough(nested(NESTED, function, *args, **kwargs))


def on_call(function: HostAttention, kwargs: Any, call: Call) -> Tensor:
    """Runs one of ComfyUI's functions on a Call's tensors, in its layout."""
    inputs = *call.qkv, call.q.shape[1], call.mask.tensor
    options = {**kwargs, "skip_reshape": True, "skip_output_reshape": True}
    return nested(NESTED, function, *inputs, **options)


def kitchens_result(
    function: HostAttention, kwargs: Any, keeps_heads: bool, call: Call, *_: object
) -> Passthrough:
    """Runs comfy-kitchen in slices, which saves as much as freeing Q, K and V early would."""
    out = in_head_slices(partial(on_call, function, kwargs), SLICING, call)
    return Passthrough(out if keeps_heads else heads_merged(out))


def heads_merged(out: Tensor) -> Tensor:
    """Reshapes SDPA's result as ComfyUI's functions give it."""
    batch, heads, tokens, width = out.shape
    return (out if tokens == 1 else out.transpose(1, 2)).reshape(batch, -1, heads * width)


def override_in(kwargs: dict[str, Any]) -> Any:
    """Returns the function that a node gave the model, if any."""
    options = kwargs.get(OPTIONS)
    return options[OVERRIDE] if isinstance(options, dict) and OVERRIDE in options else None


def preference_in(kwargs: dict[str, Any]) -> Any:
    """Returns the checkpoint's function. Newer ComfyUI passes a preference even with none."""
    return getattr(kwargs[PREFERENCE], "function", None) if PREFERENCE in kwargs else None


def prefers_sparse(kwargs: dict[str, Any]) -> bool:
    """Says whether the preference is sparse. Its function is a `partial` of ComfyUI's."""
    if getattr(kwargs[PREFERENCE], "method", None) == host.SPARSE_METHOD:
        return True
    function = getattr(preference_in(kwargs), "func", None)
    return function is not None and function is host.ON_SPARSE.find()


def _what_it_runs(function: Any) -> str:
    """Names a function's backend. Only ComfyUI's are known, also inside its own node's wrapper."""
    if f".{host.CORES_OVERRIDE}." in getattr(function, "__qualname__", "") and function.__closure__:
        function = function.__closure__[0].cell_contents
    module = host.WRAP_ATTN.owner()
    return next(
        (x for name, x in host.RUNS.items() if getattr(module, name, 0) is function), "other"
    )


@lru_cache(maxsize=256)
def _of_unknown_node(pack: str | None) -> Message:
    return say("who.override_of_pack", pack=pack) if pack else say("who.override")


def _label(router: Router, override: Any) -> Text:
    with suppress(TypeError):  # it cannot be referred to weakly
        if label := router.host.override_nodes.get(override):
            return label
    if is_cores_sparse(override):  # it sets a new one as sampling starts, over a later node's
        return CORES_SPARSE
    code = getattr(getattr(override, "func", override), "__code__", None)
    pack = other_packs.pack_holding(getattr(code, "co_filename", None))
    return _of_unknown_node(pack)


def models_function(router: Router, kwargs: dict[str, Any]) -> Function:
    """Describes the override that the model runs, or else its checkpoint's preference."""
    if (override := override_in(kwargs)) is None:
        is_sparse = prefers_sparse(kwargs)
        runs = "sparse" if is_sparse else _what_it_runs(preference_in(kwargs))
        return Function("preference", runs)
    return Function("override", _what_it_runs(override), _label(router, override))


def warn_if_sparsity_is_lost(router: Router, node: Text, kwargs: Any) -> None:
    """Warns where a node's override replaces the checkpoint's sparse attention."""
    if node and node != CORES_SPARSE and PREFERENCE in kwargs and prefers_sparse(kwargs):
        summary = say("run.sparsity_dropped", node=router.scope.label)
        fix = say("offer.bypass", node=node)
        finding = Finding("sparsity-dropped", "warning", summary, fix, subject=router.scope.node_id)
        router.ledger.note(finding)


def run_as_asked(label: Text, wrapped: HostAttention, args: Any, kwargs: Any) -> Passthrough:
    """Runs the model's own function, which ComfyUI's wrapper around `wrapped` calls."""
    overridden = Overridden(label, CHOSEN.get())
    out = within(OVERRIDDEN, overridden, nested, NESTED, wrapped, *args, **kwargs)
    return Passthrough(out, overridden.recorded_inside)


def take_back(call: Overridden, attend: HostAttention, *args: Any, **kwargs: Any) -> Tensor:
    """Routes a call that an override hands back to the function that it was given."""
    call.recorded_inside = True
    return within(OVERRIDDEN, None, nested, call.outer_choice, attend, *args, **kwargs)
