"""Removes a mask that only hides whole keys, so that kernels without mask support can run."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.call import NO_MASK, Call, Runner
from ...kernels.layout import Layout, empty_output, laid_out, unbroadcast

HIDING_BIAS = -1e4  # beside a key with bias 0, such a key has weight 0 in fp32
MOST_ITEMS = 16

Keys = slice | Tensor


@dataclass
class LastMask:
    """A model's layers share a mask, and the GPU idles while the host works out its keys."""

    known: tuple[Tensor, list[Keys]] | None = None  # a copy on the host, and its slices


def visible_keys(call: Call, last: LastMask | None = None) -> list[Keys] | None:
    """The keys to keep for each batch item, or one entry for all. None where the mask does more.

    The mask is read on every call: inference tensors have no version to show an edit in place.
    `last` is for calls of one signature.
    """
    if call.mask.tensor is None:
        return None
    mask = unbroadcast(call.mask.tensor)
    if mask.shape[1] > 1 or mask.shape[2] > 1:
        mask = torch.stack((mask.amin((1, 2)), mask.amax((1, 2))), 1)
    copy, known = mask.to("cpu", copy=True), last and last.known
    if known and torch.equal(copy, known[0]):
        return known[1]
    kept = _keys_shown_by(copy, call.k.shape[2], mask.device)
    if last and kept and all(isinstance(keys, slice) for keys in kept):  # so no GPU memory is held
        last.known = copy, kept
    return kept


def _keys_shown_by(mask: Tensor, kv_len: int, device: torch.device) -> list[Keys] | None:
    bounds = mask.reshape(mask.shape[0], -1, mask.shape[-1]).expand(-1, -1, kv_len)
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
        kept.append(slice(first, last + 1) if last - first + 1 == len(index) else index.to(device))
    return kept


def attend_visible(attend: Runner, call: Call, kept: list[Keys], layout: Layout | None) -> Tensor:
    def on(q: Tensor, k: Tensor, v: Tensor, keys: Keys) -> Tensor:
        return attend(call.replace(q=q, k=k[:, :, keys], v=v[:, :, keys], mask=NO_MASK))

    if len(kept) == 1:
        out = on(call.q, call.k, call.v, kept[0])
    else:
        out = empty_output(call.q)
        for index, keys in enumerate(kept):
            item = slice(index, index + 1)
            out[item] = on(call.q[item], call.k[item], call.v[item], keys)
    return out if layout is None else laid_out(out, call.q, layout)
