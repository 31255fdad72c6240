"""Removes a mask that only hides whole keys, so that kernels without mask support can run."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.call import NO_MASK, Call, Runner
from ...kernels.layout import Layout, empty_output, laid_out, unbroadcast

HIDING_BIAS = -1e4  # beside a key with bias 0, such a key has weight 0 in fp32
MOST_ITEMS = 16

Keys = slice | Tensor


def visible_keys(call: Call) -> list[Keys] | None:
    """The keys to keep for each batch item, or one entry for all. None where the mask does more.

    The mask is read on every call: inference tensors have no version to show an edit in place.
    """
    if call.mask.tensor is None:
        return None
    mask, kv_len = unbroadcast(call.mask.tensor), call.k.shape[2]
    if mask.shape[1] > 1 or mask.shape[2] > 1:
        mask = torch.stack((mask.amin((1, 2)), mask.amax((1, 2))), 1)
    bounds = mask.cpu().reshape(mask.shape[0], -1, mask.shape[-1]).expand(-1, -1, kv_len)
    least, most = bounds[:, 0], bounds[:, -1]
    if mask.dtype == torch.bool:
        shown, hidden = least, ~most
    else:
        shown, hidden = (least == 0) & (most == 0), most <= HIDING_BIAS
    if not (shown | hidden).all() or not shown.any(1).all():
        return None
    if (shown == shown[0]).all():
        shown = shown[:1]
    if len(shown) > MOST_ITEMS:
        return None
    kept: list[Keys] = []
    for row in shown:
        index = row.nonzero()[:, 0]
        first, last = int(index[0]), int(index[-1])
        kept.append(
            slice(first, last + 1) if last - first + 1 == len(index) else index.to(mask.device)
        )
    return kept


def attend_visible(attend: Runner, call: Call, kept: list[Keys], layout: Layout | None) -> Tensor:
    def on(items: slice, keys: Keys) -> Tensor:
        k, v = call.k[items][:, :, keys], call.v[items][:, :, keys]
        return attend(call.replace(q=call.q[items], k=k, v=v, mask=NO_MASK))

    if len(kept) == 1:
        out = on(slice(None), kept[0])
    else:
        out = empty_output(call.q)
        for index, keys in enumerate(kept):
            out[index : index + 1] = on(slice(index, index + 1), keys)
    return out if layout is None else laid_out(out, call.q, layout)
