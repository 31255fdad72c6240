"""Variable lengths on torch alone: one launch where its fused kernels allow, otherwise a loop."""

from __future__ import annotations

from functools import partial
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor

from ..call import CAUSAL, NO_MASK, Bias, Call, Mask, Runner
from ..contract import GRID_LIMIT
from ..layout import aligned, expand_kv
from ..segments import Segments, as_one_item, packed
from ..signature import Signature
from ..stock import efficient_takes, flash_takes
from ..torch_compat import efficient_varlen, flash_varlen
from .sdpa_pieces import MOST_SCORES


def _on_flash(call: Call) -> Tensor:
    segments = cast(Segments, call.mask)
    q, k, v = (packed(aligned(tensor)) for tensor in call.qkv)
    lengths = *segments.on(q.device), segments.q.longest, segments.k.longest
    out = flash_varlen(q, k, v, *lengths, 0.0, segments.causal, False, scale=call.scale)[0]
    return as_one_item(segments.with_idle_rows_cleared(out))


def _on_efficient(call: Call) -> Tensor:
    segments = cast(Segments, call.mask)
    inputs = call.q, *expand_kv(call.k, call.v, call.q.shape[1])
    q, k, v = (aligned(tensor).transpose(1, 2) for tensor in inputs)
    lengths = *segments.on(q.device), segments.q.longest, segments.k.longest
    out = efficient_varlen(
        q, k, v, None, *lengths, 0.0, int(segments.causal), False, scale=call.scale
    )[0]
    return as_one_item(segments.with_idle_rows_cleared(out[0]))


def _mask_for(segments: Segments, rows: int, keys: int, device: torch.device) -> Mask:
    if not segments.from_end or rows == keys:
        return CAUSAL if segments.causal else NO_MASK
    return Bias(torch.ones(rows, keys, dtype=torch.bool, device=device).tril_(keys - rows))


def one_by_one(attend: Runner, call: Call) -> Tensor:
    """Runs each segment as a call of its own."""
    segments, q = cast(Segments, call.mask), call.q
    k, v = expand_kv(call.k, call.v, q.shape[1])
    out = as_one_item(q.new_zeros(q.shape[2], q.shape[1], v.shape[3]))
    for (first, end), (first_key, end_key) in zip(*map(pairwise, segments.bounds()), strict=True):
        count, step = end_key - first_key, max(1, end - first)
        if segments.from_end and count > step:  # it needs a mask, with a value for each score
            step = max(1, MOST_SCORES // count)
        elif segments.from_end:
            first = max(first, end - count)  # earlier rows see no key
        for start in range(first, end if count else first, step):
            stop = min(start + step, end)
            rows, keys = slice(start, stop), slice(first_key, end_key - (end - stop))
            mask = _mask_for(segments, stop - start, keys.stop - first_key, q.device)
            part = {"q": q[:, :, rows], "k": k[:, :, keys], "v": v[:, :, keys]}
            out[:, :, rows] = attend(call.replace(**part, mask=mask, gqa=False))
    return out


def prepare(signature: Signature, attend: Runner) -> Runner:
    """Returns a variable-length runner. `attend` runs one segment, with ungrouped heads."""
    is_plain = not (signature.irregular or signature.dropout) and signature.batch <= GRID_LIMIT
    if is_plain and signature.device.is_cuda:
        # With one query a segment, flash reshapes the call as if none were empty.
        fits_flash = signature.q_len > 1 and not signature.head_dim % 8
        aligns_as_flash = not signature.causal or signature.shares_offsets or signature.from_end
        dense = signature.as_one_segment()
        if flash_varlen and fits_flash and aligns_as_flash and flash_takes(dense):
            return _on_flash
        if efficient_varlen and not signature.from_end and efficient_takes(dense):
            return _on_efficient
    return partial(one_by_one, attend)
