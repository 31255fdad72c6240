"""A shortcut for one token's call, since the host's work is what bounds text generation."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ....kernels.backends.sdpa import NATIVE, is_cudnn_on
from ....kernels.call import Call
from ....kernels.stock import HAS_GQA
from ...calls.scope import CHOSEN, INSIDE_NODE, OVERRIDDEN, Origin
from ...routing.ledger import Count
from ...routing.router import DECODED_TOKENS_PER_PLAN, Router

# What ComfyUI's language models pass, with no mask.
PLAIN = {"mask": None, "skip_reshape": True}
GROUPED = {**PLAIN, "enable_gqa": True}
_UNSEEN = Count()
_autocasting = torch._C._is_any_autocast_enabled


def decode(router: Router, origin: Origin, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result with its heads merged, or None where the call must take the usual path."""
    if len(args) != 4 or kwargs.get("mask") is not None:
        return None
    q, k, v, _ = args
    gqa = HAS_GQA and kwargs == GROUPED
    if not (gqa or kwargs == PLAIN) or not type(q) is type(k) is type(v) is Tensor:
        return None
    scope = INSIDE_NODE.get() or router.running
    try:
        batch, heads, tokens, width = shape = q.shape
        items, kv_heads, keys, key_width = k.shape
        if tokens != 1 or keys < 2 or OVERRIDDEN.get() or _autocasting() or is_cudnn_on():
            return None
        sizes = shape, items, kv_heads, keys // DECODED_TOKENS_PER_PLAN, key_width
        key = sizes, q.dtype, q.device, gqa, scope, CHOSEN.get() or scope.choice, origin
        count = router.decoding_shortcuts.get(key, _UNSEEN)
        if count is None:
            return None
        (qb, qh, qt, qc), (kb, kh, kt, kc), (vb, vh, vt, vc) = q.stride(), k.stride(), v.stride()
        starts = q.data_ptr() | k.data_ptr() | v.data_ptr()
    except (RuntimeError, ValueError):  # no plain tensors of four dimensions
        return None
    if starts & 15 or (qb | qh | qt | kb | kh | kt | vb | vh | vt) & 7 or not qc == kc == vc == 1:
        return None
    if count is _UNSEEN:
        if (count := router.decoding_shortcut(Call(q, k, v, enable_gqa=gqa), origin, key)) is None:
            return None
    try:
        out = NATIVE(q, k, v, enable_gqa=True) if gqa else NATIVE(q, k, v)
        out = out.reshape(batch, 1, heads * width)
    except (IndexError, RuntimeError):  # the router may know how to run it
        return None
    count.count += 1
    count.note_keys(keys)
    return out
