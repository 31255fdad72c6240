"""SeedVR2's sdpa mode calls SDPA once for each window. The router runs them all in one launch."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ....kernels.call import Call
from ....kernels.segments import Segments, as_one_item
from ...calls.caller import VARLEN
from ...calls.choice import NESTED, nested
from ...calls.describe import varlen_call
from ...calls.reference import error_against_float64
from ..base import Hook

MODULES = (".dit_3b.attention", ".dit_7b.attention")
NAME = "pytorch_varlen_attention"
_NEEDED = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k")
_UNUSED = ("max_seqlen_q", "max_seqlen_k", "deterministic")


def _call_of(q: Tensor, k: Tensor, v: Tensor, *offsets: Tensor) -> Call | None:
    """The loop reads its offsets from the GPU three times. This reads them twice."""
    queries, keys = (each.tolist() for each in offsets)
    if len(queries) < 2 or (queries[-1], keys[-1]) != (len(q), len(k)):
        return None
    longest = (max(end - start for start, end in pairwise(each)) for each in (queries, keys))
    call = varlen_call((q, k, v), (offsets[0], offsets[1], *longest), False, None)  # type: ignore[arg-type]
    assert type(call.mask) is Segments
    call.mask.known = call.mask.q.checked(queries), call.mask.k.checked(keys)
    return call


class WindowLoop:
    def __init__(self, hook: Hook, signature: inspect.Signature, loop: Callable[..., Any]) -> None:
        self._router, self._loop = hook.router, loop
        self._fits = tuple(signature.parameters)[: len(_NEEDED)] == _NEEDED
        self._names = tuple(signature.parameters)

    @cached_property
    def _is_plain_attention(self) -> bool:
        """Another release or a fork may do something else under this name."""
        values = torch.randn(3, 9, 2, 8, generator=torch.Generator().manual_seed(0), device="cpu")
        offsets = torch.tensor([0, 4, 9], device="cpu")
        call = _call_of(*values, offsets, offsets)
        try:
            out = as_one_item(nested(NESTED, self._loop, *values, offsets, offsets))
            return call is not None and error_against_float64(out, call) < 0.01
        except Exception:
            return False

    def _as_one_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        given = {**dict(zip(self._names, args, strict=False)), **kwargs}
        needed = [given.pop(name, None) for name in _NEEDED]
        if any(type(each) is not Tensor for each in needed):
            return None
        if any(name not in _UNUSED and value for name, value in given.items()):
            return None
        if not self._router.hardware.device(needed[0].device).is_nvidia:
            return None
        try:
            return _call_of(*needed) if self._is_plain_attention else None
        except ValueError:  # the loop is more lenient, as with dtypes under autocast
            return None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_dynamo_compiling() or not self._fits:
            return self._loop(*args, **kwargs)
        call = self._as_one_call(args, kwargs)
        if call is None:
            return self._loop(*args, **kwargs)
        return self._router.run_varlen(call, VARLEN)
