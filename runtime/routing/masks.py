"""Removes a mask that only hides whole keys, so that kernels without mask support can run."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.call import NO_MASK, Bias, Call, Context, Runner, Span
from ...kernels.layout import Layout, empty_output, laid_out, unbroadcast
from ...kernels.signature import Signature
from ...messages.message import Text, say
from ..guards.outcomes import Failure, Fault

HIDING_BIAS = -1e4  # the weakest that models use to hide a key
SURELY_HIDING = -1e30  # no score makes up for it
NO_WEIGHT = 104.0  # a score this far below another has weight 0 in fp32
MOST_ITEMS = 16

Keys = slice | Tensor


class _Reading(NamedTuple):
    """What a mask that only hides keys was found to hold."""

    kept: list[Keys]  # for each batch item, or one entry for all
    weakest: float  # of the biases that hide a key


def _read(mask: Tensor, kv_len: int, device: torch.device) -> _Reading | None:
    bounds = mask.reshape(mask.shape[0], -1, mask.shape[-1]).expand(-1, -1, kv_len)
    least, most, weakest = bounds[:, 0], bounds[:, -1], float("-inf")
    if mask.dtype == torch.bool:
        shown, hidden = least, ~most
    else:
        most = most.float()  # bf16 rounds -1e4 up, to -9984
        shown, hidden = (least == 0) & (most == 0), most <= HIDING_BIAS * 0.99
        weakest = float(most.masked_fill(~hidden, weakest).max())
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
    return _Reading(kept, weakest)


def _widest_gap(call: Call) -> float:
    """Returns how far apart two scores of one query can be. It waits for the GPU."""
    norms = (torch.linalg.vector_norm(x, dim=3, dtype=torch.float32) for x in (call.q, call.k))
    scale = call.q.shape[3] ** -0.5 if call.scale is None else abs(call.scale)
    return 2 * scale * float(torch.stack([each.max() for each in norms]).prod())


def _identity(mask: Tensor) -> tuple[object, ...]:
    version = None if mask.is_inference() else mask._version
    return weakref.ref(mask.untyped_storage()), mask.data_ptr(), mask.stride(), version


class MaskReader:
    """Reads the masks of calls of one signature, which waits for the GPU.

    Only a tensor that had to stay is not read again, since a model's layers share it.
    """

    def __init__(self) -> None:
        self._last: tuple[Tensor, _Reading] | None = None  # a copy on the host, and its slices
        self._kept_whole: tuple[object, ...] = ()

    def _reading_of(self, given: Tensor, kv_len: int) -> _Reading | None:
        mask = unbroadcast(given)
        if mask.shape[1] > 1 or mask.shape[2] > 1:
            mask = torch.stack((mask.amin((1, 2)), mask.amax((1, 2))), 1)
        copy, last = mask.to("cpu", copy=True), self._last
        if last and torch.equal(copy, last[0]):
            return last[1]
        reading = _read(copy, kv_len, mask.device)
        if reading and all(isinstance(keys, slice) for keys in reading.kept):  # no GPU memory
            self._last = copy, reading
        return reading

    def visible_keys(self, call: Call) -> list[Keys] | None:
        """Returns the keys to keep, for each item or for all. None if it does more."""
        assert call.mask.tensor is not None
        if (identity := _identity(call.mask.tensor)) == self._kept_whole:
            return None
        if (reading := self._reading_of(call.mask.tensor, call.k.shape[2])) is None:
            self._kept_whole = identity
            return None
        is_hidden = reading.weakest <= SURELY_HIDING
        return (
            reading.kept if is_hidden or _widest_gap(call) + NO_WEIGHT < -reading.weakest else None
        )


def refusal(signature: Signature) -> Failure:
    """Turns down a call whose mask has to stay."""
    return Failure(Fault.REFUSED, say("refusal.mask_stays", mask=signature.mask_kind))


def _among(keys: Keys, context: Context) -> Context:
    """Moves the spans of keys to where they lie once the hidden keys are gone."""
    if not context.key_spans:
        return context
    edges = [edge for span in context.key_spans for edge in (span.start, span.stop)]
    if isinstance(keys, slice):
        edges = [min(max(edge, keys.start), keys.stop) - keys.start for edge in edges]
    else:
        edges = torch.searchsorted(keys, keys.new_tensor(edges)).tolist()
    moved = zip(context.key_spans, edges[::2], edges[1::2], strict=True)
    return context._replace(key_spans=tuple(Span(x.kind, a, b) for x, a, b in moved if a < b))


def _attend_visible(attend: Runner, kept: list[Keys], layout: Layout | None, call: Call) -> Tensor:
    def on(q: Tensor, k: Tensor, v: Tensor, keys: Keys) -> Tensor:
        k, v, context = k[:, :, keys], v[:, :, keys], _among(keys, call.context)
        return attend(call.replace(q=q, k=k, v=v, mask=NO_MASK, context=context))

    if len(kept) == 1:
        out = on(call.q, call.k, call.v, kept[0])
    else:
        out = empty_output(call.q)
        for index, keys in enumerate(kept):
            item = slice(index, index + 1)
            out[item] = on(call.q[item], call.k[item], call.v[item], keys)
    return out if layout is None else laid_out(out, call.q, layout)


class KeyDropping:
    """Runs masked calls with the hidden keys dropped."""

    def __init__(
        self,
        signature: Signature,
        attend: Runner,
        refusals: Callable[[Signature], list[Text]],
        layout: Layout | None,
    ) -> None:
        """`attend` gets what is left of a call, unless `refusals` objects to its sizes."""
        self._signature, self._attend, self._layout = signature, attend, layout
        self._reader, unmasked = MaskReader(), signature.without_mask()
        self._refusals = lru_cache(maxsize=256)(
            lambda batch, kv_len: refusals(replace(unmasked, batch=batch, kv_len=kv_len))
        )

    def runner_for(self, call: Call) -> Runner | Failure:
        """Returns the runner for this call's mask, or why there is none."""
        if (kept := self._reader.visible_keys(call)) is None:
            return refusal(self._signature)
        for keys in kept:
            count = keys.stop - keys.start if isinstance(keys, slice) else len(keys)
            if reasons := self._refusals(len(call.q) // len(kept), count):
                return Failure(Fault.REFUSED, say("route.clauses", reasons=reasons))
        return partial(_attend_visible, self._attend, kept, self._layout)


class OnRemovableMask:
    """Times a candidate on a mask that it takes, since this call's may have to stay."""

    def __init__(self, run: Callable[[Call], Any]) -> None:
        self._run = run
        self._is_removable: bool | None = None

    def __call__(self, call: Call) -> Any:
        if self._is_removable is None:
            self._is_removable = MaskReader().visible_keys(call) is not None
        if not self._is_removable:
            call = call.replace(mask=Bias(call.k.new_ones(1, call.k.shape[2], dtype=torch.bool)))
        return self._run(call)
