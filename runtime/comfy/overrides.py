"""A model's own attention function: a node's override, or a checkpoint's preferred_attention."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from ...kernels.backends.kitchen import SLICING
from ...kernels.call import Call
from ...kernels.slicing import in_head_slices
from ...messages.message import Message, Text, say
from ..calls.caller import Function
from ..calls.choice import CHOSEN, NESTED, OVERRIDDEN, Overridden, nested
from ..guards.outcomes import Passthrough
from ..patches import other_packs
from ..routing.router import Router
from ..system.findings import Finding, size_text
from ..system.host import Host

FILE = "nodes_sparse_attention.py"


def is_its(function: Any) -> bool:
    return str(getattr(getattr(function, "__code__", None), "co_filename", "")).endswith(FILE)


def runs_past_the_router(transformer_options: Mapping[str, Any]) -> bool:
    """These two go from a block's projections to the kernel, with no attention function between."""
    blocks = transformer_options.get("patches_replace", {}).get("dit", {})
    patches = transformer_options.get("chunked_attention_override"), *blocks.values()
    return any(map(is_its, patches))


def may_free_inputs(function: Any) -> bool:
    """For any other, ComfyUI's own wrapper holds them until it returns."""
    return getattr(function, "container_function", None) is not None


def note(router: Router, holder: Text, *inputs: Tensor) -> None:
    scope, storages = router.scope, (tensor.untyped_storage() for tensor in inputs)
    held = sum({each.data_ptr(): each.nbytes() for each in storages}.values())
    if held > scope.held_inputs.get(holder, 0):
        scope.held_inputs[holder] = held
        summary = say("memory.held", node=scope.label, function=holder, size=size_text(held))
        name = f"held-inputs:{scope.node_id}"
        router.ledger.note(Finding(name, "info", summary, say("memory.held.fix")))


HostAttention = Callable[..., Tensor]
HOST_RUNS = {
    "attention_pytorch": "sdpa",
    "attention_xformers": "xformers",
    "attention_comfy_kitchen_int8": "kitchen",
    "attention_basic": "exact",
    "attention_split": "exact",
    "attention_sub_quad": "exact",
    "attention_flash": "exact",
}


def as_sdpa(
    q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None, skip_reshape: bool, gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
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
    """With its first three arguments bound, this is a call's `own`."""
    return Passthrough(nested(NESTED, function, *args, **kwargs))


def on_call(function: HostAttention, kwargs: Any, call: Call) -> Tensor:
    """One of ComfyUI's functions, with a Call's tensors and in its layout."""
    inputs = *call.qkv, call.q.shape[1], call.mask.tensor
    options = {**kwargs, "skip_reshape": True, "skip_output_reshape": True}
    out: Tensor = nested(NESTED, function, *inputs, **options)
    return out


def kitchens_result(
    function: HostAttention, kwargs: Any, keeps_heads: bool, call: Call, *_: object
) -> Passthrough:
    """It would free Q, K and V early, which a fallback needs. Slices keep its peak as low."""
    out = in_head_slices(partial(on_call, function, kwargs), SLICING, call)
    return Passthrough(out if keeps_heads else heads_merged(out))


def heads_merged(out: Tensor) -> Tensor:
    batch, heads, tokens, width = out.shape
    return (out if tokens == 1 else out.transpose(1, 2)).reshape(batch, -1, heads * width)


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


def _what_it_runs(module: Any, function: Any) -> str:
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
    if is_its(override):  # it sets a new one as sampling starts, over a later node's
        return CORES_SPARSE
    code = getattr(getattr(override, "func", override), "__code__", None)
    pack = other_packs.pack_holding(getattr(code, "co_filename", None))
    return _of_unknown_node(pack)


def models_function(module: Any, host: Host, kwargs: dict[str, Any]) -> Function:
    """Describes the override that the model runs, or else its checkpoint's preference."""
    if (override := override_in(kwargs)) is None:
        is_sparse = prefers_sparse(module, kwargs)
        runs = "sparse" if is_sparse else _what_it_runs(module, preference_in(kwargs))
        return Function("preference", runs)
    return Function("override", _what_it_runs(module, override), _label(host, override))


def warn_if_sparsity_is_lost(router: Router, module: Any, node: Text, kwargs: Any) -> None:
    """ComfyUI itself lets a node's override replace the checkpoint's sparse attention."""
    if node and node != CORES_SPARSE and PREFERENCE in kwargs and prefers_sparse(module, kwargs):
        summary = say("run.sparsity_dropped", node=router.scope.label)
        name, fix = f"sparsity-dropped:{router.scope.node_id}", say("offer.bypass", node=node)
        router.ledger.note(Finding(name, "warning", summary, fix))


def run_as_asked(label: Text, wrapped: HostAttention, args: Any, kwargs: Any) -> Passthrough:
    """`wrapped` is under ComfyUI's wrap_attn, which calls the model's function."""
    overridden = Overridden(label, CHOSEN.get())
    token = OVERRIDDEN.set(overridden)
    try:
        out = nested(NESTED, wrapped, *args, **kwargs)
    finally:
        OVERRIDDEN.reset(token)
    return Passthrough(out, overridden.recorded_inside)


def take_back(call: Overridden, attend: HostAttention, *args: Any, **kwargs: Any) -> Tensor:
    """For an override that hands the call back to the function that it was given."""
    call.recorded_inside = True
    tokens = CHOSEN.set(call.outer_choice), OVERRIDDEN.set(None)
    try:
        return attend(*args, **kwargs)
    finally:
        CHOSEN.reset(tokens[0])
        OVERRIDDEN.reset(tokens[1])
