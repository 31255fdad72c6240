"""PyTorch's own operator: the fallback for everything, so it refuses nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..call import NO_MASK, Bias, Call, Runner
from ..layout import Layout, aligned_bias, expand_kv, laid_out, unbroadcast
from ..signature import Signature
from ..slicing import part_of
from ..stock import HAS_GQA, LAYOUTS, WITHOUT_CUDNN, first_to_take, flash_takes

# The C binding, which no assignment to torch.nn.functional can replace: calling it cannot recurse.
NATIVE: Callable[..., Tensor] = torch._C._nn.scaled_dot_product_attention
BATCH_LIMIT = 2**15

_cudnn_enabled = torch._C._get_cudnn_sdp_enabled


def as_given(call: Call) -> Tensor:
    """Exactly what torch does with the call. Before 2.5 it lacks enable_gqa, which is made up."""
    q, k, v, mask = call.q, call.k, call.v, call.mask
    if call.gqa is not False:
        if HAS_GQA:
            options = {"scale": call.scale, "enable_gqa": call.gqa}
            return NATIVE(q, k, v, mask.tensor, call.dropout_p, mask.causal, **options)
        k, v = expand_kv(k, v, q.shape[-3])
    if call.scale is None:
        return NATIVE(q, k, v, mask.tensor, call.dropout_p, mask.causal)
    return NATIVE(q, k, v, mask.tensor, call.dropout_p, mask.causal, scale=call.scale)


def caller_chose_kernels() -> bool:
    """With sdpa_kernel. Flash is left out: where torch lacks it, its flag means nothing."""
    return not (torch._C._get_mem_efficient_sdp_enabled() and torch._C._get_math_sdp_enabled())


def _without_cudnn(attend: Runner, call: Call) -> Tensor:
    # Any sdpa_kernel list that names cuDNN turns it back on. In a shorter list it may be the
    # only kernel that can run, or the only one in linear memory, so there it stays.
    if not _cudnn_enabled() or caller_chose_kernels():
        return attend(call)
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        return attend(call)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


def _with_keys_expanded(call: Call) -> Tensor:
    k, v = expand_kv(call.k, call.v, call.q.shape[1])
    return as_given(call.replace(k=k, v=v, gqa=False))


def _with_groups_folded(call: Call) -> Tensor:
    """The query heads of a group become more rows of one head, so no key is copied."""
    q, k = call.q, call.k
    folded = q.reshape(q.shape[0], k.shape[1], -1, q.shape[3])
    out = NATIVE(folded, k, call.v, call.mask.tensor, call.dropout_p, False, scale=call.scale)
    return out.reshape(q.shape)


def _in_batches(attend: Runner, call: Call) -> Tensor:
    heads, starts = slice(0, call.k.shape[1]), range(0, call.q.shape[0], BATCH_LIMIT)
    return torch.cat([attend(part_of(call, slice(at, at + BATCH_LIMIT), heads)) for at in starts])


def _form_for(signature: Signature) -> Runner:
    """A form of the call that one of torch's kernels runs in linear memory, without cuDNN."""
    attend: Runner = as_given
    if signature.mask and signature.causal:  # only the math kernel rejects this, so the form stays
        return attend
    if signature.grouped and (signature.irregular or not flash_takes(signature)):
        rows_differ = signature.causal or signature.mask_per_query or signature.mask_per_head
        attend = _with_keys_expanded if signature.irregular or rows_differ else _with_groups_folded
    if signature.batch > BATCH_LIMIT and not signature.irregular:
        attend = partial(_in_batches, attend)
    return attend


def _has_safe_strides(strides: tuple[int, ...], element_size: int) -> bool:
    by_batch, by_head, by_token, _ = strides
    return not (by_batch | by_head | by_token) * element_size & 15


class _FusedKernels:
    """torch's fused kernels load 16 bytes at a time, and do not check that they can.

    A view that starts or steps anywhere else costs the process, so it is copied first.
    """

    def __init__(self, signature: Signature, attend: Runner, layout: Layout | None) -> None:
        self.attend, self.layout = attend, layout
        self.needs_cast = signature.mask_needs_cast
        self.has_no_options = attend is as_given and not (
            signature.mask_label or signature.dropout or signature.grouped
        )
        self.safe_strides: tuple[tuple[int, ...], ...] = ()

    def _readable(self, call: Call, strides: tuple[tuple[int, ...], ...]) -> Call | None:
        """None where torch would take its math kernel, which reads anything."""
        copies = {}
        for name, tensor, steps in zip("qkv", call.qkv, strides, strict=True):
            if len(steps) != 4 or steps[3] != 1:
                return None
            size = tensor.element_size()
            if tensor.data_ptr() & 15 or not _has_safe_strides(steps, size):
                # Flash pads a head_dim that no stride could align, which copies it too.
                if not tensor.shape[3] * size & 15:
                    copies[name] = tensor.clone(memory_format=torch.contiguous_format)
        if not copies:
            self.safe_strides = strides
        return call.replace(**copies) if copies else call

    def _with_readable_bias(self, call: Call, bias: Tensor) -> Call:
        """torch mends a bias's strides, but not its start, its dtype or a broadcast over keys."""
        keys = call.k.shape[2]
        if self.needs_cast or bias.data_ptr() & 15 or bias.shape[-1] != keys:
            return call.replace(mask=Bias(aligned_bias(unbroadcast(bias), call.q, keys)))
        return call

    def run(self, given: Call) -> Tensor:
        call: Call | None = given
        q, k, v = given.q, given.k, given.v
        try:
            strides = q.stride(), k.stride(), v.stride()
            if strides != self.safe_strides or (q.data_ptr() | k.data_ptr() | v.data_ptr()) & 15:
                call = self._readable(given, strides)
            if call and call.mask is not NO_MASK and call.mask.tensor is not None:
                call = self._with_readable_bias(call, call.mask.tensor)
        except RuntimeError:  # under vmap and the like, a tensor has no address
            return _without_cudnn(as_given, given)
        if call is None:
            return _without_cudnn(as_given, given)
        if _cudnn_enabled():
            out = _without_cudnn(self.attend, call)
        elif self.has_no_options and call is given and call.scale is None and not call.gqa:
            out = NATIVE(q, k, v)
        else:
            out = self.attend(call)
        layout = self.layout
        if layout is None or (layout == "like the query" and out.stride() == strides[0]):
            return out
        return out if caller_chose_kernels() else laid_out(out, q, layout)


def reshapes(signature: Signature) -> bool:
    """Whether the runner relies on more of the signature than Q's and K's shapes."""
    return _form_for(signature) is not as_given


def prepare(signature: Signature, layout: Layout | None = None) -> Runner:
    """`layout` is the one that the caller would have got without the router, if it matters."""
    if signature.device.kind not in ("nvidia", "rocm"):
        return as_given
    attend = _form_for(signature)
    if signature.malformed:
        return partial(_without_cudnn, attend)
    if attend is as_given and LAYOUTS[first_to_take(signature, WITHOUT_CUDNN)] == layout:
        layout = None
    return _FusedKernels(signature, attend, layout).run
