"""PyTorch's own operator: the fallback for everything, so it refuses nothing."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor

from ..call import CAUSAL, NO_MASK, Bias, Call, Mask, Runner
from ..contract import GRID_LIMIT
from ..layout import Layout, aligned, aligned_bias, expand_kv, laid_out, tokens_first_strides
from ..segments import Segments, as_one_item, packed
from ..signature import Signature
from ..slicing import in_pieces, part_of
from ..stock import HAS_GQA, LAYOUTS, WITHOUT_CUDNN, efficient_takes, first_to_take, flash_takes
from ..torch_compat import (
    NATIVE,
    efficient_varlen,
    flash_varlen,
    is_cudnn_on,
    is_efficient_on,
    is_math_on,
)
from .sdpa_pieces import MOST_SCORES, InLinearMemory, Listener, as_4d

BATCH_LIMIT = 2**15


def natively(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    gqa: bool,
) -> Tensor:
    """Calls torch's operator, and makes up the enable_gqa that it lacks before 2.5."""
    if gqa is not False:
        if HAS_GQA:
            return NATIVE(q, k, v, mask, dropout_p, causal, scale=scale, enable_gqa=gqa)
        k, v = expand_kv(k, v, q.shape[-3])
    if scale is None:
        return NATIVE(q, k, v, mask, dropout_p, causal)
    return NATIVE(q, k, v, mask, dropout_p, causal, scale=scale)


def as_given(call: Call) -> Tensor:
    """Runs a call on torch's operator, unchanged."""
    q, k, v, mask = call.q, call.k, call.v, call.mask
    return natively(q, k, v, mask.tensor, call.dropout_p, mask.causal, call.scale, call.gqa)


def caller_chose_kernels() -> bool:
    """Says whether sdpa_kernel is in force. Flash's flag means nothing where torch lacks it."""
    return not (is_efficient_on() and is_math_on())


def _without_cudnn(attend: Runner, call: Call) -> Tensor:
    # Any sdpa_kernel list that names cuDNN turns it back on. In a shorter list it may be the
    # only kernel that can run, or the only one in linear memory, so there it stays.
    if not is_cudnn_on() or caller_chose_kernels():
        return attend(call)
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        return attend(call)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


def _with_keys_expanded(native: Runner, call: Call) -> Tensor:
    k, v = expand_kv(call.k, call.v, call.q.shape[1])
    return native(call.replace(k=k, v=v, gqa=False))


def _with_groups_folded(native: Runner, call: Call) -> Tensor:
    """The query heads of a group become more rows of one head, so no key is copied."""
    q, k = call.q, call.k
    folded = q.reshape(q.shape[0], k.shape[1], -1, q.shape[3])
    return native(call.replace(q=folded, gqa=False)).reshape(q.shape)


def _in_batches(attend: Runner, call: Call) -> Tensor:
    heads, starts = slice(0, call.k.shape[1]), range(0, call.q.shape[0], BATCH_LIMIT)
    return torch.cat([attend(part_of(call, slice(at, at + BATCH_LIMIT), heads)) for at in starts])


def _form_for(signature: Signature, native: Runner) -> Runner:
    """A form of the call that one of torch's kernels runs in linear memory, without cuDNN."""
    attend = native
    if signature.mask and signature.causal:  # only the math kernel rejects this, so the form stays
        return attend
    if signature.grouped and (signature.irregular or not flash_takes(signature)):
        rows_differ = signature.causal or signature.mask_per_query or signature.mask_per_head
        form = _with_keys_expanded if signature.irregular or rows_differ else _with_groups_folded
        attend = partial(form, native)
    if signature.batch > BATCH_LIMIT and not signature.irregular:
        attend = partial(_in_batches, attend)
    return attend


def _readable_copy(tensor: Tensor) -> Tensor:
    size, (by_batch, by_head, by_token, by_channel) = tensor.element_size(), tensor.stride()
    is_readable = not (tensor.data_ptr() | (by_batch | by_head | by_token) * size) & 15
    # No copy could align such a head_dim. Flash pads it, and the others refuse it.
    if by_channel == 1 and (is_readable or tensor.shape[3] * size & 15):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class FusedKernels:
    """Runs torch's operator on a GPU, without cuDNN and on inputs that it can safely read.

    Its fused kernels load 16 bytes at a time, and do not check that they can. A view that starts or
    steps anywhere else costs the process, so it is copied first.
    """

    def __init__(
        self, signature: Signature, native: Runner, attend: Runner, layout: Layout | None
    ) -> None:
        self._native = native
        self._attend, self._layout, self._needs_cast = attend, layout, signature.mask_needs_cast
        self._own_layout = LAYOUTS[first_to_take(signature, WITHOUT_CUDNN)]

    def _readable(self, call: Call) -> Call | None:
        """None where torch would take its math kernel, which reads anything."""
        q, k, v, bias = call.q, call.k, call.v, call.mask.tensor
        try:
            (qb, qh, qt, qc), (kb, kh, kt, kc) = q.stride(), k.stride()
            vb, vh, vt, vc = v.stride()
            starts = q.data_ptr() | k.data_ptr() | v.data_ptr()
            bias_start = 0 if bias is None else bias.data_ptr()
        except (RuntimeError, ValueError):  # under vmap a tensor has no address; V is not 4-D
            return None
        has_gaps = not qc == kc == vc == 1
        if has_gaps and self._attend is self._native:
            return None
        steps = (qb | qh | qt | kb | kh | kt | vb | vh | vt) * q.element_size()
        if has_gaps or (starts | steps) & 15:
            call = call.replace(q=_readable_copy(q), k=_readable_copy(k), v=_readable_copy(v))
        # torch mends a bias's strides, but not its start, its dtype or a broadcast over keys.
        if bias is not None and (
            self._needs_cast or bias_start & 15 or bias.shape[-1] != k.shape[2]
        ):
            call = call.replace(mask=Bias(aligned_bias(bias, q, k.shape[2])))
        return call

    def leaves_alone(self, call: Call) -> bool:
        """Says whether it would change neither the call nor its result."""
        is_laid_out = self._layout is None or (
            (self._layout, self._own_layout) == ("like the query", "tokens first")
            and call.q.stride() == tokens_first_strides(call.q)
        )
        return self._attend is as_given and is_laid_out and self._readable(call) is call

    def __call__(self, call: Call) -> Tensor:
        if (readable := self._readable(call)) is None:
            return _without_cudnn(self._native, call)
        out, bias = _without_cudnn(self._attend, readable), call.mask.tensor
        # In either case stock torch would not have taken cuDNN, whose layout this is.
        is_learnt = bias is not None and bias.requires_grad
        if self._layout is None or caller_chose_kernels() or is_learnt:
            return out
        return laid_out(out, call.q, self._layout)


def prepare(
    signature: Signature, layout: Layout | None = None, listener: Listener | None = None
) -> Runner:
    """Returns torch's runner for a signature. `layout` is stock's, if the caller needs it."""
    if signature.varlen:
        return _prepare_varlen(signature, prepare(signature.as_one_segment(), None, listener))
    native: Runner = as_given
    if signature.scores > MOST_SCORES:
        native = InLinearMemory(as_given, signature.device, listener)
    if signature.device.kind not in ("nvidia", "rocm"):
        return native
    attend = _form_for(signature, native)
    if signature.malformed:
        return partial(_without_cudnn, attend)
    if attend is native and LAYOUTS[first_to_take(signature, WITHOUT_CUDNN)] == layout:
        layout = None
    return FusedKernels(signature, native, attend, layout)


def _in_slices(attend: Runner, most_scores: int, layout: Layout, call: Call) -> Tensor:
    if (found := as_4d(call)) is None:
        return attend(call)
    whole, shape = found
    layout = layout if len(shape) == 4 else "heads first"
    return in_pieces(attend, most_scores, layout, whole).view(shape)


def prepare_in_slices(signature: Signature, layout: Layout | None, count: int) -> Runner:
    """Returns a runner for a call that ran out of memory, in at least `count` slices."""
    if signature.varlen:
        segment = prepare_in_slices(signature.as_one_segment(), None, count)
        return partial(_one_by_one, segment)
    if signature.causal and not signature.mask:  # later rows need a mask in its place
        signature = replace(signature, causal=False, mask="bool", mask_per_query=True)
    most = signature.scores // count
    return partial(_in_slices, prepare(signature), most, layout or "like the query")


def keeps_form(run: Runner) -> bool:
    """Says whether this runner is torch's own, and right for a call of any shape."""
    return run is as_given or (isinstance(run, FusedKernels) and run._attend is as_given)


def leaves_alone(run: Runner, call: Call) -> bool:
    """Says whether this runner would only pass the call on, as long as cuDNN is off."""
    return run is as_given or (isinstance(run, FusedKernels) and run.leaves_alone(call))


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


def _one_by_one(attend: Runner, call: Call) -> Tensor:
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


def _prepare_varlen(signature: Signature, attend: Runner) -> Runner:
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
    return partial(_one_by_one, attend)
