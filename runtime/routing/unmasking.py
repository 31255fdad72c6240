"""Removes a mask that only hides whole keys, so that kernels without mask support can run."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ...kernels.layout import empty_output, unbroadcast

HIDING_BIAS = -1e4  # beside a key with bias 0, such a key has weight 0 in fp32
MOST_ITEMS = 16

Keys = slice | Tensor


def visible_keys(mask: Tensor, kv_len: int) -> list[Keys] | None:
    """The keys to keep for each batch item, or one entry for all. None where the mask does more.

    The mask is read on every call: inference tensors have no version to show an edit in place.
    """
    mask = unbroadcast(mask)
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


def attend_visible(
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kept: list[Keys],
) -> Tensor:
    if len(kept) == 1:
        return attend(q, k[:, :, kept[0]], v[:, :, kept[0]])
    out = empty_output(q)
    for index, keys in enumerate(kept):
        item = slice(index, index + 1)
        out[item] = attend(q[item], k[item][:, :, keys], v[item][:, :, keys])
    return out
